"""Collect per-channel statistics of an activation over the samples, in memory that does not grow with their number."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import numpy as np

from ortquant_fixes.graph.dataflow import Array

MOST_HELD_OUT, ROWS_PER_SAMPLE = 16, 8
_FIRST_STRIDE = 4
# Unrelated samples lie about 1.4 apart, in standard deviations of a channel.
_COPY_DISTANCE, _MOST_REMEMBERED, _SKETCH_SIZE = 0.3, 256, 64
_LEAST_DEVIATION = 0.05  # Of a channel's mean, for samples of one row, which have no deviation of their own.
_TINY = 1e-36
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Moments:
    """The number of rows, and for each channel their minimum, maximum, sum and sum of squares."""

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

    @property
    def variance(self) -> Array:
        """The variance per channel, capped by the range, as float32 rounding inflates it for a constant channel."""
        difference = self.squares / np.float32(self.count) - np.square(self.mean)
        return np.clip(difference, 0, np.square(self.high - self.low) / 4)


def _bucketed(channels: Array) -> Array:
    return np.bincount(np.arange(len(channels)) % _SKETCH_SIZE, channels)


def _median(values: Array) -> float:
    """Return the median, ten times as fast as np.median does for a short vector."""
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def _sketch(sample: Moments) -> Array:
    """Return a few numbers by which near copies of a sample can be recognized, whatever the order of its rows."""
    return np.stack([_bucketed(sample.mean), _bucketed(sample.high)])


@dataclass(frozen=True)
class HeldOut:
    """A few rows of one sample, and how many rows each represents. The first holds the sample's largest magnitude."""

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
    """The statistics of one activation. Every fourth sample is held out, to test the scales that the others suggest.

    When too many are held out, every second one joins the others, so that they stay spread over the whole data. Copies
    and near copies of a sample count once, as a copy cannot test what its original suggested.
    """

    def __init__(self) -> None:
        self.moments: Moments | None = None
        self._everything: Moments | None = None
        self._held_out: list[HeldOut] = []
        self._sketches: deque[Array] = deque(maxlen=_MOST_REMEMBERED)
        self._seen, self._stride = 0, _FIRST_STRIDE

    @np.errstate(all="ignore")  # `is_finite` reports an overflow.
    def add(self, rows: Array) -> None:
        moments = Moments.of(rows)
        self._everything = moments.merged(self._everything)
        if self._sketches and self._lookalikes(moments):
            return
        self._sketches.append(_sketch(moments))
        if self._seen % self._stride == 1:
            self._held_out.append(HeldOut.of(rows, moments, self._seen))
        else:
            self.moments = moments.merged(self.moments)
        self._seen += 1
        if len(self._held_out) > MOST_HELD_OUT:
            for released in self._held_out[1::2]:
                self.moments = released.moments.merged(self.moments)
            self._held_out, self._stride = self._held_out[::2], 2 * self._stride

    def _lookalikes(self, sample: Moments) -> int:
        """Return how many of the remembered samples are near copies of this one."""
        assert self._everything
        variance = self._everything.variance
        if np.array_equal(sample.low, sample.high):
            variance = variance + np.square(_LEAST_DEVIATION * self._everything.mean)
        # One huge sample must not make all the small ones look alike.
        variance = _bucketed(variance) * min(1, sample.squares.sum() / sample.count / (variance.sum() + _TINY))
        variance = (variance + _median(variance)) / 2  # Nor may a little noise in a quiet channel tell them apart.
        squares = np.square(np.array(self._sketches) - _sketch(sample))
        # The mean of many rows varies less than one row does.
        distances = ((squares[:, 0] * sample.count + squares[:, 1]) / 2 / np.maximum(variance, _TINY)).sum(axis=1)
        return int(np.count_nonzero(distances <= _COPY_DISTANCE**2 * np.count_nonzero(variance)))

    @property
    def held_out(self) -> list[HeldOut]:
        """The held-out samples, without those that later samples have shown to be near copies of another."""
        return [each for each in self._held_out if self._lookalikes(each.moments) <= 1]

    @property
    def is_finite(self) -> bool:
        return self._everything is None or bool(np.isfinite(self._everything.squares).all())
