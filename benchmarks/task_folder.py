"""Read and judge a task: a folder with `model.onnx`, samples to work with in `data/` and others in `test/`.

The judging is written apart from the product's own measuring. docs/benchmarks.md says where the data comes from.
"""

import os
import time
from itertools import islice
from pathlib import Path
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime


class Figures(NamedTuple):
    """Means over the samples, for the first output. `speed` is the median of float's CPU time over the model's."""

    top1: float
    cosine: float
    speed: float


def feeds(folder, start=0, stop=None):
    for path in islice(sorted(Path(folder).glob("*.npz")), start, stop):
        with np.load(path) as stored:
            yield dict(stored)


class Reader:
    """A calibration data reader of the first samples in a folder."""

    def __init__(self, folder, count):
        self.pending = feeds(folder, stop=count)

    def get_next(self):
        return next(self.pending, None)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def agreement(expected, actual):
    cosine = np.vdot(expected, actual) / np.linalg.norm(expected) / np.linalg.norm(actual)
    return {"top1": float(np.mean(expected.argmax(-1) == actual.argmax(-1))), "cosine": float(cosine)}


def judge(original, models, samples):
    """`Figures` for each of `models`. They take turns on each sample, so that a busy machine meets them all alike."""
    sessions, rows = [session(str(path)) for path in (original, *models)], []
    for feed in samples:
        outputs, seconds = [], []
        for each in sessions:
            start = time.thread_time()
            outputs.append(each.run(None, feed)[0])
            seconds.append(time.thread_time() - start)
        rows.append(
            [
                (*agreement(outputs[0], out).values(), seconds[0] / took)
                for out, took in zip(outputs, seconds, strict=True)
            ]
        )
    table = np.array(rows)
    return [
        Figures(*table[:, index, :2].mean(axis=0), np.median(table[:, index, 2])) for index in range(1, len(sessions))
    ]
