"""A user's metric, which sees all samples at once, turned into a loss per sample so that it gets a bound too."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.measure.bounds import Losses
from ortquant_fixes.samples.inputs import Sample

Outputs = dict[str, Any]
_MOST_GROUPS = 64
_EXTRAS = ("feeds", "labels")


@dataclass(frozen=True)
class Observation:
    expected: Outputs
    actual: Outputs
    sample: Sample


class OwnMetric:
    """`function(expected, actual)` gets lists with an entry per sample, and may also take `feeds` and `labels`."""

    def __init__(self, function: Callable[..., float]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "metric")
        parameters = list(inspect.signature(function).parameters.values())[2:]
        self.extras = {each.name: each.name for each in parameters if each.name in _EXTRAS}
        unnamed = [extra for extra in _EXTRAS if extra not in self.extras]
        for each in parameters:
            if each.name not in _EXTRAS and each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD:
                if not unnamed:
                    raise OrtQuantError(f"The metric {self.name} may take expected, actual, feeds and labels, no more.")
                self.extras[each.name] = unnamed.pop(0)

    def __call__(self, seen: Sequence[Observation]) -> float:
        lists = {"feeds": [each.sample.feed for each in seen], "labels": [each.sample.label for each in seen]}
        extras = {name: lists[extra] for name, extra in self.extras.items()}
        return float(self.function([each.expected for each in seen], [each.actual for each in seen], **extras))

    def needs_all(self, seen: Sequence[Observation]) -> bool:
        """Whether the function holds labels of its own, and so takes only these samples in this order."""
        whole = self(seen)
        try:
            self(seen[1:] or seen)
            others = self(seen[::-1]), self([*seen[1:], seen[0]])
        except Exception:  # Whatever it raises for a list of another length.
            return True
        return not all(math.isclose(whole, other, rel_tol=1e-5, abs_tol=1e-9) for other in others)

    def losses(self, seen: Sequence[Observation]) -> Losses:
        """The jackknife's pseudo-values: what each sample, or group of samples, adds to the metric."""
        whole, count = self(seen), len(seen)
        groups = np.array_split(np.arange(count), min(count, _MOST_GROUPS))
        sizes = np.array([len(group) for group in groups], np.float64)
        without = [self([*seen[: group[0]], *seen[group[-1] + 1 :]]) if count > 1 else 0.0 for group in groups]
        loss = sizes - (count * whole - (count - sizes) * np.array(without))
        if not np.isfinite(loss).all():
            return Losses(np.array([1 - whole if math.isfinite(whole) else math.inf]), np.ones(1))
        misses = np.round(loss)
        is_share = np.allclose(loss, misses, rtol=0, atol=1e-4) and ((misses >= 0) & (misses <= sizes)).all()
        if is_share and math.isclose(1 - misses.sum() / count, whole, abs_tol=1e-6):  # Each sample is right or wrong.
            return Losses((np.arange(count) < misses.sum()).astype(np.float64), np.ones(count), are_counts=True)
        return Losses(loss + sizes * (1 - whole - loss.sum() / count), sizes)
