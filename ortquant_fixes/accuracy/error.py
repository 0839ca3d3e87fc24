"""How far one output of a changed model is from the float model's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_DECIBELS = 150.0
RUINOUS_NOISE = 0.1  # As a share of the signal: 10 dB.
_LEAST_MASK, _LEAST_HUGE, _GAP = 50, 1000, 16


def decibels(signal: float, noise: float) -> float:
    """Return the signal-to-noise ratio in dB. It is kept finite, so that it can be plotted and written as JSON."""
    if not math.isfinite(noise) or (noise and not signal):
        return -MOST_DECIBELS
    return min(10 * math.log10(signal / noise), MOST_DECIBELS) if noise else MOST_DECIBELS


def _energy(array: NDArray[Any]) -> float:
    flat = array.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def _huge(values: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Mark the values that stand far apart from all others, such as logits masked with -1e9. Return None if none do."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if -low < _LEAST_MASK and high < _LEAST_HUGE:
        return None
    top = max(-low, high)
    for sizes in (np.abs(each) for each in (values.ravel()[:: values.size // 1000 + 1], values)):  # A glance first.
        if ((sizes > top / _GAP) & (sizes < top / 4)).any():
            return None
    huge = np.asarray(sizes >= top / 4)
    return huge if np.count_nonzero(sizes[~huge]) > 1 else None


@dataclass(frozen=True)
class Pair:
    """One output of one sample, or a part of it, from both models. The shapes are equal."""

    expected: NDArray[Any]
    actual: NDArray[Any]
    has_classes: bool = True
    is_one_number: bool = False
    labels: NDArray[Any] | None = None  # One for each answer. A negative one is to be ignored.
    next_tokens: NDArray[Any] | None = None  # Likewise.
    row_sizes: NDArray[Any] | None = None  # If the sample is a batch, how many of the values each of its rows has.
    threshold: float | None = None  # If each value is an answer of its own: yes above this, else no.

    @property
    def is_float(self) -> bool:
        return self.expected.dtype.kind == "f"

    @cached_property
    def _finite(self) -> tuple[NDArray[Any], NDArray[Any], float]:
        """Return the float model's values, their errors, and the values' energy.

        Logits that are masked with -inf are left out. So are huge values, if they would hide the others' errors.
        """
        expected, actual = (a.astype(np.promote_types(a.dtype, "f4"), copy=False) for a in (self.expected, self.actual))
        if not math.isfinite(signal := _energy(expected)):
            finite = np.isfinite(expected)
            expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
            signal = _energy(expected)
        with np.errstate(over="ignore"):
            error = actual - expected
        while (huge := _huge(expected)) is not None:
            rest, rest_error = np.where(huge, 0, expected), np.where(huge, 0, error)
            if not _energy(rest_error) * signal >= _energy(error) * _energy(rest):
                break
            expected, error, signal = rest, rest_error, _energy(rest)
        return expected, error, signal

    @cached_property
    def energies(self) -> tuple[float, float]:
        """The energies of the signal and of the noise. A result that is not finite counts as the most noise shown."""
        _, error, signal = self._finite
        noise = _energy(error)
        return signal, noise if math.isfinite(noise) else (signal or 1) * 10 ** (MOST_DECIBELS / 10)

    def _by_row(self, first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
        """Return the dot product of the two arrays for each row of the batch."""
        if self.row_sizes is None:
            return np.array([np.einsum("i,i", first.ravel(), second.ravel(), dtype=np.float64)])
        with np.errstate(all="ignore"):
            products = np.multiply(first, second, dtype=np.float64).ravel()
            return np.add.reduceat(products, np.cumsum(self.row_sizes) - self.row_sizes)

    @cached_property
    def row_energies(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The energies of the signal and of the noise for each row of the batch."""
        if self.row_sizes is None:
            return np.array(self.energies[:1]), np.array(self.energies[1:])
        signal, noise = (self._by_row(array, array) for array in self._finite[:2])
        return signal, np.where(np.isfinite(noise), noise, self.energies[1])

    def cosines(self) -> NDArray[np.float64]:
        """Return a cosine for each row of the batch, so that a large row hides no other."""
        (signal, noise), overlap = self.row_energies, self._by_row(*self._finite[:2])
        with np.errstate(all="ignore"):
            cosines = (signal + overlap) / np.sqrt(signal * (signal + 2 * overlap + noise))
        return np.where((noise > 0) & np.isfinite(cosines), np.clip(cosines, -1, 1), noise == 0)

    def noise_share(self, ignores_shifts: bool) -> float:
        """Return the noise as a share of the signal. `ignores_shifts` leaves out a shift of a whole row of logits."""
        if not self.is_float:
            return float(np.mean(self.expected != self.actual))
        signal, noise = self.energies
        if ignores_shifts and self.has_classes and self.threshold is None and noise < signal:
            expected, error = (class_rows(array) for array in self._finite[:2])
            signal -= _energy(expected.mean(-1, np.float64)) * expected.shape[-1]
            noise -= _energy(error.mean(-1, np.float64)) * error.shape[-1]
        return max(noise, 0) / signal if signal > 0 else float(noise > 0)

    @cached_property
    def answers(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The answers of both models. An integer output is an answer already, and a row with NaN gives -1."""
        if not self.is_float:
            return self.expected.ravel(), self.actual.ravel()
        return choices(self.expected, self.threshold).ravel(), choices(self.actual, self.threshold).ravel()


def choices(scores: NDArray[Any], threshold: float | None = None) -> NDArray[Any]:
    """Return the best class of each row, or with a threshold whether each score is above it. NaN gives -1."""
    if threshold is not None:
        return np.where(np.isnan(scores), -1, scores > threshold)
    rows = class_rows(scores)
    chosen = rows.argmax(-1)
    return np.where(np.isnan(rows[np.arange(len(rows)), chosen]), -1, chosen)


def class_rows(array: NDArray[Any]) -> NDArray[Any]:
    """Return a matrix with a column for each class. The classes lie along the last axis that is longer than 1."""
    return array.reshape(-1, next((size for size in reversed(array.shape) if size > 1), 1))
