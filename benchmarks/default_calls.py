"""The calls of any tutorial, with no argument changed: onnxruntime alone beside the fixes, in each task's own terms.

    python benchmarks/default_calls.py FOLDER [TASK ...] [--way static|dynamic|search]

task_folder.py describes a task. Both sides get the same preprocessed model, and the first 32 samples of `data/`.
`compare` judges the results on `test/`. With `search`, `quantize_to_target` takes the place of those calls.
"""

import argparse
import filecmp
import logging
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import task_folder
from measuring import print_row
from onnxruntime import quantization

import ortquant_fixes
from ortquant_fixes.measure import comparison

TARGETS = {
    "ocr4-rec": "text=0.95",
    "ocr4-det": "mask=0.9",
    "yolov8n": "detections=0.85",
    "magika": "top1=0.85",
    "silero-op15": "top1=0.9",
    "resnet50": "top1=0.9",
    "resnet18": "top1=0.9",
    "mobilenetv3": "top1=0.9",
    "minilm": "cosine=0.995",
    "mpnet": "cosine=0.99",
    "distilbert": "top1=0.95",
    "wav2vec2": "text=0.95",
    "t5": "top1=0.9",
    "distilgpt2": "top1=0.9",
    "smollm2": "top1=0.9",
}
CALIBRATION_SAMPLES, MOST_JUDGED = 32, 150


def judged(task, result):
    """Return the agreement with the float model, and the speed and the size against it."""
    samples = task_folder.feeds(task / "test", stop=MOST_JUDGED)
    found = ortquant_fixes.compare(task / "model.onnx", result, samples, target=TARGETS[task.name])
    facts = found.comparison
    return f"{found.score:.3f}", f"{facts.speedup:.1f}x", f"{facts.quantized_bytes / facts.float_bytes:.2f}"


def default_call(is_static, task, scratch):
    prepared, results = scratch / "prepared.onnx", [scratch / "upstream.onnx", scratch / "ours.onnx"]
    ortquant_fixes.install()
    quantization.quant_pre_process(task / "model.onnx", prepared)
    for switch, result in zip((ortquant_fixes.uninstall, ortquant_fixes.install), results, strict=True):
        switch()
        if is_static:
            quantization.quantize_static(prepared, result, task_folder.Reader(task / "data", CALIBRATION_SAMPLES))
        else:
            quantization.quantize_dynamic(prepared, result)
    upstream = judged(task, results[0])
    ours = ("the same bytes", "", "") if filecmp.cmp(*results, shallow=False) else judged(task, results[1])
    return [figure for pair in zip(upstream, ours, strict=True) for figure in pair]


def searches(task, scratch):
    for objective in ("speed", "size"):
        result, start = scratch / "result.onnx", time.perf_counter()
        found = ortquant_fixes.quantize_to_target(
            task / "model.onnx", result, task / "data", target=TARGETS[task.name], objective=objective
        )
        seconds = time.perf_counter() - start
        yield from (*judged(task, result), found.outcome, f"{seconds:.0f}")


SIDE_BY_SIDE = [header for figure in ("Agreement", "Speed", "Size") for header in (f"{figure}: upstream", "Ours")]
OF_A_SEARCH = ["Speed", "Size", "Verdict", "Seconds"]
WAYS = {
    "static": (partial(default_call, True), SIDE_BY_SIDE),
    "dynamic": (partial(default_call, False), SIDE_BY_SIDE),
    "search": (searches, ["For speed: agreement", *OF_A_SEARCH, "For size: agreement", *OF_A_SEARCH]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(TARGETS), metavar="TASK")
    parser.add_argument("--way", choices=WAYS, default="dynamic")
    arguments = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", ortquant_fixes.OrtQuantWarning)
    comparison.TRACING_SECONDS = 0  # The tables do not show where an error arises.
    cells, headers = WAYS[arguments.way]
    print_row("Task", "Target", *headers, is_header=True)
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            print_row(name, TARGETS[name], *cells(arguments.folder / name, Path(scratch)))


if __name__ == "__main__":
    main()
