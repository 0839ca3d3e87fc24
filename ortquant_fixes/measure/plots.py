"""The report's two plots, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from ortquant_fixes.errors import printable
from ortquant_fixes.measure.metrics import MOST_DECIBELS
from ortquant_fixes.measure.results import TensorError

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 320, 76, 30, 14, 44
_LABEL_WIDTH, _LABEL_HEIGHT, _MOST_TICKS = 16, 12, 10
_NEAR_ONE = ("top1", "cosine")


def text(value: object) -> str:
    return escape(printable(str(value)))


def _even_ticks(values: Sequence[float], least_step: float = 0) -> list[float]:
    low, high = min(values), max(values)
    rough = max((high - low or abs(high) or 1) / 5, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


@dataclass(frozen=True)
class Scale:
    ticks: Sequence[float]
    warp: Callable[[float], float] = float

    def share(self, value: float) -> float:
        """From 0 at the first tick to 1 at the last. What lies beyond is drawn at the edge."""
        first, last = self.warp(self.ticks[0]), self.warp(self.ticks[-1])
        return min(max((self.warp(value) - first) / (last - first), 0), 1)


def score_scale(metric: str, scores: Sequence[float], target: float | None) -> Scale:
    """Agreements crowd below 1, so their distance from 1 is logarithmic. Losses are so away from 0, on both sides."""
    values = [*scores] if target is None else [*scores, target]
    if metric in _NEAR_ONE:
        least = min((1 - value for value in values if value < 1), default=0.01) / (2 if max(values) >= 1 else 1)
        most = min(max(1 - min(values), least * 1.01), 1)
        gaps = [factor * 10.0**power for power in range(0, -16, -1) for factor in (1, 0.5, 0.2)]
        first = max(place for place, gap in enumerate(gaps) if gap >= most)
        last = min((place for place, gap in enumerate(gaps) if gap <= least and place > first), default=len(gaps) - 1)
        shown = gaps[first : last + 1] if last - first < _MOST_TICKS else gaps[first - first % 3 : last + 3 : 3]
        return Scale([1 - gap for gap in shown], lambda value: -math.log(max(1 - value, shown[-1])))
    if metric in ("accuracy_drop", "perplexity_rise") and target:
        steps = [target * factor for factor in (0.5, 1, 2, 5, 20, 100, 1000, 10**4)]
        ticks = [*(-step for step in reversed(steps)), 0, *steps]
        first = max((place for place, tick in enumerate(ticks) if tick <= min(*values, 0)), default=0)
        last = min((place for place, tick in enumerate(ticks) if tick >= max(values)), default=len(ticks) - 1)
        return Scale(ticks[first : last + 1], lambda value: math.asinh(2 * value / steps[1]))
    return Scale(_even_ticks(values))


class _Plot:
    def __init__(self, across: Scale, up: Scale, x_title: str, y_title: str) -> None:
        self.across, self.up, self.label = across, up, f"{y_title} against {x_title}"
        self.parts = [
            f'<text x="{(_LEFT + _WIDTH) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{text(x_title)}</text>',
            f'<g transform="translate(13 {(_HEIGHT - _BOTTOM) / 2}) rotate(-90)">',
            f'<text text-anchor="middle">{text(y_title)}</text></g>',
        ]
        for tick in up.ticks:
            self.path("grid", f"M{_LEFT} {self.y(tick)}H{_WIDTH - _RIGHT}")
            self.parts.append(f'<text x="{_LEFT - 8}" y="{self.y(tick) + 4}" text-anchor="end">{tick:.10g}</text>')
        for tick in across.ticks:
            place = f'x="{self.x(tick)}" y="{_HEIGHT - _BOTTOM + 18}"'
            self.parts.append(f'<text {place} text-anchor="middle">{tick:g}</text>')

    def x(self, value: float) -> float:
        return round(_LEFT + self.across.share(value) * (_WIDTH - _RIGHT - _LEFT), 1)

    def y(self, value: float) -> float:
        return round(_HEIGHT - _BOTTOM - self.up.share(value) * (_HEIGHT - _BOTTOM - _TOP), 1)

    def path(self, kind: str, commands: str) -> None:
        self.parts.append(f'<path class="{kind}" d="{commands}"/>')

    def dot(self, x: float, y: float, kind: str, radius: float, hint: str) -> None:
        place = f'cx="{self.x(x)}" cy="{self.y(y)}" r="{radius}"'
        self.parts.append(f'<circle class="{kind}" {place}><title>{text(hint)}</title></circle>')

    def svg(self) -> str:
        frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{text(self.label)}"'
        return f"<svg {frame}>{''.join(self.parts)}</svg>"


def error_plot(tensors: Sequence[TensorError], worst: Sequence[TensorError]) -> str:
    noisy = [tensor for tensor in tensors if tensor.sqnr < MOST_DECIBELS]
    if not noisy:
        return "<p>No tensor that both models have under one name differs.</p>"
    levels, marked = [tensor.sqnr for tensor in noisy], {tensor.name for tensor in worst}
    scales = Scale(_even_ticks([0, len(noisy) - 1], 1)), Scale(_even_ticks(levels))
    plot = _Plot(*scales, "tensor, in the order of the network", "SQNR in dB (higher is better)")
    points = " ".join(f"{plot.x(index)},{plot.y(level)}" for index, level in enumerate(levels))
    plot.parts.append(f'<polyline class="line" points="{points}"/>')
    for index, tensor in enumerate(noisy):
        kind, radius = ("bad", 4) if tensor.name in marked else ("point", 1.5)
        plot.dot(index, tensor.sqnr, kind, radius, f"{tensor.name}: {tensor.sqnr:.1f} dB")
    return plot.svg()


@dataclass(frozen=True)
class Point:
    label: str
    hint: str
    cost: float  # Speed or size, against float.
    score: float
    is_chosen: bool = False
    bound: float | None = None
    cost_interval: Sequence[float] | None = None


def tradeoff_plot(points: Sequence[Point], cost_title: str, metric: str, target: float | None) -> str:
    """A vertical whisker ends at a score's bound, and a horizontal one spans the interval of the speed."""
    scores = [value for point in points for value in (point.score, point.bound) if value is not None]
    across = Scale(_even_ticks([1, *(point.cost for point in points)]))
    plot = _Plot(across, score_scale(metric, scores, target), cost_title, metric)
    plot.path("rule", f"M{plot.x(1)} {_TOP}V{_HEIGHT - _BOTTOM}")
    if target is not None:
        plot.path("rule", f"M{_LEFT} {plot.y(target)}H{_WIDTH - _RIGHT}")
        plot.parts.append(f'<text x="{_LEFT + 6}" y="{plot.y(target) - 4}">target</text>')
    labelled: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: point.is_chosen):
        x, y = plot.x(point.cost), plot.y(point.score)
        if point.bound is not None:
            plot.path("whisker", f"M{x} {y}V{plot.y(point.bound)}m-3 0h6")
        if point.cost_interval:
            plot.path("whisker", f"M{plot.x(point.cost_interval[0])} {y}H{plot.x(point.cost_interval[1])}")
        plot.dot(point.cost, point.score, "good" if point.is_chosen else "point", 4 + 2 * point.is_chosen, point.hint)
        x, y = x + 7, y - 4
        while any(abs(x - left) < _LABEL_WIDTH and abs(y - top) < _LABEL_HEIGHT for left, top in labelled):
            y += _LABEL_HEIGHT
        labelled.append((x, y))
        plot.parts.append(f'<text x="{x:.1f}" y="{y:.1f}">{text(point.label)}</text>')
    return plot.svg()
