"""Time and peak memory of preprocessing plus quantization: upstream, with the fixes, and the floor.

    python benchmarks/speed.py [--zoo FOLDER] [JOB ...]
    python benchmarks/speed.py --growth docs/growth.svg

The floor is one load, one session, one pass per sample and one save. Each side runs in a process of its own, and
reads its samples from disk one at a time. NNCF is measured too where it is installed. Linux only, for the memory.
"""

import argparse
import hashlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")

import numpy as np
import onnx
import synthetic
import zoo

PERCENTILE, PER_CHANNEL = {"calibrate_method": "Percentile"}, {"per_channel": True}
JOBS = {
    "deep": (lambda: synthetic.residual(1800, 4, 8, 8), {}),
    "heavy": (lambda: synthetic.feed_forward(12, 768, 8), PER_CHANNEL),
    "percentile": (lambda: synthetic.residual(36, 32, 56, 64), PERCENTILE),
    "percentile-memory": (lambda: synthetic.residual(36, 32, 56, 256), PERCENTILE),
}
REAL = ("resnet50", "minilm", "distilbert")
FORMATS = {"QDQ": {}, "QOperator": {"quant_format": "QOperator"}, "dynamic": {"dynamic": True}}


def work(folder, side, options):
    import onnxruntime
    import onnxruntime.tools.symbolic_shape_infer  # So that no side is timed importing sympy.
    from onnxruntime import quantization

    from ortquant_fixes import install
    from ortquant_fixes.fixes.probing import Reader

    logging.disable(logging.CRITICAL)
    source, prepared, result = (f"{folder}/{name}.onnx" for name in ("model", f"{side}-prepared", side))
    files = sorted(Path(folder).glob("*.npz"))
    feeds = (dict(np.load(path)) for path in files)
    enums = {"calibrate_method": quantization.CalibrationMethod, "quant_format": quantization.QuantFormat}
    options = {key: enums[key][value] if key in enums else value for key, value in options.items()}
    if side == "ours":
        install()
    nncf = importlib.import_module("nncf") if side == "nncf" else None
    start = time.perf_counter()
    if side == "floor":
        session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        for feed in feeds:
            session.run(None, feed)
        del session
        onnx.save(onnx.load(source), result)
    elif nncf:
        data = nncf.Dataset(files, lambda path: dict(np.load(path)))
        onnx.save(nncf.quantize(onnx.load(source), data, subset_size=len(files)), result)
    else:
        quantization.quant_pre_process(source, prepared)
        if options.pop("dynamic", False):
            quantization.quantize_dynamic(prepared, result, weight_type=quantization.QuantType.QUInt8)
        else:
            quantization.quantize_static(prepared, result, Reader(feeds), **options)
    seconds = time.perf_counter() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    Path(folder, side).write_text(json.dumps([seconds, peak, hashlib.sha256(Path(result).read_bytes()).hexdigest()]))


def measure(model, feeds, options, sides):
    """For each side: seconds, peak MiB and the result's digest; or a word on why there are none."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/model.onnx")
        for index, feed in enumerate(feeds):
            np.savez(f"{folder}/{index:04}.npz", **feed)
        found = {}
        for side in sides:
            command = [sys.executable, os.path.abspath(__file__), "--work", folder, side, json.dumps(options)]
            try:
                subprocess.run(
                    command, cwd=folder, capture_output=True, check=True, timeout=60 if side == "nncf" else None
                )
                found[side] = json.loads(Path(folder, side).read_text())
            except subprocess.CalledProcessError:
                found[side] = "fails"
            except subprocess.TimeoutExpired:
                found[side] = "over 60 s"
        return found


def table(jobs):
    sides = ["upstream", "ours", "floor", *(["nncf"] if importlib.util.find_spec("nncf") else [])]
    print(f"| Job | {' | '.join(sides)} | Upstream over ours | Same bytes |\n{'|---' * (len(sides) + 3)}|")
    for name, (build, options) in jobs.items():
        found = measure(*build(), options, sides)
        cells = [each if isinstance(each, str) else f"{each[0]:.1f} s, {each[1]:.0f} MiB" for each in found.values()]
        theirs, ours = found["upstream"], found["ours"]
        both_ran = isinstance(theirs, list) and isinstance(ours, list)
        ratios = f"{theirs[0] / ours[0]:.1f}x time, {theirs[1] / ours[1]:.1f}x memory" if both_ran else ""
        same = ratios and ("yes" if theirs[2] == ours[2] else "no")
        print(f"| {name} | {' | '.join(cells)} | {ratios} | {same} |", flush=True)


def growth(path):
    lines = [(f"ours, {name}", "ours", options, (600, 1800, 18000)) for name, options in FORMATS.items()]
    lines.append(("upstream, QDQ", "upstream", {}, (150, 600)))

    def place(nodes, seconds):
        return 60 + 200 * np.log10(nodes / 100), 280 - 85 * np.log10(seconds / 0.1)

    parts = [
        f'<text x="{place(n, 1)[0]:.0f}" y="305" text-anchor="middle">{n:,} nodes</text>' for n in (100, 1000, 10000)
    ]
    for seconds in (0.1, 1, 10, 100):
        y = place(100, seconds)[1]
        parts.append(f'<path d="M60 {y:.0f}H520" stroke="#ddd"/><text x="8" y="{y + 4:.0f}">{seconds:g} s</text>')
    for index, ((title, side, options, sizes), colour) in enumerate(
        zip(lines, ("#27b", "#2a5", "#a6c", "#d43"), strict=True)
    ):
        times = [measure(*synthetic.residual(size, 4, 8, 8), options, [side])[side][0] for size in sizes]
        print(
            title,
            *(f"{size} nodes: {seconds:.2f} s" for size, seconds in zip(sizes, times, strict=True)),
            sep="; ",
            flush=True,
        )
        points = " ".join("{:.0f},{:.0f}".format(*place(*pair)) for pair in zip(sizes, times, strict=True))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="530" y="{40 + 20 * index}" fill="{colour}">{title}</text>')
    frame = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 650 320" font-family="sans-serif" font-size="13"'
    path.write_text(f'<svg {frame}><rect width="650" height="320" fill="white"/>{"".join(parts)}</svg>\n')


def main():
    if sys.argv[1:2] == ["--work"]:
        return work(sys.argv[2], sys.argv[3], json.loads(sys.argv[4]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join([*JOBS, *REAL]))
    parser.add_argument("--zoo", type=Path, help="the folder that zoo.py filled, for the real models")
    parser.add_argument("--growth", type=Path, metavar="FILE.svg", help="plot time against the number of nodes")
    arguments = parser.parse_args()
    if arguments.growth:
        return growth(arguments.growth)
    jobs = dict(JOBS)
    for name in REAL if arguments.zoo else ():
        folder = arguments.zoo / name
        jobs[name] = (lambda folder=folder: (onnx.load(folder / "model.onnx"), zoo.samples(folder, 0, 8)), PER_CHANNEL)
    return table({name: jobs[name] for name in arguments.jobs or jobs})


if __name__ == "__main__":
    main()
