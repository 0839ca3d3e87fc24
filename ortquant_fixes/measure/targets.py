"""Parse a target such as `top1=0.98`, and wrap a user's own metric so that it gets a confidence bound too."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.measure.bounds import Losses
from ortquant_fixes.measure.metrics import METRICS, Metric, complement
from ortquant_fixes.measure.tasks.reading import TargetSettings
from ortquant_fixes.samples.inputs import Sample
from ortquant_fixes.samples.user_code import load_name
from ortquant_fixes.storage.overwrites import split_loader

MetricSource = Callable[..., float] | str | os.PathLike[str]
_ROUNDING = 1e-12  # 9 of 10 reaches 0.9, whatever floating point makes of both.


@dataclass(frozen=True)
class Target:
    metric: Metric
    value: float
    own: OwnMetric | None = None
    settings: TargetSettings = field(default_factory=TargetSettings)

    @property
    def name(self) -> str:
        return self.metric.name

    @property
    def allowed_loss(self) -> float:
        allowed = self.metric.allowed_loss(self.value)
        return allowed + abs(allowed) * _ROUNDING

    def score(self, loss: float) -> float | None:
        return round(self.metric.score(loss), 14) if math.isfinite(loss) else None


def _number(text: object) -> float:
    try:
        return float(str(text))
    except ValueError:
        return math.nan


def _own(metric: MetricSource) -> OwnMetric:
    if callable(metric):
        return OwnMetric(metric)
    if function := split_loader(metric):
        return OwnMetric(load_name(*function))
    raise OrtQuantError(f"The metric '{metric}' is not understood. Name a function of yours as file.py:function.")


def _settings(metric: Metric, texts: list[str]) -> TargetSettings:
    found = TargetSettings()
    for text in texts:
        key, _, value = (each.strip() for each in text.partition("="))
        if key.lower() not in metric.settings or not value:
            known = f"takes {', '.join(metric.settings)}, each as `,name=value`" if metric.settings else "takes none"
            raise OrtQuantError(f"The target's setting {text!r} is not understood. {metric.name} {known}.")
        found[key.lower()] = value
    return found


def parse_target(target: str | float | None, metric: MetricSource | None = None) -> Target | None:
    if target is None:
        if metric is not None:
            raise OrtQuantError("A metric needs a target: the number that it must reach.")
        return None
    if metric is not None and math.isfinite(value := _number(target)):
        own = _own(metric)
        return Target(Metric(own.name, lambda _: None, complement, complement, math.isfinite, ""), value, own)
    first, *settings = str(target).split(",")
    name, _, number = first.partition("=")
    known = METRICS.get(name.strip().lower().replace("-", "_"))
    if metric is None and known and known.accepts(value := _number(number)):
        return Target(known, value, settings=_settings(known, settings))
    raise OrtQuantError(
        f"The target {target!r} is not understood. Write top1=0.98, cosine=0.99, detections=0.9, text=0.95, mask=0.9 "
        "(all at most 1), sqnr=30 (in dB), accuracy_drop=0.01 or perplexity_rise=0.02 (both fractions); with "
        "--app also wer=0.1 or equal=0.95; with a metric of your own, give a number."
    )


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
        """Return whether the function holds labels of its own, and so works only on these samples in this order."""
        whole = self(seen)
        try:
            self(seen[1:] or seen)
            others = self(seen[::-1]), self([*seen[1:], seen[0]])
        except Exception:  # Whatever it raises for a list of another length.
            return True
        return not all(math.isclose(whole, other, rel_tol=1e-5, abs_tol=1e-9) for other in others)

    def losses(self, seen: Sequence[Observation]) -> Losses:
        """Return what each sample, or group of samples, adds to the metric. These are the jackknife's pseudo-values."""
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
