"""What the check of the result adds to a sound job: `quantize_static` with it and without it, in turns.

    python benchmarks/check_cost.py FOLDER/resnet50

task_folder.py describes the folder. Time is processor time, with one thread per session.
"""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import measuring
import onnxruntime
import task_folder
from onnxruntime import quantization

import ortquant_fixes

SOUND = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    measuring.give_sessions_one_thread(onnxruntime)
    seconds = {"without": [], "with": []}
    with tempfile.TemporaryDirectory() as folder:
        ortquant_fixes.install()
        quantization.quant_pre_process(arguments.task / "model.onnx", prepared := f"{folder}/prepared.onnx")
        for side in list(seconds) * arguments.runs:
            ortquant_fixes.install(skip=["ruined-results"] if side == "without" else [])
            reader, start = task_folder.Reader(arguments.task / "data", arguments.samples), time.process_time()
            quantization.quantize_static(prepared, f"{folder}/{side}.onnx", reader, **SOUND)
            seconds[side].append(time.process_time() - start)
        is_same = Path(folder, "with.onnx").read_bytes() == Path(folder, "without.onnx").read_bytes()
    before, after = map(statistics.median, seconds.values())
    print(f"{before:.2f} s without the check, {after:.2f} s with it: {after / before - 1:+.0%}. Same bytes: {is_same}")


if __name__ == "__main__":
    main()
