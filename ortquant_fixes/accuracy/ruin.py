"""Decide whether a model is ruined. The repair, `quantize_blocks`, `compare` and the search all ask here.

A model is ruined when it changes more than one answer in ten, or when its error is about as large as what tells one
input from another. Each output is judged by the figures that fit it, and the worst one decides:

- Class scores, by the total variation between the two softmaxes. It tracks the share of changed answers, and is far
  steadier than counting them.
- Every float output, by its SQNR with each column's own mean taken from the signal.
- Integer outputs, by the share of values that changed.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.accuracy.error import RUINOUS_NOISE, Pair, decibels

RUINED = 1.0  # The score of a `Damage` at the line.
GOOD = 0.25  # Half as large an error: a total variation of 0.05, or 16 dB.
_RUINOUS_SHARE = 0.1  # Of changed answers.
_MOST_VALUES = 2**20  # Of one output for one sample. Rows are skipped in a larger one, to bound the time.
_MASK = -1e4  # Logits this low, and a hundred times as large as all others, are switched off on purpose.
# The logits of real classifiers and language models spread by 2 to 8 within a row. A regression's values may be larger.
_MOST_LOGIT_SPREAD = 10
_CLASS_NAMES = re.compile("logit", re.IGNORECASE)
_CLEAR_WIN = 0.2  # The mean probability of the best class.
_PROBABILITY_WEIGHT = (
    1.6  # Scores meet a threshold. A detector at 11 dB loses one object in ten, so their line is 12 dB.
)
_LOUD_ROW, _LEAST_ROW_LENGTH = 16, 4  # A loud row has this many times the energy of a usual one.
_LEAST_PROBABILITY_SPREAD = 0.1
_FEW_COLUMNS = 16  # So few are often different quantities, each in its own unit.


class Damage(NamedTuple):
    """How far an output is from float. `score` is 1 at the line of ruin, and grows with the energy of the error."""

    score: float
    output: str = ""
    figure: str = "no error"  # The same in words.
    noise: float = 0.0  # The error's energy as a share of the signal's, whichever figure gave the score.
    group: int = 0  # Of samples, where they are judged in groups.
    answers: float = 0.0  # The score by changed answers alone. Few samples measure it far less surely than the SQNR.

    @property
    def is_ruined(self) -> bool:
        return self.score > RUINED

    def __str__(self) -> str:
        return f"{self.figure} in {self.output!r}" if self.output else self.figure


class SampleError(NamedTuple):
    noise: float = 0.0  # As a share of the signal.
    variation: float = 0.0  # The total variation of class scores.
    changed: float = 0.0  # The share of integers that differ.
    weight: float = 1.0  # How much the noise counts in this kind of output.


def _rows(array: NDArray[Any]) -> NDArray[Any]:
    """Return a matrix whose columns are the last axis, with a bounded number of rows."""
    rows = array.reshape(-1, array.shape[-1] if array.ndim and array.shape[-1] <= _MOST_VALUES else 1)
    if rows.size > _MOST_VALUES:  # Not at even steps, which could all meet one channel.
        rows = rows[np.random.default_rng(0).integers(len(rows), size=_MOST_VALUES // rows.shape[1])]
    return rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)


def _counted(rows: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which values count: all but those that are not finite, and logits that a mask has switched off."""
    counted = np.isfinite(rows)
    masked = counted & (rows <= _MASK)
    if masked.any() and np.abs(rows[counted & ~masked]).max(initial=0) * 100 < -rows[masked].max():
        counted &= ~masked
    return np.asarray(counted)


def _softmax(rows: NDArray[Any]) -> NDArray[Any]:
    powers = np.exp(rows - rows.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _column_means(values: NDArray[Any], counted: NDArray[np.bool_]) -> NDArray[Any]:
    if counted.all():
        return np.asarray(values.mean(0, np.float64))
    return np.asarray(np.where(counted, values, 0).sum(0, np.float64) / np.maximum(counted.sum(0), 1))


def _row_factors(rows: NDArray[Any], counted: NDArray[np.bool_]) -> NDArray[Any]:
    """Return factors that bring a few loud rows, such as a token with huge values, down to the size of the others."""
    energies = np.square(rows if counted.all() else np.where(counted, rows, 0), dtype=np.float64).sum(1, keepdims=True)
    usual = lower_quantile(energies.ravel(), 0.75)
    return np.where((energies > _LOUD_ROW * usual) & (usual > 0), np.sqrt(usual / energies), 1).astype(rows.dtype)


def lower_quantile(values: NDArray[Any], share: float) -> float:
    return float(np.sort(values)[int(share * (len(values) - 1))])


class _Columns(NamedTuple):
    """The mean and the variance of each column, over the values of one sample that count."""

    mean: NDArray[Any]
    variance: NDArray[Any]

    @classmethod
    def of(cls, rows: NDArray[Any], counted: NDArray[np.bool_]) -> _Columns:
        mean = _column_means(rows, counted)
        return cls(mean, _column_means(np.square(rows - mean.astype(rows.dtype), dtype=np.float64), counted))

    def joined(self) -> _Columns:
        return _Columns(self.mean.mean(keepdims=True), self.variance.mean(keepdims=True) + self.mean.var())

    def energy(self, center: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.variance + np.square(self.mean - center))


class _Signal:
    """What tells one input from another in a float output: how far each column moves about its own center.

    In probabilities only the large values matter, so all columns and samples are pooled. In other outputs, neither a
    large column nor a loud sample may hide the error of the others, so each is held against its own size. But none is
    held against less than a typical size, as a nearly silent one has no answer to lose.
    """

    def __init__(self, samples: Sequence[_Columns], is_pooled: bool, least: float) -> None:
        self.center = np.median([each.mean for each in samples], axis=0)
        energies = np.array([each.energy(self.center) for each in samples])
        loudness = energies.mean(1)
        self.loud = math.inf if is_pooled else lower_quantile(loudness, 0.75) or math.inf
        variance = (energies / np.maximum(loudness / self.loud, 1)[:, None]).mean(0)
        # A column moves if that is more than float32's own rounding, of its values and of the other columns'.
        moving = variance[variance > np.maximum(np.square(self.center), variance.max() / 10) * 1e-13]
        if not moving.size:  # One row, or copies of it.
            variance = np.full_like(variance, self.center.var() or np.square(self.center).mean())
        elif is_pooled:
            variance = np.full_like(variance, variance.mean())
        else:
            variance = np.maximum(variance, lower_quantile(moving, 0.1 if len(variance) <= _FEW_COLUMNS else 0.5))
        self.variance, self.is_pooled = np.maximum(variance, least), is_pooled

    def noise_share(self, columns: _Columns, noise: NDArray[Any]) -> float:
        """Return one sample's noise as a share of the signal. A column that is all noise counts as 1."""
        if not self.variance.all():  # The output is always zero, so there is nothing to measure against.
            return 0.0
        shares = noise / self.variance / max(float(columns.energy(self.center).mean()) / self.loud, 1)
        return float((shares if self.is_pooled else np.minimum(shares, 1)).mean())


class _FloatOutput:
    """How to judge one float output, learnt from the float model's values."""

    def __init__(self, name: str, pairs: Sequence[Pair], is_made_up: bool) -> None:
        low, high, spreads, sums_to_one = math.inf, -math.inf, [], True
        for rows in (_rows(pair.expected) for pair in pairs):
            counted = _counted(rows)
            if (values := rows[counted]).size:
                low, high = min(low, values.min()), max(high, values.max())
                spreads.append(rows[middle := counted.any(1).argmax()][counted[middle]].std())
                sums_to_one &= bool(np.abs(rows.sum(1) - 1).max() < 0.02)
        has_classes = all(p.has_classes and p.threshold is None and p.expected.shape[-1:] > (1,) for p in pairs)
        in_unit_range = low >= 0 and high <= 1
        self.are_probabilities = has_classes and in_unit_range and sums_to_one
        is_moderate = low < 0 and np.median(spreads) <= _MOST_LOGIT_SPREAD
        self.are_logits = has_classes and not in_unit_range and bool(is_moderate or _CLASS_NAMES.search(name))
        # Where a few of many classes win clearly, the noise in the others changes no answer.
        is_decisive = (self.are_logits or self.are_probabilities) and self._has_clear_winners(pairs)
        self._noise_weight = 0 if is_decisive else _PROBABILITY_WEIGHT if in_unit_range else 1
        self.is_constant = len(pairs) > 1 and all(np.array_equal(p.expected, pairs[0].expected) for p in pairs)
        self._is_pooled = in_unit_range
        samples = [self._compared(pair)[0] for pair in pairs]
        has_one_width = len({len(each.mean) for each in samples}) == 1
        least = self._least_variance(samples[0].mean, in_unit_range) if is_made_up else 0
        self._by_column = _Signal(samples, in_unit_range, least) if has_one_width else None
        self._as_one_column = _Signal([each.joined() for each in samples], in_unit_range, least)

    def _has_clear_winners(self, pairs: Sequence[Pair]) -> bool:
        rows = [_softmax(_rows(each.expected)) if self.are_logits else _rows(each.expected) for each in pairs]
        return rows[0].shape[1] > _FEW_COLUMNS and bool(np.nanmean([each.max(1).mean() for each in rows]) > _CLEAR_WIN)

    def _least_variance(self, means: NDArray[Any], in_unit_range: bool) -> float:
        """Return about how far real inputs would move the output. Made-up ones all look alike to a model."""
        if in_unit_range:
            return _LEAST_PROBABILITY_SPREAD**2
        between_columns = float(np.median(np.square(means - np.median(means))))
        return between_columns * (4 if self.are_logits else 0.5)

    def _compared(self, pair: Pair) -> tuple[_Columns, NDArray[Any]]:
        """Return the float values' columns, and the mean squared error in each."""
        expected, actual = _rows(pair.expected), _rows(pair.actual)
        counted = _counted(expected)
        # The energies of rows of a few numbers differ widely by chance.
        factors = 1 if self._is_pooled or expected.shape[1] < _LEAST_ROW_LENGTH else _row_factors(expected, counted)
        errors = np.square((actual - expected) * factors, dtype=np.float64)
        return _Columns.of(expected * factors, counted), _column_means(errors, counted)

    def error(self, pair: Pair) -> SampleError:
        columns, noise = self._compared(pair)
        if not np.isfinite(noise).all():
            return SampleError(math.inf)
        if self._by_column and len(self._by_column.center) == len(noise):
            share = self._by_column.noise_share(columns, noise)
        else:
            share = self._as_one_column.noise_share(columns.joined(), noise.mean(keepdims=True))
        if not (self.are_logits or self.are_probabilities):
            return SampleError(share, weight=self._noise_weight)
        expected, actual = _rows(pair.expected), _rows(pair.actual)
        difference = _softmax(actual) - _softmax(expected) if self.are_logits else actual - expected
        variation = float(np.nan_to_num(np.abs(difference).sum(1)).mean() / 2)
        return SampleError(share, variation, weight=self._noise_weight)


class Judge:
    """Judges a changed model's outputs. It learns their kinds and sizes from the float model's, on some samples.

    Each sample is a mapping from the name of an output, or of a part of one, to a `Pair`.
    """

    @np.errstate(all="ignore")
    def __init__(self, float_samples: Iterable[Mapping[str, Pair | None]], is_made_up: bool = False) -> None:
        self._is_made_up = is_made_up
        by_output = defaultdict[str, list[Pair]](list)
        for sample in float_samples:
            for name, pair in sample.items():
                if pair and pair.is_float:
                    by_output[name].append(pair)
        self._outputs = {name: _FloatOutput(name, pairs, is_made_up) for name, pairs in by_output.items()}
        constant = {name for name, output in self._outputs.items() if output.is_constant}
        # An output that is the same for all samples tells no input from another. If all are, the samples are copies.
        self._ignored = constant if constant != self._outputs.keys() else set()

    @np.errstate(all="ignore")
    def error(self, name: str, pair: Pair) -> SampleError:
        """Return the error of one output for one sample."""
        if not pair.is_float:
            return SampleError(changed=float(np.mean(pair.expected != pair.actual)))
        if name in self._ignored:
            return SampleError()
        if name not in self._outputs:  # It was empty in all the samples that the judge learnt from.
            self._outputs[name] = _FloatOutput(name, [pair], self._is_made_up)
        return self._outputs[name].error(pair)


def damage_of(name: str, errors: Sequence[SampleError]) -> Damage:
    """Return the damage of one output, from its errors over the samples."""
    noise, variation, changed, weight = (float(each) for each in np.mean(errors, axis=0))
    if not math.isfinite(noise):
        return Damage(math.inf, name, "values that are not finite", math.inf)
    by_answers = max(
        ((variation / _RUINOUS_SHARE) ** 2, f"a total variation of {variation:.2f}"),
        ((changed / _RUINOUS_SHARE) ** 2, f"{changed:.0%} of the values changed"),
    )
    score, figure = max((weight * noise / RUINOUS_NOISE, f"an SQNR of {decibels(1, noise):.1f} dB"), by_answers)
    return Damage(score, name, figure if score else "no error", noise, answers=by_answers[0])
