"""How closely a quantized model's outputs agree with the float model's: for each metric, one loss per sample."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_DECIBELS = 150.0
Loss = tuple[float, float] | None  # A loss and its weight; None where a metric has no meaning.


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
            expected, error = (_rows(array) for array in self._finite[:2])
            signal -= _energy(expected.mean(-1, np.float64)) * expected.shape[-1]
            noise -= _energy(error.mean(-1, np.float64)) * error.shape[-1]
        return max(noise, 0) / signal if signal > 0 else float(noise > 0)

    @cached_property
    def answers(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """An integer output is an answer already. A row with NaN has none, which shows as -1."""
        if not self.is_float:
            return self.expected.ravel(), self.actual.ravel()
        rows = _rows(self.actual)
        chosen = rows.argmax(-1)
        return _rows(self.expected).argmax(-1), np.where(np.isnan(rows[np.arange(len(rows)), chosen]), -1, chosen)


def _rows(array: NDArray[Any]) -> NDArray[Any]:
    """The classes lie along the last axis that is longer than 1."""
    return array.reshape(-1, next((size for size in reversed(array.shape) if size > 1), 1))


def _count(flags: NDArray[Any]) -> int:
    return int(np.count_nonzero(flags))


def _changed_answers(pair: Pair) -> Loss:
    if not pair.has_classes:
        return None
    expected, actual = pair.answers
    return _count(expected != actual), len(expected)


def _cosine_distance(pair: Pair) -> Loss:
    if not pair.is_float:
        return None
    if pair.is_one_number:  # Its own cosine is always 1 or -1. This approaches the cosine over all samples.
        signal, noise = pair.energies
        return noise / 2, signal
    return 1 - pair.cosine(), 1


def _noise(pair: Pair) -> Loss:
    return (pair.energies[1], pair.energies[0]) if pair.is_float else None


def _lost_answers(pair: Pair) -> Loss:
    if not pair.has_classes or pair.labels is None or pair.labels.size != len(pair.answers[0]):
        return None
    labels = pair.labels.ravel()
    if pair.is_float and (labels.dtype.kind not in "biuf" or labels.max() >= _rows(pair.expected).shape[1]):
        return None
    counted = labels >= 0 if pair.is_float else np.ones(len(labels), bool)
    before, after = (_count((answers == labels) & counted) for answers in pair.answers)
    return before - after, _count(counted)


def _surprise(logits: NDArray[Any], tokens: NDArray[Any]) -> float:
    """The negative log-likelihood of the tokens."""
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
        total = np.log(np.exp(shifted).sum(-1, np.float64)).sum() - shifted[np.arange(len(tokens)), tokens].sum()
    return float(total) if np.isfinite(total) else 100.0 * len(tokens)


def _added_surprise(pair: Pair) -> Loss:
    if not (pair.is_float and pair.has_classes) or pair.next_tokens is None:
        return None
    expected, actual, tokens = _rows(pair.expected), _rows(pair.actual), pair.next_tokens.ravel()
    counted = tokens >= 0
    if len(tokens) != len(expected) or not counted.any() or tokens.max() >= expected.shape[1]:
        return None
    before, after = (_surprise(logits[counted], tokens[counted]) for logits in (expected, actual))
    return after - before, _count(counted)


@dataclass(frozen=True)
class Metric:
    name: str
    loss: Callable[[Pair], Loss]
    score: Callable[[float], float]  # From the mean loss.
    allowed_loss: Callable[[float], float]  # The reverse.
    accepts: Callable[[float], bool]  # Whether a target makes sense.
    needs: str  # What an output must have, for the message when none has it.
    are_counts: bool = False
    judges_answers: bool = False  # Then adding one number to all of an answer's logits is harmless.
    lower_is_better: bool = False


def complement(value: float) -> float:
    return 1 - value


AGREEMENT = {
    "top1": Metric(
        "top1",
        _changed_answers,
        complement,
        complement,
        lambda target: 0 < target <= 1,
        "classes along its last axis; for an embedding use cosine",
        are_counts=True,
        judges_answers=True,
    ),
    "cosine": Metric(
        "cosine",
        _cosine_distance,
        lambda loss: max(1 - loss, -1),
        complement,
        lambda target: 0 < target <= 1,
        "float values",
    ),
    "sqnr": Metric(
        "sqnr",
        _noise,
        lambda loss: max(decibels(1, loss), -MOST_DECIBELS),
        lambda score: 10 ** (-score / 10),
        lambda target: abs(target) <= 1000,
        "float values",
    ),
}
METRICS = AGREEMENT | {
    "accuracy_drop": Metric(
        "accuracy_drop",
        _lost_answers,
        float,
        float,
        lambda target: 0 <= target < 1,
        "classes, and the samples a class index for each answer, as `label` or at the end of a tuple",
        are_counts=True,
        judges_answers=True,
        lower_is_better=True,
    ),
    "perplexity_rise": Metric(
        "perplexity_rise",
        _added_surprise,
        lambda loss: math.expm1(min(loss, 100)),
        math.log1p,
        lambda target: 0 <= target < math.inf,
        "a language model's logits, and the samples two or more tokens in `input_ids`",
        judges_answers=True,
        lower_is_better=True,
    ),
}
