"""How closely a quantized model's outputs agree with the float model's: for each metric, one loss per sample."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.runtime.output_error import MOST_DECIBELS, Pair, class_rows, decibels

Loss = tuple[float, float] | None  # A loss and its weight; None where a metric has no meaning.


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
    if pair.is_float and (labels.dtype.kind not in "biuf" or labels.max() >= class_rows(pair.expected).shape[1]):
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
    expected, actual, tokens = class_rows(pair.expected), class_rows(pair.actual), pair.next_tokens.ravel()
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
