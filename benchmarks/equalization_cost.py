"""CPU time and peak memory of `equalize`, beside the floor of a load, a pass per sample and a save. Linux only.

    python benchmarks/equalization_cost.py FOLDER/TASK ...

Both work on the preprocessed model, on one thread, each in a process of its own. Memory is what the process gains
after its imports. The limit is twice the model's size plus all tensors of one sample. task_folder.py describes a task.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")

import onnx
import onnxruntime.quantization
import task_folder
from measuring import print_row

import ortquant_fixes
from ortquant_fixes.passes.equalization.equalize import equalize
from ortquant_fixes.runtime import sessions

SAMPLES, FEW_SAMPLES = 64, 16


def _mebibytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def _floor(model, data, output):
    session = task_folder.session(model)
    for feed in task_folder.feeds(data):
        session.run(None, feed)
    del session
    onnx.save(onnx.load(model), output)


def _equalize(model, data, output):
    sys.frozen = True  # Keeps the sessions in this process, whose time and memory are measured.
    sessions.for_few_runs = lambda level, usual=sessions.for_few_runs: replace(usual(level), threads=1)
    equalize(model, output, data)


def _measured(job, model, data):
    with tempfile.TemporaryDirectory() as folder:
        memory, start = _mebibytes("VmRSS"), time.process_time()
        job(model, data, Path(folder, "out.onnx"))
        return time.process_time() - start, _mebibytes("VmHWM") - memory


def _prepare(task, prepared):
    """Return the size of one sample's activations, in MiB."""
    ortquant_fixes.install()
    onnxruntime.quantization.quant_pre_process(task / "model.onnx", prepared)
    model = onnx.load(prepared)
    made = [name for node in model.graph.node for name in node.output]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    values = task_folder.session(model.SerializeToString()).run(made, next(task_folder.feeds(task / "data")))
    return sum(value.nbytes for value in values) / 2**20


def _alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", type=Path)
    memory = [f"Memory, {count} samples" for count in (FEW_SAMPLES, SAMPLES)]
    print_row("Model", "Floor", "Equalizing", "Ratio", *memory, "Limit", is_header=True)
    for task in parser.parse_args().tasks:
        with tempfile.TemporaryDirectory() as scratch:
            model, many, few = (Path(scratch, name) for name in ("model.onnx", "many", "few"))
            for folder, count in ((many, SAMPLES), (few, FEW_SAMPLES)):
                folder.mkdir()
                for path in sorted((task / "data").glob("*.npz"))[:count]:
                    shutil.copy(path, folder)
            limit = _alone(_prepare, task, model) + 2 * model.stat().st_size / 2**20
            floor, _ = _alone(_measured, _floor, model, many)
            seconds, peak = _alone(_measured, _equalize, model, many)
            _, few_peak = _alone(_measured, _equalize, model, few)
        sizes = [f"{size:.0f} MiB" for size in (few_peak, peak, limit)]
        print_row(task.name, f"{floor:.1f} s", f"{seconds:.1f} s", f"{seconds / floor:.1f}", *sizes)


if __name__ == "__main__":
    main()
