"""What equalization keeps of a tensor while the samples stream by. Its size does not grow with their number."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ortquant_fixes.graph.dataflow import Array

MOST_HELD_OUT, ROWS_PER_SAMPLE = 16, 8
_FIRST_STRIDE = 4
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Moments:
    """Each array has a value per channel."""

    count: int
    low: Array
    high: Array
    total: Array
    squares: Array

    @classmethod
    def of(cls, rows: Array) -> Moments:
        return cls(len(rows), rows.min(axis=0), rows.max(axis=0), rows.sum(axis=0), np.einsum("ij,ij->j", rows, rows))

    def merged(self, other: Moments | None) -> Moments:
        if other is None:
            return self
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Moments(self.count + other.count, low, high, self.total + other.total, self.squares + other.squares)

    @property
    def mean(self) -> Array:
        return self.total / np.float32(self.count)


@dataclass(frozen=True)
class HeldOut:
    """A few rows of one sample, and how many of its rows each stands for. The first holds its largest value."""

    moments: Moments
    rows: Array
    counts: Array

    @classmethod
    def of(cls, rows: Array, moments: Moments, number: int) -> HeldOut:
        if len(rows) <= ROWS_PER_SAMPLE:
            return cls(moments, rows.copy(), np.ones(len(rows), np.float32))
        channel = np.maximum(moments.high, -moments.low).argmax()
        extreme, others = np.abs(rows[:, channel]).argmax(), ROWS_PER_SAMPLE - 1
        # Evenly spaced, from a start that differs between samples.
        spread = ((np.arange(others) + number * _GOLDEN_RATIO % 1) * (len(rows) - 1) / others).astype(np.int64)
        spread += spread >= extreme
        counts = np.array([1, *[(len(rows) - 1) / others] * others], np.float32)
        return cls(moments, rows[[extreme, *spread]], counts)


class Statistics:
    """Every fourth sample is held out, to judge the candidates that the others suggest.

    When too many are held out, every second one joins the others, so that they stay spread over the whole data.
    """

    def __init__(self) -> None:
        self.moments: Moments | None = None
        self.held_out: list[HeldOut] = []
        self._seen, self._stride = 0, _FIRST_STRIDE

    def add(self, rows: Array) -> None:
        with np.errstate(all="ignore"):  # `is_finite` tells.
            moments = Moments.of(rows)
            if self._seen % self._stride == 1:
                self.held_out.append(HeldOut.of(rows, moments, self._seen))
            else:
                self.moments = moments.merged(self.moments)
            self._seen += 1
            if len(self.held_out) > MOST_HELD_OUT:
                for released in self.held_out[1::2]:
                    self.moments = released.moments.merged(self.moments)
                self.held_out, self._stride = self.held_out[::2], 2 * self._stride

    @property
    def is_finite(self) -> bool:
        every = [self.moments, *(each.moments for each in self.held_out)]
        return all(np.isfinite(moments.squares).all() for moments in every if moments)
