"""Suggest shifts and scales for a tensor, and take the one that measures best, or none."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ortquant_fixes.graph.dataflow import Array, Value
from ortquant_fixes.passes.equalization.folding import find_fold
from ortquant_fixes.passes.equalization.simulation import Error, Scheme, Trial, WeightSample
from ortquant_fixes.passes.equalization.statistics import Moments
from ortquant_fixes.passes.equalization.transforms import Transform, nodes_needed
from ortquant_fixes.passes.layers import APPENDED, Group

# A transform must gain this much, and more for each node that it adds, as those take time.
LEAST_GAIN_DB, GAIN_PER_NODE_DB = 0.5, 0.75
LEVELING_GAIN_PER_NODE_DB = 6  # Higher, as it serves only those who round weights per tensor.
# An error that all rows share adds up over tokens and layers, where noise averages out.
_BIAS_WEIGHT = 3
DYNAMIC, STATIC = Scheme(True, True, 64), Scheme(False, True, 64)
PER_TENSOR = Scheme(True, False, 127)  # What `quantize_dynamic` does by default.
_FLOOR = 1e-3  # Of the largest channel.
_MOST_LOSS_DB = 1  # At one of several places that share a weight. Its few rows measure no finer.


class Choice(NamedTuple):
    transform: Transform
    gain_db: float


class Costs(NamedTuple):
    """How many nodes each part of a transform would add. None stands for a part that cannot be done."""

    shift: float | None
    scale: int
    leveling: int | None

    @classmethod
    def in_group(cls, group: Group, fragile: Container[Value] = ()) -> Costs:
        """A new bias counts half, as onnxruntime fuses it into a dynamically quantized MatMul.

        A Conv gets no shift: it pads with zeros, which a shift would not move.
        """
        folds = [find_fold(activation) for activation in group.activations]
        shift, scale = max(map(nodes_needed, folds))
        moved = [each.value for each in group.activations] + [f.restored[0] for f in folds if f and f.restored]
        can_shift = not group.layers[0].is_conv and not any(value in fragile for value in moved)
        layers = group.distinct_layers
        new_biases = sum(layer.bias.slot == APPENDED for layer in layers)
        can_level = not any(layer.is_conv or layer.has_computed_bias for layer in group.layers)
        return cls(shift + new_biases / 2 if can_shift else None, scale, len(layers) if can_level else None)

    def of(self, transform: Transform) -> float:
        nodes = self.shift if self.shift and transform.shift is not None else 0
        nodes += 0 if transform.scale is None else self.scale
        return nodes + (self.leveling if self.leveling and transform.levels_outputs else 0)


def _floored(sizes: Array) -> Array:
    largest = sizes.max()
    return np.maximum(sizes, largest * np.float32(_FLOOR)) if largest > 0 else np.ones_like(sizes)


def _quantile(values: Array, share: float) -> Array:
    """One of the values: interpolating would let a lone outlier in."""
    return np.sort(values)[int(share * (len(values) - 1))]  # type: ignore[no-any-return]


def _root_mean_square(values: Array) -> Array:
    return np.sqrt(np.square(values).mean())  # type: ignore[no-any-return]


def _weight_norms(samples: list[WeightSample]) -> Array:
    return _floored(np.sqrt(np.sum([sample.channel_squares for sample in samples], axis=0)))


def _still_channels(moments: Moments, samples: list[WeightSample]) -> Array:
    """Those that hardly moved. They may yet, and the samples do not say how far."""
    ranges = moments.high - moments.low
    moved = ranges > 0
    if not moved.any():
        return ~moved

    def is_small(sizes: Array, share: float, quantile: float) -> Array:
        return sizes <= share * _quantile(sizes[moved], quantile)

    # A small channel with large weights is in use. The stricter share is for a tensor in which few channels are.
    effects = ranges * _weight_norms(samples)
    is_quiet = is_small(ranges, 0.1, 0.75) & is_small(effects, 0.1, 0.75)
    is_quiet |= is_small(ranges, 0.02, 0.95) & is_small(effects, 0.02, 0.95)
    is_pinned = is_small(ranges, 0.25, 0.95) & (ranges <= 0.05 * np.abs(moments.mean))  # Near a large value.
    return is_quiet | is_pinned


def candidate_scales(moments: Moments, shift: Array | None, samples: list[WeightSample]) -> Iterator[Array]:
    center = np.zeros_like(moments.low) if shift is None else shift
    peak = _floored(np.maximum(moments.high - center, center - moments.low))
    rms = _floored(np.sqrt(moments.variance + np.square(moments.mean - center)))
    weight_peak = _floored(np.max([sample.channel_peaks for sample in samples], axis=0))
    weight_norm, still = _weight_norms(samples), _still_channels(moments, samples)

    # Move a part of every channel's size into the weights.
    scales = [peak**0.5, (peak / weight_norm) ** 0.25, (peak / weight_norm) ** 0.5, peak**0.75 / weight_peak**0.25]
    # Or start from a scale that suits the weights, and shrink only the channels that then stand out.
    for start, limits in (
        (weight_norm**-0.5, [(0.5, 0.5), (0.9, 1), (0.99, 1)]),
        ((rms / weight_norm) ** 0.5, [(0.9, 0.5), (0.99, 1)]),
    ):
        sizes = peak / start
        for quantile, power in limits:
            scales.append(start * np.maximum(sizes / _quantile(sizes, quantile), 1) ** power)
    for scale in scales if not still.all() else ():
        # However far a still channel moves later, it must do no more harm than before. So it shrinks as much as the
        # other weights grow, and further only while its own weights stay below the usual ones.
        usual = _root_mean_square((scale * weight_norm)[~still])
        least = usual / _root_mean_square(weight_norm[~still])
        scale[still] = np.maximum(np.minimum(scale, usual / weight_norm)[still], least)
        yield scale / np.sort(scale)[len(scale) // 2]


def _decibels(before: float, after: float) -> float:
    return 10 * math.log10(max(before, 1e-30) / max(after, 1e-30))


def _shift_to(center: Array, trial: Trial) -> Array:
    """A still channel is not shifted: it would be an outlier as soon as it left its value."""
    return center * ~_still_channels(trial.moments, trial.samples)


def _transforms(trial: Trial, can_shift: bool) -> Iterator[Transform]:
    for shift in [None, _shift_to(trial.moments.mean, trial)] if can_shift else [None]:
        if shift is not None:
            yield Transform(shift)
        for scale in candidate_scales(trial.moments, shift, trial.samples):
            yield Transform(shift, scale)


def _harm(error: Error) -> float:
    return error.total + _BIAS_WEIGHT * error.bias


def choose(trial: Trial, is_conv: bool, costs: Costs, places: Sequence[Trial] = ()) -> Choice | None:
    """The best transform under the usual scheme for its kind of layer, among those that lose under no scheme.

    `places` are the parts of `trial`, if it has several. What one gains must not hide what another loses.
    """
    usual = STATIC if is_conv else DYNAMIC
    plain = {scheme: trial.error(Transform(), scheme) for scheme in (DYNAMIC, STATIC, PER_TENSOR)}
    errors = {transform: trial.error(transform, usual) for transform in _transforms(trial, costs.shift is not None)}

    def worth(transform: Transform) -> float:
        return _decibels(_harm(plain[usual]), _harm(errors[transform])) - costs.of(transform) * GAIN_PER_NODE_DB

    def does_no_harm(transform: Transform) -> bool:
        others = (scheme for scheme in (PER_TENSOR, STATIC, DYNAMIC) if scheme != usual)
        return errors[transform].total < plain[usual].total and all(
            trial.error(transform, scheme).total <= plain[scheme].total for scheme in others
        )

    def spares_every_place(transform: Transform) -> bool:
        return all(
            _decibels(place.error(transform, scheme).total, place.error(Transform(), scheme).total) <= _MOST_LOSS_DB
            for place in places
            for scheme in plain
        )

    if costs.shift is not None:
        centered = Transform(
            _shift_to((trial.moments.low + trial.moments.high) / 2, trial), max(errors, key=worth).scale
        )
        errors[centered] = trial.error(centered, usual)
    if costs.leveling is not None:  # It changes nothing for weights that are rounded per channel.
        errors |= {replace(transform, levels_outputs=True): error for transform, error in errors.items()}

    worthwhile = (each for each in sorted(errors, key=worth, reverse=True) if worth(each) >= LEAST_GAIN_DB)
    best = next(filter(spares_every_place, filter(does_no_harm, worthwhile)), None)
    if best is None:
        return None
    return Choice(_leveled_if_it_pays(trial, best, costs), _decibels(plain[usual].total, errors[best].total))


def _leveled_if_it_pays(trial: Trial, transform: Transform, costs: Costs) -> Transform:
    if costs.leveling is None or transform.levels_outputs:
        return transform
    leveled = replace(transform, levels_outputs=True)
    gain_db = _decibels(trial.error(transform, PER_TENSOR).total, trial.error(leveled, PER_TENSOR).total)
    return leveled if gain_db >= costs.leveling * LEVELING_GAIN_PER_NODE_DB else transform
