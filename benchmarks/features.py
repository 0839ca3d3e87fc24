"""CPU time, wall time and peak memory of every feature, beside the floor and beside onnxruntime alone. Linux only.

    python benchmarks/features.py FOLDER [--only PATTERN ...] [--profile]

FOLDER holds the models that `JOBS` names; task_folder.py describes one. A pattern is matched against a row's
"feature/model/way", as in 'equalize/*' or '*/minilm/call'. The 4-bit quantizer of onnxruntime needs onnx_ir.

Each figure comes from one run in a new process, and includes that process's children. A call is timed after the
imports, and a command with them. The floor is the work that no tool can avoid: to run each sample once in a default
session if the feature reads samples, and to load and save the model if it writes one. Idle threads of sessions sleep
on all sides, so that their spinning does not count as CPU time.
"""

import argparse
import cProfile
import importlib
import json
import os
import pstats
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from processes import clocks, descendants, mebibytes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

SAMPLES, SEARCH_SAMPLES, SEARCH_SECONDS = 16, 64, 40
# The files in the folder that a job runs in.
ORIGINAL, PREPARED, QUANTIZED, DATA, OUTPUT = "original.onnx", "prepared.onnx", "quantized.onnx", "data", "out.onnx"


def tool(module="quantization"):
    return importlib.import_module(f"onnxruntime.{module}")


def ours():
    return importlib.import_module("ortquant_fixes")


def load(path=PREPARED):
    return importlib.import_module("onnx").load(path)


def save(model):
    importlib.import_module("onnx").save(model, OUTPUT)


def run_samples(path=PREPARED):
    session = sys.modules["onnxruntime"].InferenceSession(path, providers=["CPUExecutionProvider"])
    for feed in importlib.import_module("task_folder").feeds(DATA):
        session.run(None, feed)


def copy_model():
    save(load())


def run_and_copy_model():
    run_samples()
    copy_model()


def run_both_models():
    run_samples()
    run_samples(QUANTIZED)


def static(**options):
    tool().quantize_static(PREPARED, OUTPUT, importlib.import_module("task_folder").Reader(DATA, SAMPLES), **options)


def sound_static():
    static(per_channel=True, reduce_range=True, activation_type=tool().QuantType.QUInt8)


def dynamic():
    tool().quantize_dynamic(PREPARED, OUTPUT)


def in_4_bits(module, name, *arguments):
    quantizer = getattr(tool(f"quantization.{module}"), name)(load(), *arguments)
    quantizer.process()
    quantizer.model.save_model_to_file(OUTPUT)


def record():
    with ours().record("recorded"):
        run_samples()


class Job(NamedTuple):
    models: tuple[str, ...]  # A small one and a large one.
    floor: Callable
    call: Callable
    command: str = ""
    is_upstreams: bool = False  # Whether `call` also works without this package.
    imports: str = "quantization"  # The module of onnxruntime that is imported before the clock starts.
    samples: int = SAMPLES


QUANTIZE = f"quantize {PREPARED} {OUTPUT} --skip-preprocess"
JOBS = {
    "import": Job(("none",), lambda: None, lambda: None, "status"),
    "preprocess": Job(
        ("ocr4-rec", "t5"),
        lambda: save(load(ORIGINAL)),
        lambda: tool().quant_pre_process(ORIGINAL, OUTPUT),
        f"preprocess {ORIGINAL} {OUTPUT}",
        is_upstreams=True,
    ),
    "static-sound": Job(("resnet18", "resnet50"), run_and_copy_model, sound_static, f"{QUANTIZE} --data {DATA}", True),
    "static-ruined": Job(("magika", "resnet50"), run_and_copy_model, static, is_upstreams=True),
    "dynamic-sound": Job(("magika", "distilbert"), copy_model, dynamic, QUANTIZE, is_upstreams=True),
    "dynamic-ruined": Job(("resnet18", "t5"), copy_model, dynamic, is_upstreams=True),
    "MatMulNBitsQuantizer": Job(
        ("minilm", "distilbert"),
        copy_model,
        lambda: in_4_bits("matmul_nbits_quantizer", "MatMulNBitsQuantizer"),
        is_upstreams=True,
        imports="quantization.matmul_nbits_quantizer",
    ),
    "MatMulBnb4Quantizer": Job(
        ("minilm", "distilbert"),
        copy_model,
        lambda: in_4_bits("matmul_bnb4_quantizer", "MatMulBnb4Quantizer", 1, 64),
        is_upstreams=True,
        imports="quantization.matmul_bnb4_quantizer",
    ),
    "float16": Job(
        ("ocr4-rec", "distilbert"),
        copy_model,
        lambda: save(tool("transformers.float16").convert_float_to_float16(load())),
        is_upstreams=True,
        imports="transformers.float16",
    ),
    "equalize": Job(
        ("minilm", "t5"),
        run_and_copy_model,
        lambda: ours().equalize(PREPARED, OUTPUT, DATA),
        f"preprocess {ORIGINAL} {OUTPUT} --data {DATA}",
    ),
    "quantize_blocks": Job(
        ("minilm", "distilgpt2"),
        run_and_copy_model,
        lambda: ours().quantize_blocks(PREPARED, OUTPUT, DATA),
        f"{QUANTIZE} --data {DATA} --bits 4",
    ),
    "compare": Job(
        ("magika", "distilbert"),
        run_both_models,
        lambda: ours().compare(PREPARED, QUANTIZED, DATA),
        f"compare {PREPARED} {QUANTIZED} --data {DATA}",
    ),
    "record": Job(("magika", "resnet50"), run_samples, record),
    "search": Job(
        ("magika", "minilm"),
        run_and_copy_model,
        lambda: ours().quantize_to_target(PREPARED, OUTPUT, DATA, target="cosine=0.98", time_limit=SEARCH_SECONDS),
        f"quantize {PREPARED} {OUTPUT} --data {DATA} --target cosine=0.98 --time-limit {SEARCH_SECONDS}",
        samples=SEARCH_SAMPLES,
    ),
}


class Cost(NamedTuple):
    cpu: float
    wall: float
    import_cpu: float
    import_wall: float
    mebibytes: float
    is_repaired: bool

    def with_imports(self):
        return self._replace(cpu=self.cpu + self.import_cpu, wall=self.wall + self.import_wall)


def let_idle_threads_sleep(onnxruntime):
    construct = onnxruntime.InferenceSession.__init__

    def construct_without_spinning(session, path_or_bytes, sess_options=None, *args, **kwargs):
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        construct(session, path_or_bytes, sess_options, *args, **kwargs)

    onnxruntime.InferenceSession.__init__ = construct_without_spinning


def run_command(text):
    sys.argv[1:] = text.split()
    try:
        runpy.run_module("ortquant_fixes", run_name="__main__")
    except SystemExit as end:
        if end.code and not Path(OUTPUT).exists():  # A search that misses its target still writes a model.
            raise


def work(feature, side, profile=""):
    """Run one side of a job in this process, and write its `Cost` to a file."""
    job, first = JOBS[feature], clocks()
    let_idle_threads_sleep(importlib.import_module("onnxruntime"))
    if side != "command":
        tool(job.imports)
    if side == "call":
        importlib.import_module("ortquant_fixes.apply")
    action = {"floor": job.floor, "command": lambda: run_command(job.command)}.get(side, job.call)
    start = clocks()
    with warnings.catch_warnings(record=True) as caught:
        if profile:
            (profiler := cProfile.Profile()).runcall(action)
            profiler.dump_stats(profile)
        else:
            action()
    end, is_repaired = clocks(), any("repaired" in str(each.message) for each in caught)
    times = [later[clock] - earlier[clock] for earlier, later in ((start, end), (first, start)) for clock in (0, 1)]
    Path("cost.json").write_text(json.dumps([*times, mebibytes("self", "VmHWM"), is_repaired]))


def measure(feature, side, folder, profile=""):
    """Return the `Cost` of one side, or None if it fails. The memory of its children is sampled while it runs."""
    for stale in ("cost.json", OUTPUT):
        (folder / stale).unlink(missing_ok=True)
    shutil.rmtree(folder / "recorded", ignore_errors=True)
    command, peak = [sys.executable, os.path.abspath(__file__), "--work", feature, side, profile], 0
    with open(folder / "log.txt", "w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):  # A process has just ended.
                peak = max(peak, sum(mebibytes(each, "VmRSS") for each in (process.pid, *descendants(process.pid))))
            time.sleep(0.02)
    if process.returncode:
        if side != "upstream":
            print((folder / "log.txt").read_text()[-2000:], file=sys.stderr)
        return None
    cost = Cost(*json.loads((folder / "cost.json").read_text()))
    return cost._replace(mebibytes=max(cost.mebibytes, peak))


def prepare(task, folder, feature):
    """Put the files that a job reads into its folder. Models that an earlier job made stay."""
    shutil.rmtree(folder / DATA, ignore_errors=True)
    (folder / DATA).mkdir(parents=True)
    if feature == "import":
        return
    for path in sorted((task / "data").glob("*.npz"))[: JOBS[feature].samples]:
        shutil.copy(path, folder / DATA)
    if not (folder / ORIGINAL).exists():
        shutil.copy(task / "model.onnx", folder / ORIGINAL)
    commands = {PREPARED: f"preprocess {ORIGINAL} {PREPARED}"}
    if feature == "compare":
        commands[QUANTIZED] = f"quantize {PREPARED} {QUANTIZED} --skip-preprocess"
    for result, text in commands.items():
        if not (folder / result).exists():
            command = [sys.executable, "-m", "ortquant_fixes", *text.split()]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)


def cells(cost):
    return [f"{cost.cpu:.2f}", f"{cost.wall:.2f}", f"{cost.mebibytes:.0f}"] if cost else ["fails", "", ""]


def print_rows(feature, model, ways, folder, profiles):
    from measuring import print_row

    floor = measure(feature, "floor", folder)
    for way in ways:
        profile = str(folder / "profile") if profiles else ""
        cost, least = measure(feature, way, folder, profile), floor
        if way == "command" or feature == "import":
            cost, least = cost and cost.with_imports(), floor.with_imports()
        has_upstream = JOBS[feature].is_upstreams and way == "call"
        upstream = cells(measure(feature, "upstream", folder)) if has_upstream else [""] * 3
        name = f"{way}, repaired" if cost and cost.is_repaired else way
        ratio = f"{cost.cpu / least.cpu:.1f}" if cost else ""
        print_row(feature, model, name, *cells(cost), *cells(least), ratio, *upstream)
        if cost and profiles:
            pstats.Stats(profile).sort_stats("cumulative").print_stats("ortquant_fixes", 45)


def compile_imports():
    tools = [f"onnxruntime.{job.imports}" for job in JOBS.values()]
    code = f"""
import contextlib, importlib, pkgutil, ortquant_fixes.apply, features, task_folder
ours = [each.name for each in pkgutil.walk_packages(ortquant_fixes.__path__, "ortquant_fixes.")]
for name in [*ours, *{tools}]:
    with contextlib.suppress(ImportError):
        name.endswith("__main__") or importlib.import_module(name)
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def main():
    from measuring import print_row

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help=f"features: {', '.join(JOBS)}")
    parser.add_argument("--profile", action="store_true", help="print where each row's time goes, which slows it")
    arguments = parser.parse_args()
    own, floor, upstream = ([f"{side}CPU s", f"{side}wall s", f"{side}MiB"] for side in ("", "Floor ", "Upstream "))
    print_row("Feature", "Model", "Way", *own, *floor, "CPU over floor", *upstream, is_header=True)
    with tempfile.TemporaryDirectory() as scratch:
        if sys.dont_write_bytecode:  # An installed package has its bytecode, so compiling must not be timed.
            os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=f"{scratch}/bytecode")
            compile_imports()
        for feature, job in JOBS.items():
            for model in job.models:
                ways = ["call", "command"] if job.command else ["call"]
                if ways := [w for w in ways if any(fnmatch(f"{feature}/{model}/{w}", p) for p in arguments.only)]:
                    prepare(arguments.folder / model, folder := Path(scratch, model), feature)
                    print_rows(feature, model, ways, folder, arguments.profile)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
