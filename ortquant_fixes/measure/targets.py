"""What the user asks of a quantized model."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.measure.metrics import METRICS, Metric, complement
from ortquant_fixes.measure.own_metric import OwnMetric
from ortquant_fixes.measure.tasks.reading import Settings
from ortquant_fixes.samples.user_code import load_name
from ortquant_fixes.storage.overwrites import split_loader

MetricSource = Callable[..., float] | str | os.PathLike[str]
_ROUNDING = 1e-12  # 9 of 10 reaches 0.9, whatever floating point makes of both.


@dataclass(frozen=True)
class Target:
    metric: Metric
    value: float
    own: OwnMetric | None = None
    settings: Settings = field(default_factory=Settings)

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


def _settings(metric: Metric, texts: list[str]) -> Settings:
    found = Settings()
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
        "(all at most 1), sqnr=30 (in dB), accuracy_drop=0.01 or perplexity_rise=0.02 (both fractions); with a metric "
        "of your own, give a number."
    )
