"""The report's two plots, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from ortquant_fixes.errors import printable
from ortquant_fixes.measure.comparison import TensorError
from ortquant_fixes.measure.metrics import MOST_DECIBELS

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 300, 76, 20, 14, 44


def text(value: object) -> str:
    return escape(printable(str(value)))


class _Axis:
    def __init__(self, values: Sequence[float], start: float, end: float, least_step: float = 0) -> None:
        low, high = min(values), max(values)
        rough = max((high - low or abs(high) or 1) / 5, least_step)
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        first = math.floor(low / step)
        self.ticks: list[float] = [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
        self.start, self.end = start, end

    def __call__(self, value: float) -> float:
        return round(
            self.start + (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]) * (self.end - self.start), 1
        )


class _Plot:
    def __init__(self, xs: Sequence[float], ys: Sequence[float], x_title: str, y_title: str, x_step: float = 0) -> None:
        self.x, self.y = _Axis(xs, _LEFT, _WIDTH - _RIGHT, x_step), _Axis(ys, _HEIGHT - _BOTTOM, _TOP)
        self.label = f"{y_title} against {x_title}"
        self.parts = [
            *(f'<path class="grid" d="M{_LEFT} {self.y(tick)}H{_WIDTH - _RIGHT}"/>' for tick in self.y.ticks),
            *(
                f'<text x="{_LEFT - 8}" y="{self.y(tick) + 4}" text-anchor="end">{tick:g}</text>'
                for tick in self.y.ticks
            ),
            *(
                f'<text x="{self.x(t)}" y="{_HEIGHT - _BOTTOM + 18}" text-anchor="middle">{t:g}</text>'
                for t in self.x.ticks
            ),
            f'<text x="{(_LEFT + _WIDTH) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{text(x_title)}</text>',
            f'<g transform="translate(13 {(_HEIGHT - _BOTTOM) / 2}) rotate(-90)">',
            f'<text text-anchor="middle">{text(y_title)}</text></g>',
        ]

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
    plot = _Plot([0, len(noisy) - 1], levels, "tensor, in the order of the network", "SQNR in dB (higher is better)", 1)
    points = " ".join(f"{plot.x(index)},{plot.y(level)}" for index, level in enumerate(levels))
    plot.parts.append(f'<polyline class="line" points="{points}"/>')
    for index, tensor in enumerate(noisy):
        kind, radius = ("bad", 4) if tensor.name in marked else ("point", 1.5)
        plot.dot(index, tensor.sqnr, kind, radius, f"{tensor.name}: {tensor.sqnr:.1f} dB")
    return plot.svg()


def tradeoff_plot(points: Sequence[tuple[float, float, bool, str]], metric: str, target: float | None) -> str:
    """Each point is (speed, score, whether it was chosen, name). They are numbered from 1."""
    points = [(x, y if math.isfinite(y) else 0, *rest) for x, y, *rest in points]  # type: ignore[misc]
    scores = [point[1] for point in points] + ([] if target is None else [target])
    plot = _Plot([1, *(point[0] for point in points)], scores, "speed against float", metric)
    plot.parts.append(f'<path class="rule" d="M{plot.x(1)} {_TOP}V{_HEIGHT - _BOTTOM}"/>')
    if target is not None:
        plot.parts.append(f'<path class="rule" d="M{_LEFT} {plot.y(target)}H{_WIDTH - _RIGHT}"/>')
    for number, (speed, score, chosen, name) in enumerate(points, 1):
        plot.dot(speed, score, "good" if chosen else "point", 7 if chosen else 4, name)
        plot.parts.append(f'<text x="{plot.x(speed) + 9}" y="{plot.y(score) + 4}">{number}</text>')
    return plot.svg()
