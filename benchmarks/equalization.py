"""What equalization gains under onnxruntime's own calls, judged on samples that it never saw, on one thread.

    python benchmarks/equalization.py FOLDER/TASK ... [--calls dynamic static ...]

task_folder.py describes a task. The fixes are on, so that every call goes through. But the repair of ruined results is
off, as it would equalize the plain side too.
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import task_folder
from measuring import print_row
from onnxruntime import quantization

from ortquant_fixes import correct_bias, equalize, install

CALIBRATION_SAMPLES = 32
PER_CHANNEL = {"per_channel": True, "reduce_range": True}
STATIC = {**PER_CHANNEL, "activation_type": quantization.QuantType.QUInt8}
DENSE = ["MatMul", "Gemm"]
CALLS = {
    "dynamic": {**PER_CHANNEL, "op_types_to_quantize": ["MatMul"]},
    "dynamic-per-tensor": {"op_types_to_quantize": ["MatMul"]},
    "static-inputs": {
        **STATIC,
        "op_types_to_quantize": DENSE,
        "extra_options": {"OpTypesToExcludeOutputQuantization": DENSE},
    },
    "static": STATIC,
    "static-corrected": STATIC,  # Both sides get bias correction first.
}


class Reader:
    def __init__(self, task):
        self.feeds = task_folder.feeds(task / "data", 0, CALIBRATION_SAMPLES)

    def get_next(self):
        return next(self.feeds, None)


def _quantized(source, call, task):
    output = source.with_suffix(".quantized.onnx")
    if call == "static-corrected":
        correct_bias(source, source := source.with_suffix(".corrected.onnx"), Reader(task))
    if call.startswith("dynamic"):
        quantization.quantize_dynamic(source, output, **CALLS[call])
    else:
        quantization.quantize_static(source, output, Reader(task), **CALLS[call])
    return output


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--judged", type=int, help="how many samples of test/ to judge on; all by default")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    install(skip=["ruined-results"])
    headers = [header for figure in ("Top-1", "Cosine", "Speed") for header in (f"{figure}: plain", "Equalized")]
    print_row("Model", "Call", *headers, is_header=True)
    for task in arguments.tasks:
        with tempfile.TemporaryDirectory() as scratch:
            plain, equalized = Path(scratch, "plain.onnx"), Path(scratch, "equalized.onnx")
            quantization.quant_pre_process(task / "model.onnx", plain)
            equalize(plain, equalized, task / "data")
            for call in arguments.calls:
                results = [_quantized(source, call, task) for source in (plain, equalized)]
                unseen = task_folder.feeds(task / "test", 0, arguments.judged)
                figures = task_folder.judge(task / "model.onnx", results, unseen)
                columns = zip(("{:.3f}", "{:.4f}", "{:.1f}x"), *figures, strict=True)
                print_row(task.name, call, *(form.format(each) for form, *pair in columns for each in pair))


if __name__ == "__main__":
    main()
