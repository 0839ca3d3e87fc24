"""Suggest shifts and scales for a tensor, and take the one that measures best, or none."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ortquant_fixes.passes.dataflow import Array
from ortquant_fixes.passes.rewriting import Transform
from ortquant_fixes.passes.statistics import Moments
from ortquant_fixes.passes.trials import Scheme, Trial, WeightSample

# A transform must gain this much, and more for each node that it adds, as those take time.
LEAST_GAIN_DB, GAIN_PER_NODE_DB = 0.5, 0.75
DYNAMIC, STATIC = Scheme(True, True, 64), Scheme(False, True, 64)
PER_TENSOR = Scheme(True, False, 127)  # What `quantize_dynamic` does by default.
_DEAD, _FLOOR = 1e-6, 1e-3  # Of the largest channel.


class Choice(NamedTuple):
    transform: Transform
    gain_db: float


def _floored(sizes: Array) -> Array:
    largest = sizes.max()
    return np.maximum(sizes, largest * np.float32(_FLOOR)) if largest > 0 else np.ones_like(sizes)


def _median(values: Array) -> Array:
    return np.partition(values, len(values) // 2)[len(values) // 2]  # type: ignore[no-any-return]


def _revived(sizes: Array) -> Array:
    """A channel that never moved counts as a usual one. Scaled up, it would take the whole range once it did move."""
    is_live = sizes > sizes.max() * _DEAD
    return _floored(np.where(is_live, sizes, _median(sizes[is_live])) if is_live.any() else sizes)


def candidate_scales(moments: Moments, shift: Array | None, samples: list[WeightSample]) -> Iterator[Array]:
    center = np.zeros_like(moments.low) if shift is None else shift
    peak = _revived(np.maximum(moments.high - center, center - moments.low))
    mean_square = moments.squares / np.float32(moments.count) + center * (center - 2 * moments.mean)
    rms = _revived(np.sqrt(np.maximum(mean_square, 0)))
    weight_peak = _floored(np.max([sample.channel_peaks for sample in samples], axis=0))
    weight_norm = _floored(np.sqrt(np.sum([sample.channel_squares for sample in samples], axis=0)))

    # Move a part of every channel's size into the weights.
    scales = [peak**0.5, (peak / weight_norm) ** 0.25, (peak / weight_norm) ** 0.5, peak**0.75 / weight_peak**0.25]
    # Or start from a scale that suits the weights, and shrink only the channels that then stand out.
    for start, limits in (
        (weight_norm**-0.5, [(0.5, 0.5), (0.9, 1), (0.99, 1)]),
        ((rms / weight_norm) ** 0.5, [(0.9, 0.5), (0.99, 1)]),
    ):
        sizes = peak / start
        ranked = np.sort(sizes)
        for quantile, power in limits:
            scales.append(start * np.maximum(sizes / ranked[int(quantile * (len(ranked) - 1))], 1) ** power)
    return (scale / _median(scale) for scale in scales)


def _decibels(before: float, after: float) -> float:
    return 10 * math.log10(max(before, 1e-30) / max(after, 1e-30))


def choose(trial: Trial, is_conv: bool, shift_nodes: int, scale_nodes: int) -> Choice | None:
    """The last two arguments say how many nodes a shift and a scale would add.

    The winner under the usual scheme for its kind of layer must not lose under the others.
    """
    usual, others = (STATIC, (DYNAMIC, PER_TENSOR)) if is_conv else (DYNAMIC, (STATIC, PER_TENSOR))
    plain = trial.error(Transform(), usual)

    def measured(transform: Transform) -> Choice:
        return Choice(transform, _decibels(plain, trial.error(transform, usual)))

    def worth(choice: Choice) -> float:
        shift, scale = choice.transform.shift, choice.transform.scale
        nodes = shift_nodes * (shift is not None) + scale_nodes * (scale is not None)
        return choice.gain_db - nodes * GAIN_PER_NODE_DB

    moments = trial.moments
    shifts = [None] if is_conv else [None, moments.mean]  # A Conv pads with zeros, which a shift would not move.
    choices = [
        measured(Transform(shift, scale))
        for shift in shifts
        for scale in candidate_scales(moments, shift, trial.samples)
    ]
    if not is_conv:
        best_scale = max(choices, key=worth).transform.scale
        choices.append(measured(Transform(moments.mean)))
        choices.append(measured(Transform((moments.low + moments.high) / 2, best_scale)))

    worthwhile = sorted((choice for choice in choices if worth(choice) >= LEAST_GAIN_DB), key=worth, reverse=True)
    limits = {scheme: trial.error(Transform(), scheme) for scheme in others} if worthwhile else {}
    for choice in worthwhile:
        if all(trial.error(choice.transform, scheme) <= limit for scheme, limit in limits.items()):
            return choice
    return None
