"""The report's plots, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from ortquant_fixes.accuracy.tracing import TensorError
from ortquant_fixes.errors import printable

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 380, 76, 30, 14, 44
_LABEL_WIDTH, _LABEL_HEIGHT = 16, 12
_FLOAT_ROUNDING_DB = 110  # One tensor that differs by no more would flatten the plot of all others.
_NEAR_ONE, _USUAL_TARGET = ("top1", "cosine", "detections", "text", "mask"), 0.99
# From the target, a step that is just worth seeing.
_UNITS: dict[str, Callable[[float], float]] = {
    "sqnr": lambda _: 1,
    "accuracy_drop": lambda target: target / 4,
    "perplexity_rise": lambda target: target / 4,
}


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
        """Return a value's place on the axis, from 0 at the first tick to 1 at the last. Others go to the edge."""
        first, last = self.warp(self.ticks[0]), self.warp(self.ticks[-1])
        return min(max((self.warp(value) - first) / (last - first), 0), 1)


def score_scale(metric: str, scores: Sequence[float], target: float | None) -> Scale:
    """Return an axis that is stretched around the target, so that a hopeless candidate takes little room."""
    if metric in _NEAR_ONE:
        gap = 1 - (target or _USUAL_TARGET) or 1 - _USUAL_TARGET
        factors = (1e6, 1e3, 100, 10, 5, 2, 1.5, 1, 0.7, 0.5, 0.2, 0.1, 0.01)
        ticks = sorted({max(round(1 - gap * factor, 12), 0) for factor in factors} | {1})

        def distance(value: float) -> float:
            return -4 * math.log(max((1 - value) / gap, 1e-4))

    elif target and metric in _UNITS:
        unit = _UNITS[metric](target)
        steps = (1, 2, 4, 8, 20, 80, 400)
        ticks = [target + step * unit for step in (*(-step for step in reversed(steps)), 0, *steps)]

        def distance(value: float) -> float:
            return (value - target) / unit

    else:
        return Scale(_even_ticks([*scores] if target is None else [*scores, target]))
    values = [*scores] if target is None else [*scores, target]
    first = max((place for place, tick in enumerate(ticks) if tick < min(values)), default=0)
    last = min((place for place, tick in enumerate(ticks) if tick > max(values)), default=len(ticks) - 1)
    return Scale(ticks[min(first, len(ticks) - 2) : max(last, 1) + 1], lambda value: math.asinh(distance(value)))


class _Plot:
    def __init__(self, across: Scale, up: Scale, x_title: str, y_title: str) -> None:
        self.across, self.up, self.label = across, up, f"{y_title} against {x_title}"
        self.parts = [
            f'<text x="{(_LEFT + _WIDTH) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{text(x_title)}</text>',
            f'<g transform="translate(13 {(_HEIGHT - _BOTTOM) / 2}) rotate(-90)">',
            f'<text text-anchor="middle">{text(y_title)}</text></g>',
        ]
        self._labelled: list[tuple[float, float]] = []
        last = math.inf
        for tick in up.ticks:
            if last - self.y(tick) < _LABEL_HEIGHT:
                continue
            last = self.y(tick)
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

    def name_dot(self, across: float, up: float, label: str) -> None:
        """Write the label beside a point, unless an earlier label is in the way."""
        x, y = self.x(across) + 7, self.y(up) - 4
        if all(abs(x - left) >= _LABEL_WIDTH or abs(y - top) >= _LABEL_HEIGHT for left, top in self._labelled):
            self._labelled.append((x, y))
            self.parts.append(f'<text x="{x:.1f}" y="{y:.1f}">{text(label)}</text>')

    def svg(self) -> str:
        frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{text(self.label)}"'
        return f"<svg {frame}>{''.join(self.parts)}</svg>"


def _in_order(tensors: Sequence[TensorError], values: Sequence[float], title: str) -> _Plot:
    scales = Scale(_even_ticks([0, len(tensors) - 1], 1)), Scale(_even_ticks(values))
    return _Plot(*scales, "tensor, in the order of the network", title)


def _noisy(tensors: Sequence[TensorError]) -> list[TensorError]:
    return [tensor for tensor in tensors if tensor.sqnr < _FLOAT_ROUNDING_DB]


def error_plot(tensors: Sequence[TensorError]) -> str:
    if not (noisy := _noisy(tensors)):
        return "<p>No tensor that both models have under one name differs.</p>"
    plot = _in_order(noisy, [tensor.sqnr for tensor in noisy], "SQNR in dB (higher is better)")
    points = " ".join(f"{plot.x(index)},{plot.y(tensor.sqnr)}" for index, tensor in enumerate(noisy))
    plot.parts.append(f'<polyline class="line" points="{points}"/>')
    for index, tensor in enumerate(noisy):
        plot.dot(index, tensor.sqnr, "point", 1.5, f"{tensor.name}: {tensor.sqnr:.1f} dB")
    return plot.svg()


def harm_plot(tensors: Sequence[TensorError], worst: Sequence[TensorError]) -> str:
    """Draw a bar for each tensor's share of the noise in the outputs. The worst are red, and labelled by rank."""
    noisy = _noisy(tensors)
    harms = {index: 10 ** (-db / 10) for index, tensor in enumerate(noisy) if (db := tensor.output_sqnr) is not None}
    if not (total := sum(harms.values())):
        return ""
    shares = {index: 100 * harm / total for index, harm in harms.items()}
    plot = _in_order(noisy, [0, *shares.values()], "share of the measured harm, in %")
    ranks = {tensor.name: str(rank) for rank, tensor in enumerate(worst, 1)}
    for index, share in sorted(shares.items(), key=lambda each: -each[1]):
        name = noisy[index].name
        plot.path("bar bad" if name in ranks else "bar", f"M{plot.x(index)} {plot.y(0)}V{plot.y(share)}")
        kind, radius = ("bad", 3) if name in ranks else ("point", 1.5)
        plot.dot(index, share, kind, radius, f"{name}: {share:.1f}%")
        if name in ranks and share >= 1:  # Smaller ones crowd on the axis.
            plot.name_dot(index, share, ranks[name])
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
    """Plot each candidate's score against its cost, with whiskers for the score's bound and the speed's interval."""
    scores = [value for point in points for value in (point.score, point.bound) if value is not None]
    across = Scale(_even_ticks([1, *(point.cost for point in points)]))
    plot = _Plot(across, score_scale(metric, scores, target), cost_title, metric)
    plot.path("rule", f"M{plot.x(1)} {_TOP}V{_HEIGHT - _BOTTOM}")
    if target is not None:
        plot.path("rule", f"M{_LEFT} {plot.y(target)}H{_WIDTH - _RIGHT}")
        plot.parts.append(f'<text x="{_LEFT + 6}" y="{plot.y(target) - 4}">target</text>')
    for point in sorted(points, key=lambda point: point.is_chosen):
        x, y = plot.x(point.cost), plot.y(point.score)
        if point.bound is not None:
            plot.path("whisker", f"M{x} {y}V{plot.y(point.bound)}m-3 0h6")
        if point.cost_interval:
            plot.path("whisker", f"M{plot.x(point.cost_interval[0])} {y}H{plot.x(point.cost_interval[1])}")
        kind, radius = ("good", 6) if point.is_chosen else ("point", 4)
        plot.dot(point.cost, point.score, kind, radius, f"{point.label}: {point.hint}")
    for point in sorted(points, key=lambda point: not point.is_chosen):
        plot.name_dot(point.cost, point.score, point.label)
    return plot.svg()
