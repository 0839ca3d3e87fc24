"""Give the search 60 samples of each real model, then judge its result on 200 others, on one thread.

python benchmarks/zoo.py FOLDER && python benchmarks/accuracy.py FOLDER
"""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import zoo

import ortquant_fixes

TARGETS = {"distilbert": "top1=0.98", "minilm": "cosine=0.98", "resnet50": "top1=0.9"}


def judge(original, quantized, feeds, metric):
    """Written apart from the product's own measuring. For an embedding model the cosine is of the mean over tokens."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(path, options) for path in (original, quantized)]
    scores, seconds = [], [0.0, 0.0]
    for feed in feeds:
        outputs = []
        for side, session in enumerate(sessions):
            start = time.perf_counter()
            outputs.append(session.run(None, feed)[0][0])
            seconds[side] += time.perf_counter() - start
        if metric == "top1":
            scores.append(outputs[0].argmax() == outputs[1].argmax())
        else:
            a, b = (output.mean(axis=0) for output in outputs)
            scores.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    return np.mean(scores), seconds[0] / seconds[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(TARGETS))
    parser.add_argument("--given", type=int, default=60, help="how many samples the search gets")
    parser.add_argument("--candidates", action="store_true", help="also list what the search tried")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(
        "| Model | Target | Recipe found | Agreement | Speed against float | Search time |\n|---|---|---|---|---|---|"
    )
    for name in arguments.names:
        folder, target = arguments.folder / name, TARGETS[name]
        with tempfile.TemporaryDirectory() as scratch:
            output, start = Path(scratch, "out.onnx"), time.perf_counter()
            given = zoo.samples(folder, 0, arguments.given)
            result = ortquant_fixes.quantize_to_target(folder / "model.onnx", output, given, target=target)
            seconds = time.perf_counter() - start
            score, speed = judge(folder / "model.onnx", output, zoo.samples(folder, -200), target.split("=")[0])
        print(f"| {name} | `{target}` | {result.recipe} | {score:.3f} | {speed:.2f}x | {seconds:.0f} s |", flush=True)
        for trial in result.candidates if arguments.candidates else ():
            print("   ", trial)


if __name__ == "__main__":
    main()
