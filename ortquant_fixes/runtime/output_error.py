"""How far one output of a changed model is from the float model's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_DECIBELS = 150.0


def decibels(signal: float, noise: float) -> float:
    """Kept finite, so that it can be plotted and written as JSON."""
    if not math.isfinite(noise) or (noise and not signal):
        return -MOST_DECIBELS
    return min(10 * math.log10(signal / noise), MOST_DECIBELS) if noise else MOST_DECIBELS


def _energy(array: NDArray[Any]) -> float:
    flat = array.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


@dataclass(frozen=True)
class Pair:
    """One output of one sample, or a part of it, from both models. The shapes are equal."""

    expected: NDArray[Any]
    actual: NDArray[Any]
    has_classes: bool = True
    is_one_number: bool = False
    labels: NDArray[Any] | None = None  # One for each answer. A negative one is to be ignored.
    next_tokens: NDArray[Any] | None = None  # Likewise.

    @property
    def is_float(self) -> bool:
        return self.expected.dtype.kind == "f"

    @cached_property
    def _finite(self) -> tuple[NDArray[Any], NDArray[Any], float]:
        """The float values, their errors, and the values' energy. Masked logits, which are -inf, are left out."""
        expected, actual = (a.astype(np.promote_types(a.dtype, "f4"), copy=False) for a in (self.expected, self.actual))
        if not math.isfinite(signal := _energy(expected)):
            finite = np.isfinite(expected)
            expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
            signal = _energy(expected)
        with np.errstate(over="ignore"):
            return expected, actual - expected, signal

    @cached_property
    def energies(self) -> tuple[float, float]:
        """Of the signal and of the noise. A result that is not finite counts as the most noise that is shown."""
        _, error, signal = self._finite
        noise = _energy(error)
        return signal, noise if math.isfinite(noise) else (signal or 1) * 10 ** (MOST_DECIBELS / 10)

    def cosine(self) -> float:
        (expected, error, _), (signal, noise) = self._finite, self.energies
        overlap = float(np.einsum("i,i", expected.ravel(), error.ravel(), dtype=np.float64))
        lengths = signal * (signal + 2 * overlap + noise)
        if not noise or not 0 < lengths < math.inf:
            return float(not noise)
        return min((signal + overlap) / math.sqrt(lengths), 1.0)

    def noise_share(self, ignores_shifts: bool) -> float:
        """A smooth measure of harm. Adding one number to all of an answer's logits changes no answer."""
        if not self.is_float:
            return float(np.mean(self.expected != self.actual))
        signal, noise = self.energies
        if ignores_shifts and self.has_classes and noise < signal:
            expected, error = (class_rows(array) for array in self._finite[:2])
            signal -= _energy(expected.mean(-1, np.float64)) * expected.shape[-1]
            noise -= _energy(error.mean(-1, np.float64)) * error.shape[-1]
        return max(noise, 0) / signal if signal > 0 else float(noise > 0)

    @cached_property
    def answers(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """An integer output is an answer already. A row with NaN has none, which shows as -1."""
        if not self.is_float:
            return self.expected.ravel(), self.actual.ravel()
        rows = class_rows(self.actual)
        chosen = rows.argmax(-1)
        return class_rows(self.expected).argmax(-1), np.where(np.isnan(rows[np.arange(len(rows)), chosen]), -1, chosen)


def class_rows(array: NDArray[Any]) -> NDArray[Any]:
    """The classes lie along the last axis that is longer than 1."""
    return array.reshape(-1, next((size for size in reversed(array.shape) if size > 1), 1))
