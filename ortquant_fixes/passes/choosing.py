"""Suggest shifts and scales for a tensor, and take the one that measures best, or none."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ortquant_fixes.graph.dataflow import Array
from ortquant_fixes.passes.folding import find_fold
from ortquant_fixes.passes.layers import APPENDED, Group
from ortquant_fixes.passes.rewriting import Transform, nodes_needed
from ortquant_fixes.passes.statistics import Moments
from ortquant_fixes.passes.trials import Error, Scheme, Trial, WeightSample

# A transform must gain this much, and more for each node that it adds, as those take time.
LEAST_GAIN_DB, GAIN_PER_NODE_DB = 0.5, 0.75
LEVELING_GAIN_PER_NODE_DB = 6  # Higher, as it serves only those who round weights per tensor.
# An error that all rows share adds up over tokens and layers, where noise averages out.
_BIAS_WEIGHT = 3
DYNAMIC, STATIC = Scheme(True, True, 64), Scheme(False, True, 64)
PER_TENSOR = Scheme(True, False, 127)  # What `quantize_dynamic` does by default.
_DEAD, _FLOOR = 1e-6, 1e-3  # Of the largest channel.


class Choice(NamedTuple):
    transform: Transform
    gain_db: float


class Costs(NamedTuple):
    """How many nodes each part of a transform would add. `leveling` is None where it cannot be done."""

    shift: float
    scale: int
    leveling: int | None

    @classmethod
    def in_group(cls, group: Group) -> Costs:
        """A new bias counts half, as onnxruntime fuses it into a dynamically quantized MatMul."""
        shift, scale = max(nodes_needed(find_fold(activation)) for activation in group.activations)
        layers = group.distinct_layers
        new_biases = sum(layer.bias.slot == APPENDED for layer in layers)
        can_level = not any(layer.is_conv or layer.has_computed_bias for layer in group.layers)
        return cls(shift + new_biases / 2, scale, len(layers) if can_level else None)

    def of(self, transform: Transform) -> float:
        nodes = 0 if transform.shift is None else self.shift
        nodes += 0 if transform.scale is None else self.scale
        return nodes + (self.leveling if self.leveling and transform.levels_outputs else 0)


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


def _transforms(trial: Trial, is_conv: bool) -> Iterator[Transform]:
    """A Conv gets no shift: it pads with zeros, which a shift would not move."""
    shifts = [None] if is_conv else [None, trial.moments.mean]
    for shift in shifts:
        if shift is not None:
            yield Transform(shift)
        for scale in candidate_scales(trial.moments, shift, trial.samples):
            yield Transform(shift, scale)


def _harm(error: Error) -> float:
    return error.total + _BIAS_WEIGHT * error.bias


def choose(trial: Trial, is_conv: bool, costs: Costs) -> Choice | None:
    """The best transform under the usual scheme for its kind of layer, among those that lose under no scheme."""
    usual = STATIC if is_conv else DYNAMIC
    plain = {scheme: trial.error(Transform(), scheme) for scheme in (DYNAMIC, STATIC, PER_TENSOR)}
    errors = {transform: trial.error(transform, usual) for transform in _transforms(trial, is_conv)}

    def worth(transform: Transform) -> float:
        return _decibels(_harm(plain[usual]), _harm(errors[transform])) - costs.of(transform) * GAIN_PER_NODE_DB

    def does_no_harm(transform: Transform) -> bool:
        others = (scheme for scheme in (PER_TENSOR, STATIC, DYNAMIC) if scheme != usual)
        return errors[transform].total < plain[usual].total and all(
            trial.error(transform, scheme).total <= plain[scheme].total for scheme in others
        )

    if not is_conv:
        centered = Transform((trial.moments.low + trial.moments.high) / 2, max(errors, key=worth).scale)
        errors[centered] = trial.error(centered, usual)
    if costs.leveling is not None:  # It changes nothing for weights that are rounded per channel.
        errors |= {replace(transform, levels_outputs=True): error for transform, error in errors.items()}

    worthwhile = (each for each in sorted(errors, key=worth, reverse=True) if worth(each) >= LEAST_GAIN_DB)
    best = next(filter(does_no_harm, worthwhile), None)
    if best is None:
        return None
    return Choice(_leveled_if_it_pays(trial, best, costs), _decibels(plain[usual].total, errors[best].total))


def _leveled_if_it_pays(trial: Trial, transform: Transform, costs: Costs) -> Transform:
    if costs.leveling is None or transform.levels_outputs:
        return transform
    leveled = replace(transform, levels_outputs=True)
    gain_db = _decibels(trial.error(transform, PER_TENSOR).total, trial.error(leveled, PER_TENSOR).total)
    return leveled if gain_db >= costs.leveling * LEVELING_GAIN_PER_NODE_DB else transform
