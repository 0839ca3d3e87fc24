"""The calls of any tutorial, with no argument changed: onnxruntime alone beside the fixes, in each task's own terms.

    python benchmarks/default_calls.py FOLDER [TASK ...] [--search]

task_folder.py describes a task. Both sides get the same preprocessed model, and the first 32 samples of `data/`.
`compare` judges the results on `test/`. With --search, `quantize_to_target` takes the place of those calls.
"""

import argparse
import logging
import tempfile
import time
import warnings
from pathlib import Path

import task_folder
from measuring import print_row
from onnxruntime import quantization

import ortquant_fixes

TARGETS = {
    "ocr4-rec": "text=0.95",
    "ocr4-det": "mask=0.9",
    "yolov8n": "detections=0.85",
    "magika": "top1=0.85",
    "silero-op15": "top1=0.9",
    "resnet50": "top1=0.9",
    "minilm": "cosine=0.995",
}
CALIBRATION_SAMPLES, MOST_JUDGED = 32, 400


def judged(task, result):
    samples = task_folder.feeds(task / "test", stop=MOST_JUDGED)
    found = ortquant_fixes.compare(task / "model.onnx", result, samples, target=TARGETS[task.name])
    facts = found.comparison
    return f"{found.score:.2f}, {facts.speedup:.1f}x, {facts.quantized_bytes / facts.float_bytes:.2f}"


def default_calls(task, scratch):
    prepared, result = scratch / "prepared.onnx", scratch / "result.onnx"
    ortquant_fixes.install()
    quantization.quant_pre_process(task / "model.onnx", prepared)
    for is_static in (True, False):
        for switch in (ortquant_fixes.uninstall, ortquant_fixes.install):
            switch()
            if is_static:
                quantization.quantize_static(prepared, result, task_folder.Reader(task / "data", CALIBRATION_SAMPLES))
            else:
                quantization.quantize_dynamic(prepared, result)
            yield judged(task, result)


def searches(task, scratch):
    for objective in ("speed", "size"):
        result, start = scratch / "result.onnx", time.perf_counter()
        found = ortquant_fixes.quantize_to_target(
            task / "model.onnx", result, task / "data", target=TARGETS[task.name], objective=objective
        )
        seconds = time.perf_counter() - start
        yield from (judged(task, result), f"{found.outcome}, {seconds:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(TARGETS), metavar="TASK")
    parser.add_argument("--search", action="store_true")
    arguments = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", ortquant_fixes.OrtQuantWarning)
    if arguments.search:
        cells, headers = searches, ("For speed", "Verdict, time", "For size", "Verdict, time")
    else:
        cells, headers = default_calls, ("Static: upstream", "Ours", "Dynamic: upstream", "Ours")
    print_row("Task", "Target", *headers, is_header=True)
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            print_row(name, TARGETS[name], *cells(arguments.folder / name, Path(scratch)))


if __name__ == "__main__":
    main()
