"""Measure a model's size on disk, and its speed against float."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import Weights, byte_size, is_external
from ortquant_fixes.runtime.sessions import Runner
from ortquant_fixes.samples.sources import Samples
from ortquant_fixes.storage.loading import label, load

_TIMED_SAMPLES, LEAST_PAIRS, _MOST_PAIRS = 16, 6, 200
_NORMAL_975 = 1.96


def model_bytes(path: Path, model: ModelProto) -> int:
    """Return the size on disk, with external data, of a model that was loaded from `path` without that data."""
    return path.stat().st_size + sum(byte_size(tensor) for tensor, _ in walk.tensors(model) if is_external(tensor))


@dataclass
class Loaded:
    """A model without its weights, and a file of it that onnxruntime can open."""

    model: ModelProto
    path: Path
    label: str
    size: int

    @classmethod
    def of(cls, path: Path, weights: Weights, name: str | None = None) -> Loaded:
        model = load(path, weights)
        size = model_bytes(path, model)
        model = weights.set_aside(model)
        return cls(model, weights.stage(model), name or label(path), size)


@dataclass(frozen=True)
class Speed:
    """Float's time over a model's, with a 95% interval."""

    ratio: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: Sequence[float]) -> Speed:
        """Return the median of the ratios, with the order statistics that enclose the true median."""
        ordered = sorted(ratios)
        outside = max(math.floor((len(ordered) - 1 - _NORMAL_975 * math.sqrt(len(ordered))) / 2), 0)
        return cls(statistics.median(ordered), ordered[outside], ordered[-1 - outside])


def time_against(original: Runner, candidate: Runner, samples: Samples, seconds: float) -> Speed:
    """Time both models in turns, so that a busy machine slows both alike. Both must have run before."""
    feeds, ratios = list(samples.spread(_TIMED_SAMPLES)), list[float]()
    end = time.perf_counter() + seconds
    while len(ratios) < LEAST_PAIRS or (time.perf_counter() < end and len(ratios) < _MOST_PAIRS):
        feed = feeds[len(ratios) % len(feeds)]
        ratios.append(original.session.seconds(feed) / candidate.session.seconds(feed))
    return Speed.of(ratios)
