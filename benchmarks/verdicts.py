"""How often does the verdict say "met" for a model that misses its target?

    python benchmarks/verdicts.py [--runs 200] [--draws 2000]

The first table runs the whole search on one layer, each time with fresh samples, and with a target just above what its
most accurate candidate truly reaches: the worst case. The truth is a model's score on 100,000 other samples. The
second table tries the bound alone, likewise, on losses of known mean.
"""

from __future__ import annotations

import argparse
import logging
import math
import os
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

import ortquant_fixes
from ortquant_fixes.measure.bounds import Losses

WIDTH, CLASSES, TRUTH_SAMPLES = 32, 10, 100_000
GIVEN = {"top1": 160, "cosine": 80}
OPTIONS = {"profile": "tensorrt", "preprocess": False}  # It judges no speed, so no clock plays a part.


def write_network(path):
    text = f"g (float[N, {WIDTH}] x) => (float[N, {CLASSES}] y) {{ y = MatMul(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    weight = np.random.default_rng(0).standard_normal((WIDTH, CLASSES), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, path)


def draw(random, count):
    """Samples of very different sizes, so that the losses have a long tail."""
    return (random.standard_normal((count, WIDTH)) * random.lognormal(0, 0.5, (count, 1))).astype(np.float32)


def scores(original, quantized, inputs, metric):
    """One per sample. Written apart from the product's own measuring."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = (onnxruntime.InferenceSession(str(path), options) for path in (original, quantized))
    a, b = (session.run(None, {"x": inputs})[0] for session in sessions)
    if metric == "top1":
        return a.argmax(1) == b.argmax(1)
    return np.sum(a * b, 1, np.float64) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def whole_searches(folder, metric, runs):
    source, output, random = folder / "in.onnx", folder / "out.onnx", np.random.default_rng(1)
    others = draw(random, TRUTH_SAMPLES)
    outcomes, false = [], 0
    for _ in range(runs):
        data = {"x": draw(random, GIVEN[metric])}
        ortquant_fixes.quantize_to_target(source, output, data, target="cosine=1", **OPTIONS)
        target = scores(source, output, others, metric).mean() + 1e-9
        result = ortquant_fixes.quantize_to_target(source, output, data, target=f"{metric}={target}", **OPTIONS)
        outcomes.append(result.outcome)
        false += result.ok and scores(source, output, others, metric).mean() < target
    counts = " | ".join(str(outcomes.count(outcome)) for outcome in ("met", "not shown", "missed"))
    print(f"| `{metric}` | {runs} | {counts} | {false} ({false / runs:.1%}) |", flush=True)


def answers(random, count, each, rate, spread):
    """Each sample has a rate of errors of its own."""
    rates = random.beta(rate / spread, (1 - rate) / spread, count)
    return Losses(random.binomial(each, rates).astype(float), np.full(count, float(each)), are_counts=True)


def distances(random, count, sigma):
    return Losses(random.lognormal(math.log(0.01) - sigma**2 / 2, sigma, count), np.ones(count))


KNOWN = {
    "`top1`, one answer a sample": (0.03, lambda random, count: answers(random, count, 1, 0.03, 1)),
    "`top1`, 128 tokens that err together": (0.1, lambda random, count: answers(random, count, 128, 0.1, 0.1)),
    "`cosine`, log-normal with sigma 0.5": (0.01, lambda random, count: distances(random, count, 0.5)),
    "`cosine`, log-normal with sigma 1": (0.01, lambda random, count: distances(random, count, 1)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200, help="whole searches for each metric")
    parser.add_argument("--draws", type=int, default=2000, help="bounds for each cell of the second table")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if arguments.runs:
        print("| Metric | Searches | Met | Not shown | Missed | Falsely met |\n|---|---|---|---|---|---|")
        with tempfile.TemporaryDirectory() as folder:
            write_network(Path(folder, "in.onnx"))
            for metric in GIVEN:
                whole_searches(Path(folder), metric, arguments.runs)
    print("\n| Losses | 10 samples | 30 | 150 |\n|---|---|---|---|")
    for name, (truth, make) in KNOWN.items():
        random = np.random.default_rng(2)
        rates = [np.mean([make(random, n).bound < truth for _ in range(arguments.draws)]) for n in (10, 30, 150)]
        print(f"| {name} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)


if __name__ == "__main__":
    main()
