"""The metrics of agreement between quantized and float outputs. Each gives one loss per sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.accuracy.error import MOST_DECIBELS, Pair, class_rows, decibels
from ortquant_fixes.accuracy.pairing import DecoderPair
from ortquant_fixes.measure.bounds import Losses, Shares
from ortquant_fixes.measure.tasks.detections import Detections
from ortquant_fixes.measure.tasks.masks import Masks
from ortquant_fixes.measure.tasks.reading import Reading
from ortquant_fixes.measure.tasks.text import Text

# A loss and its weight, as numbers or as arrays with one for each row of a batch. None where a metric has no meaning.
Loss = tuple[Any, Any] | None
_MOST_ROW_WEIGHT = 16  # Against the median row's.


def _count(flags: NDArray[Any]) -> int:
    return int(np.count_nonzero(flags))


def _changed_answers(pair: Pair) -> Loss:
    if not pair.has_classes:
        return None
    changed = np.not_equal(*pair.answers)
    if isinstance(pair, DecoderPair) and pair.is_last is not None and not changed.size % pair.is_last.size:
        changed = changed.reshape(pair.is_last.size, -1)[pair.is_last]
    return _count(changed), changed.size


def _cosine_distance(pair: Pair) -> Loss:
    if not pair.is_float:
        return None
    if pair.is_one_number:  # Its own cosine is always 1 or -1. This approaches the cosine over all samples.
        signal, noise = pair.row_energies
        return noise / 2, signal
    distances = 1 - pair.cosines()
    return float(distances.sum()), len(distances)


def _noise(pair: Pair) -> Loss:
    return pair.row_energies[::-1] if pair.is_float else None


def class_count(pair: Pair) -> int:
    return int(class_rows(pair.expected).shape[1]) if pair.threshold is None else 2


def counted_labels(pair: Pair) -> NDArray[np.bool_] | None:
    """Mark the answers whose label names a class. Return None if the labels do not belong to this output."""
    if not pair.has_classes or pair.labels is None or pair.labels.size != len(pair.answers[0]):
        return None
    labels = pair.labels.ravel()
    if not pair.is_float:
        return np.ones(len(labels), bool)
    if labels.dtype.kind not in "biuf":
        return None
    return np.asarray((labels >= 0) & (labels < class_count(pair)))


def _lost_answers(pair: Pair) -> Loss:
    if pair.labels is None or (counted := counted_labels(pair)) is None:
        return None
    before, after = (_count((answers == pair.labels.ravel()) & counted) for answers in pair.answers)
    return before - after, _count(counted)


def _surprise(logits: NDArray[Any], tokens: NDArray[Any]) -> float:
    """Return the negative log-likelihood of the tokens."""
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
        total = np.log(np.exp(shifted).sum(-1, np.float64)).sum() - shifted[np.arange(len(tokens)), tokens].sum()
    return float(total) if np.isfinite(total) else 100.0 * len(tokens)


def _added_surprise(pair: Pair) -> Loss:
    if not (pair.is_float and pair.has_classes) or pair.threshold is not None or pair.next_tokens is None:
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
    settings: tuple[str, ...] = ()  # What may follow the target's value.
    reading: type[Reading] | None = None  # For a metric that reads whole outputs, in place of `loss`.

    def losses(self, samples: Sequence[tuple[Any, Any]], evens_out: bool = False) -> Losses:
        """Sum the rows' losses by sample.

        `evens_out` caps the weight of huge rows, where they hide the others' loss.
        """
        owners = np.repeat(np.arange(len(samples)), [np.size(loss) for loss, _ in samples])
        loss, weight = (np.hstack(side).astype(np.float64) for side in zip(*samples, strict=True))
        if evens_out and isinstance(samples[0][0], np.ndarray) and (most := _MOST_ROW_WEIGHT * np.median(weight)):
            factors = most / np.maximum(weight, most)
            if (loss @ factors) / (weight @ factors) > loss.sum() / weight.sum():
                loss, weight = loss * factors, weight * factors
        loss, weight = (np.bincount(owners, side).astype(np.float64) for side in (loss, weight))
        if self.reading:
            return Shares(loss, weight, unseen_share=self.reading.UNSEEN_SHARE)
        return Losses(loss, weight, self.are_counts)


def complement(value: float) -> float:
    return 1 - value


def _share(loss: float) -> float:
    return min(max(1 - loss, 0), 1)


def _of_task(name: str, reading: type[Reading], judges_answers: bool = False) -> Metric:
    return Metric(
        name,
        lambda _: None,
        _share,
        complement,
        lambda target: 0 < target <= 1,
        reading.NEEDS,
        are_counts=True,
        judges_answers=judges_answers,
        settings=reading.SETTINGS,
        reading=reading,
    )


AGREEMENT = {
    "top1": Metric(
        "top1",
        _changed_answers,
        _share,
        complement,
        lambda target: 0 < target <= 1,
        "classes, or one probability a row; for an embedding use cosine, and for one logit add `,threshold=0`",
        settings=("axis", "threshold", "tokens"),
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
        lambda loss: min(max(loss, -1), 1),
        float,
        lambda target: 0 <= target < 1,
        "classes, and the samples a class index for each answer, as `label` or at the end of a tuple",
        settings=("axis", "threshold"),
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
    "detections": _of_task("detections", Detections),
    "text": _of_task("text", Text, judges_answers=True),
    "mask": _of_task("mask", Masks),
    # These two score the answers of an application, and no output of a model.
    "wer": Metric("wer", lambda _: None, float, float, lambda target: 0 <= target < 1, "", lower_is_better=True),
    "equal": Metric("equal", lambda _: None, _share, complement, lambda target: 0 < target <= 1, ""),
}
