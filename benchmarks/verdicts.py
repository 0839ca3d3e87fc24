"""How often does the verdict say "met" for a model that misses its target?

    python benchmarks/verdicts.py [--runs 200] [--draws 2000] [METRIC ...]

The first table runs the whole search on one layer, each time with fresh samples, and with a target just above what its
most accurate candidate truly reaches: the worst case. The truth is a model's score on 100,000 other samples, or on
20,000 where a sample has many rows. For `wer` the layer is a folder, whose application turns each row into a word.
The second table tries the bound alone, likewise, on losses of known mean.
"""

from __future__ import annotations

import argparse
import itertools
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
from ortquant_fixes.measure.bounds import Losses, Shares
from ortquant_fixes.measure.tasks.text import Text

WIDTH, CLASSES, ROWS = 32, 10, 8
GIVEN = {"top1": 160, "cosine": 80, "detections": 80, "text": 80, "mask": 80, "wer": 80}
SETTINGS = {"detections": ",threshold=0.99,columns=box+classes", "text": ",blank=0", "mask": ",threshold=0", "wer": ""}
OPTIONS = {"profile": "tensorrt", "preprocess": False}  # It judges no speed, so no clock plays a part.


def write_network(path, metric):
    """For a task, a sample has rows: steps, lines of pixels, or places that each have a box of their own."""
    shape = f"N, {ROWS}" if metric in SETTINGS else "N"
    body = "y = MatMul(x, w)"
    if metric == "detections":
        body = """l = MatMul(x, w)  s = Sigmoid(l)  n = Shape<end = 1>(x)  size = Concat<axis = 0>(n, ones)
            boxes = Expand(places, size)  y = Concat<axis = 2>(boxes, s)"""
    text = f"g (float[{shape}, {WIDTH}] x) => (float[{shape}, C] y) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    constants = {"w": np.random.default_rng(0).standard_normal((WIDTH, CLASSES), np.float32)}
    if metric == "detections":
        places = np.float32([[[20 * row, 0, 20 * row + 9, 9] for row in range(ROWS)]])
        constants = {"w": constants["w"] / 2, "places": places, "ones": np.int64([1, 1])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    onnx.save(model, path)


def draw(random, count, metric):
    """Samples of very different sizes, so that the losses have a long tail."""
    rows = (ROWS,) * (metric in SETTINGS)
    sizes = random.lognormal(0, 0.5, (count, 1, *(1 for _ in rows)))
    return (random.standard_normal((count, *rows, WIDTH)) * sizes).astype(np.float32)


def edits(first, second):
    row = list(range(len(second) + 1))
    for count, item in enumerate(first, 1):
        above, row = row, [count]
        for place, other in enumerate(second):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (item != other)))
    return row[-1]


def same_text(a, b):
    lines = [[[key for key, _ in itertools.groupby(row) if key] for row in side.argmax(2).tolist()] for side in (a, b)]
    wrong = sum(edits(first, second) for first, second in zip(*lines, strict=True) if first != second)
    return 1 - wrong / sum(max(len(first), len(second)) for first, second in zip(*lines, strict=True))


def same_words(a, b):
    """Return one less the word error rate."""
    pairs = list(zip(a.argmax(2).tolist(), b.argmax(2).tolist(), strict=True))
    return 1 - sum(edits(first, second) for first, second in pairs if first != second) / (len(pairs) * ROWS)


def same_objects(a, b):
    """No two boxes overlap, so an object is a place and a class."""
    first, second = (np.where(side[..., 4:].max(2) > 0.99, side[..., 4:].argmax(2), -1) for side in (a, b))
    return 2 * np.sum((first == second) & (first >= 0)) / (np.sum(first >= 0) + np.sum(second >= 0))


# Written apart from the product's own measuring.
SCORES = {
    "top1": lambda a, b: np.mean(a.argmax(1) == b.argmax(1)),
    "cosine": lambda a, b: np.mean(
        np.sum(a * b, 1, np.float64) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    ),
    "detections": same_objects,
    "text": same_text,
    "wer": same_words,
    "mask": lambda a, b: np.sum((a > 0) & (b > 0)) / np.sum((a > 0) | (b > 0)),
}


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options)


def score(original, quantized, inputs, metric):
    return SCORES[metric](*(session(path).run(None, {"x": inputs})[0] for path in (original, quantized)))


def load(folder):
    model = session(Path(folder, "model.onnx"))
    return lambda x: " ".join(f"word{index}" for index in model.run(None, {"x": x[None]})[0][0].argmax(1))


def search(source, output, inputs, metric, wanted):
    """Search for a score of `wanted`, or with None for the most accurate candidate."""
    if metric == "wer":
        options = {"app": load, "target": wanted and f"wer={1 - wanted}", **OPTIONS}
        return ortquant_fixes.quantize_to_target(source.parent, output.parent, list(inputs), **options)
    target = f"{metric}={wanted}{SETTINGS.get(metric, '')}" if wanted else "cosine=1"
    return ortquant_fixes.quantize_to_target(source, output, {"x": inputs}, target=target, **OPTIONS)


def whole_searches(folder, metric, runs):
    source, output = (folder / metric / side / "model.onnx" for side in ("float", "quantized"))
    source.parent.mkdir(parents=True), output.parent.mkdir()
    write_network(source, metric)
    random, outcomes, false = np.random.default_rng(1), [], 0
    others = draw(random, 20_000 if metric in SETTINGS else 100_000, metric)
    for _ in range(runs):
        inputs = draw(random, GIVEN[metric], metric)
        search(source, output, inputs, metric, None)
        target = score(source, output, others, metric) + 1e-9
        result = search(source, output, inputs, metric, target)
        outcomes.append(result.outcome)
        false += result.ok and score(source, output, others, metric) < target
    counts = " | ".join(str(outcomes.count(outcome)) for outcome in ("met", "not shown", "missed"))
    print(f"| `{metric}` | {runs} | {counts} | {false} ({false / runs:.1%}) |", flush=True)


def answers(random, count, each, rate, spread):
    """Each sample has a rate of errors of its own."""
    rates = random.beta(rate / spread, (1 - rate) / spread, count)
    return Losses(random.binomial(each, rates).astype(float), np.full(count, float(each)), are_counts=True)


def distances(random, count, sigma):
    return Losses(random.lognormal(math.log(0.01) - sigma**2 / 2, sigma, count), np.ones(count))


def shares(random, count, usual, rate, spread, per_error=1, unseen_share=1):
    """As `answers`, with about `usual` things in a sample. A changed object counts twice, as lost and as new."""
    sizes = 1 + random.geometric(1 / (usual - 1), count)
    errors = random.binomial(sizes, random.beta(rate / spread, (1 - rate) / spread, count))
    return Shares(per_error * errors.astype(float), per_error * sizes.astype(float), unseen_share=unseen_share)


def words(random, count, rate, runaways):
    """On a share `runaways` of the inputs, a transcriber repeats itself, and adds as many words again."""
    usual = shares(random, count, 12, rate, 0.2)
    return Shares(usual.loss + usual.weight * (random.random(count) < runaways), usual.weight, largest_share=math.inf)


KNOWN = {
    "`top1`, one answer a sample": (0.03, lambda random, count: answers(random, count, 1, 0.03, 1)),
    "`top1`, 128 tokens that err together": (0.1, lambda random, count: answers(random, count, 128, 0.1, 0.1)),
    "`cosine`, log-normal with sigma 0.5": (0.01, lambda random, count: distances(random, count, 0.5)),
    "`cosine`, log-normal with sigma 1": (0.01, lambda random, count: distances(random, count, 1)),
    "`detections`, about 3 objects": (0.05, lambda random, count: shares(random, count, 3, 0.05, 0.2, 2)),
    "`text`, about 20 characters": (0.03, lambda r, count: shares(r, count, 20, 0.03, 0.2, 1, Text.UNSEEN_SHARE)),
    "`wer`, about 12 words": (0.05, lambda random, count: words(random, count, 0.05, 0)),
    "`wer`, with rare runaway repetitions": (0.06, lambda random, count: words(random, count, 0.03, 0.03)),
    "`mask`, about 5,000 pixels": (0.05, lambda random, count: shares(random, count, 5000, 0.05, 0.05)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200, help="whole searches for each metric")
    parser.add_argument("--draws", type=int, default=2000, help="bounds for each cell of the second table")
    parser.add_argument("metrics", nargs="*", default=list(GIVEN), metavar="METRIC")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if arguments.runs:
        print("| Metric | Searches | Met | Not shown | Missed | Falsely met |\n|---|---|---|---|---|---|")
        with tempfile.TemporaryDirectory() as folder:
            for metric in arguments.metrics:
                whole_searches(Path(folder), metric, arguments.runs)
    print("\n| Losses | 10 samples | 30 | 150 |\n|---|---|---|---|")
    for name, (truth, make) in KNOWN.items():
        if name.split("`")[1] not in arguments.metrics:
            continue
        random = np.random.default_rng(2)
        rates = [np.mean([make(random, n).bound < truth for _ in range(arguments.draws)]) for n in (10, 30, 150)]
        print(f"| {name} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)


if __name__ == "__main__":
    main()
