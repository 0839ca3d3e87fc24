"""How closely a quantized model's outputs agree with the float model's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.errors import OrtQuantError

Outputs = Sequence[dict[str, Any]]  # For each sample, the outputs by name.
Metric = Callable[[Outputs, Outputs], float]
Pairs = Sequence[tuple[NDArray[Any], NDArray[Any]]]
MOST_DECIBELS = 150.0
_FEW_SAMPLES, _RIVALS, _MOST_ANSWERS = 20, 8, 1000


def decibels(signal: float, noise: float) -> float:
    """Kept finite, so that it can be plotted and written as JSON."""
    if not math.isfinite(noise) or (noise and not signal):
        return -MOST_DECIBELS
    return min(10 * math.log10(signal / noise), MOST_DECIBELS) if noise else MOST_DECIBELS


def energies(expected: NDArray[Any], actual: NDArray[Any]) -> tuple[float, float]:
    """Of the signal and of the noise, over the elements that are finite in float. Another shape is all noise."""
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.float64)
    error = wanted - actual[finite] if expected.shape == actual.shape else wanted
    return float(wanted @ wanted), float(error @ error)


def _decisions(array: NDArray[Any]) -> NDArray[Any]:
    """The classes lie along the last axis that is longer than 1. An integer output is a decision already."""
    while array.ndim > 1 and array.shape[-1] == 1:
        array = array[..., 0]
    return np.asarray(array.argmax(-1) if array.dtype.kind == "f" and array.size and array.ndim else array)


def _has_classes(pairs: Pairs) -> bool:
    return any(a.dtype.kind != "f" or (a.ndim and math.prod(a.shape[a.ndim > 1 :]) > 1) for a, _ in pairs)


def _top1(pairs: Pairs) -> float | None:
    if not _has_classes(pairs):
        return None
    decided = [(_decisions(a), _decisions(b), a.shape == b.shape) for a, b in pairs]
    return sum(int((a == b).sum()) for a, b, alike in decided if alike) / max(sum(a.size for a, _, _ in decided), 1)


def _cosine(pairs: Pairs) -> float | None:
    def of_sample(a: NDArray[Any], b: NDArray[Any]) -> float:
        if a.shape != b.shape or np.array_equal(a, b):
            return float(a.shape == b.shape)
        finite = np.isfinite(a)
        a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(a @ b / np.linalg.norm(a) / np.linalg.norm(b)))

    return float(np.mean([of_sample(*pair) for pair in pairs])) if pairs[0][0].dtype.kind == "f" else None


def _sqnr(pairs: Pairs) -> float | None:
    if pairs[0][0].dtype.kind != "f":
        return None
    return decibels(*map(sum, zip(*(energies(*pair) for pair in pairs), strict=True)))


METRICS: dict[str, Callable[[Pairs], float | None]] = {"top1": _top1, "cosine": _cosine, "sqnr": _sqnr}


def _by_output(expected: Outputs, actual: Outputs) -> dict[str, Pairs]:
    names = [name for name, value in expected[0].items() if isinstance(value, np.ndarray)]
    return {name: [(a[name], b[name]) for a, b in zip(expected, actual, strict=True)] for name in names}


def agreement(expected: Outputs, actual: Outputs) -> dict[str, dict[str, float | None]]:
    """Each metric for each output; None where it has no meaning."""
    return {
        name: {key: of(pairs) for key, of in METRICS.items()} for name, pairs in _by_output(expected, actual).items()
    }


def noise_share(expected: Outputs, actual: Outputs) -> float:
    """A smooth measure of harm, for ranking."""
    found = (_sqnr(pairs) for pairs in _by_output(expected, actual).values())
    return sum(10 ** (-value / 10) for value in found if value is not None)


def _cautious_top1(pairs: Pairs) -> float | None:
    """The agreement if any answer's error fell on any other answer, less two standard errors.

    Unlike a count of changed answers it sees near misses, so a search cannot easily fit it by chance.
    """
    gaps, shifts = [], []
    for a, b in pairs:
        classes = next((size for size in reversed(a.shape) if size > 1), 1)
        if a.dtype.kind == "f" and a.shape == b.shape and a.size and classes > 1:
            rows, noisy = (array.reshape(-1, classes)[:_MOST_ANSWERS].astype(np.float64) for array in (a, b))
            leaders = np.argsort(-rows, axis=1)[:, np.arange(_RIVALS + 1).clip(max=classes - 1)]
            before, after = (np.take_along_axis(array, leaders, 1) for array in (rows, noisy))
            gaps.append(before[:, :1] - before[:, 1:])
            shifts.append(after[:, :1] - after[:, 1:] - gaps[-1])
    if not gaps:
        return None
    gap, shift = (array[:: len(array) // _MOST_ANSWERS + 1] for array in map(np.concatenate, (gaps, shifts)))
    holds = np.array([(row + shift >= 0).all(axis=1).mean() for row in gap])
    return float(holds.mean() - 2 * holds.std() / math.sqrt(len(holds)))


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    metric: Metric | None = None

    @classmethod
    def parse(cls, target: str | float, metric: Metric | None = None) -> Target:
        if metric is not None and not isinstance(target, str):
            return cls(getattr(metric, "__name__", "metric"), float(target), metric)
        name, _, number = (part.strip().lower() for part in str(target).partition("="))
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        if (
            metric is not None
            or name not in METRICS
            or not (math.isfinite(value) if name == "sqnr" else 0 < value <= 1)
        ):
            raise OrtQuantError(
                f"The target {target!r} is not understood. Write top1=0.98, cosine=0.99 (both at most 1) or sqnr=30 "
                "(in dB); with a metric of your own, give a number."
            )
        return cls(name, value)

    def score(self, expected: Outputs, actual: Outputs) -> float:
        """The worst output decides."""
        if self.metric is not None:
            return float(self.metric(expected, actual))
        found = [v for pairs in _by_output(expected, actual).values() if (v := METRICS[self.name](pairs)) is not None]
        if not found:
            raise OrtQuantError(f"No output of the model can be judged by {self.name}. Choose another target.")
        return min(found)

    def outlook(self, expected: Outputs, actual: Outputs) -> float:
        """A cautious forecast of the score on other samples. Only top-1 is coarse enough to need one."""
        pairs = _by_output(expected, actual).values() if self.name == "top1" and not self.metric else ()
        return min((value for value in map(_cautious_top1, pairs) if value is not None), default=math.inf)

    def doubt(self, expected: Outputs) -> str | None:
        """Why these samples are too few to trust the figure."""
        if self.name == "top1" and not self.metric:
            arrays = [pairs for pairs in _by_output(expected, expected).values() if _has_classes(pairs)]
            count = min((sum(_decisions(a).size for a, _ in pairs) for pairs in arrays), default=0)
            needed = math.ceil(round(3 / max(1 - self.value, 0.001), 6))  # The rule of three, at 95% confidence.
            if count < needed:
                return f"{count} answers are too few samples to trust top1={self.value:g}; give at least {needed}."
        return few_samples(len(expected))


def few_samples(count: int) -> str | None:
    return (
        f"{count} samples are too few to trust these figures; judge on {_FEW_SAMPLES} or more."
        if count < _FEW_SAMPLES
        else None
    )
