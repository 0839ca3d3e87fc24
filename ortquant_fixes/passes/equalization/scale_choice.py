"""Suggest shifts and scales for a tensor, simulate quantization under each, and take the best one, or none."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ortquant_fixes.graph.dataflow import Array, Value
from ortquant_fixes.passes.equalization.statistics import HeldOut, Moments
from ortquant_fixes.passes.equalization.transforms import Transform, find_fold, nodes_needed, usual_peak
from ortquant_fixes.passes.layer_groups import APPENDED, Group, LinearLayer, largest_magnitudes

_COLUMNS, _LEAST_COLUMNS_PER_WEIGHT = 96, 32
# A column of a grouped Conv reads few channels, so it takes more columns to see them all.
_GROUPED_COLUMNS = 512
_ACTIVATION_STEPS = 255
_TINY = np.float32(1e-30)


class Scheme(NamedTuple):
    """A quantization scheme to simulate. Activations have 8 bits, with a range per sample if it is dynamic."""

    is_dynamic: bool
    is_per_channel: bool
    largest_weight: int


class Error(NamedTuple):
    """The summed squared error of a layer's result: in total, and for the part that all rows have in common."""

    total: float
    bias: float


def _chosen_columns(peaks: Array, wanted: int) -> tuple[Array, Array]:
    """Choose the columns with the largest weights and a few random ones. Also return how many each represents."""
    ranked, largest = np.argsort(-peaks, kind="stable"), wanted // 4
    rest = np.random.default_rng(0).permutation(ranked[largest:])
    chosen = np.concatenate([ranked[:largest], rest[: wanted - largest]])
    counts = np.ones(len(chosen), np.float32)
    counts[largest:] = max(1, len(rest) / (wanted - largest))
    return chosen, counts


@dataclass(frozen=True)
class WeightSample:
    """Some output channels of a weight, as columns with a row per input channel, and statistics of all of it.

    The values are divided by the weight's norm, so that all weights that read one tensor count equally.
    """

    columns: Array
    column_peaks: Array  # For a Conv, `columns` holds one kernel position, and this the largest over all of them.
    column_counts: Array
    channel_peaks: Array
    channel_squares: Array

    @classmethod
    def of(cls, layer: LinearLayer, weights_in_group: int) -> WeightSample:
        filters = layer.filters()
        groups, outputs, inputs, _ = filters.shape
        wanted = _GROUPED_COLUMNS if groups > 1 else max(_COLUMNS // weights_in_group, _LEAST_COLUMNS_PER_WEIGHT)
        chosen, counts = _chosen_columns(largest_magnitudes(filters, (2, 3)), wanted)
        squares = np.einsum("goik,goik->gi", filters, filters).ravel()
        norm = np.sqrt(squares.sum()) + _TINY
        group, column = chosen // outputs, np.arange(len(chosen))
        kernels = filters[group, chosen % outputs] / norm
        strongest = np.square(kernels).sum(axis=1).argmax(axis=1)
        columns, peaks = np.zeros((2, groups, inputs, len(chosen)), np.float32)
        columns[group, :, column] = kernels[column, :, strongest]
        peaks[group, :, column] = np.abs(kernels).max(axis=2)
        return cls(
            columns.reshape(-1, len(chosen)),
            peaks.reshape(-1, len(chosen)),
            counts,
            largest_magnitudes(filters, (1, 3)) / norm,
            squares / norm / norm,
        )


def _rounded(values: Array, step: Array) -> Array:
    """Round `values` in place to multiples of `step`, and return them."""
    step = np.maximum(step, _TINY)
    values *= 1 / step
    np.rint(values, out=values)
    values *= step
    return values


class Simulation:
    """Quantizes held-out rows and sampled weight columns. `moments` come from the samples that are not held out."""

    def __init__(self, samples: list[WeightSample], held_out: list[HeldOut], moments: Moments) -> None:
        self.samples, self.moments = samples, moments
        self._columns = np.hstack([sample.columns for sample in samples])
        self._column_counts = np.concatenate([sample.column_counts for sample in samples])
        self._rows = np.vstack([each.rows for each in held_out])
        self._counts = np.concatenate([each.counts for each in held_out])
        self._sample_of_row = np.repeat(np.arange(len(held_out)), [len(each.rows) for each in held_out])
        # The extremes of each channel give a whole sample's range under any transform. The last row is for the rest.
        self._lows = np.vstack([*(each.moments.low for each in held_out), moments.low])
        self._highs = np.vstack([*(each.moments.high for each in held_out), moments.high])
        self._exact = self._rows @ self._columns

    def error(self, transform: Transform, scheme: Scheme) -> Error:
        """Return the error of the layers' results when the transformed tensor and weights are quantized."""
        channels = len(self._columns)
        shift = np.zeros(channels, np.float32) if transform.shift is None else transform.shift
        scale = np.ones(channels, np.float32) if transform.scale is None else transform.scale
        rows = _rounded((self._rows - shift) / scale, self._activation_step(shift, scale, scheme))
        columns = _rounded(self._columns * scale[:, None], self._weight_step(scale, scheme, transform.levels_outputs))
        errors = (rows @ columns + shift @ self._columns - self._exact).astype(np.float64)
        squares = self._counts @ np.square(errors)
        bias = np.square(self._counts @ errors) / self._counts.sum()
        return Error(float(squares @ self._column_counts), float(bias @ self._column_counts))

    def _activation_step(self, shift: Array, scale: Array, scheme: Scheme) -> Array:
        """Return the scale that the quantizer would give the transformed activation. Its range includes 0."""
        low = ((self._lows - shift) / scale).min(axis=1, initial=0)
        high = ((self._highs - shift) / scale).max(axis=1, initial=0)
        width: Array = (high - low)[self._sample_of_row, None] if scheme.is_dynamic else high.max() - low.min()
        return width / np.float32(_ACTIVATION_STEPS)

    def _weight_step(self, scale: Array, scheme: Scheme, levels_outputs: bool) -> Array:
        peaks = []
        for sample in self.samples:
            own = (sample.column_peaks * scale[:, None]).max(axis=0)
            if scheme.is_per_channel:
                peaks.append(own)
            elif levels_outputs:
                peaks.append(np.maximum(own, usual_peak(own, sample.column_counts)))
            else:
                peaks.append(np.full_like(own, (sample.channel_peaks * scale).max()))
        steps: Array = np.concatenate(peaks) / np.float32(scheme.largest_weight)
        return steps


# A transform must gain this much, and more for each node that it adds, as those take time.
LEAST_GAIN_DB, GAIN_PER_NODE_DB = 0.5, 0.75
LEVELING_GAIN_PER_NODE_DB = 6  # Higher, as it serves only those who round weights per tensor.
# An error that all rows share adds up over tokens and layers, where noise averages out.
_BIAS_WEIGHT = 3
DYNAMIC, STATIC = Scheme(True, True, 64), Scheme(False, True, 64)
PER_TENSOR = Scheme(True, False, 127)  # What `quantize_dynamic` does by default.
_FLOOR = 1e-3  # Of the largest channel.
_MOST_LOSS_DB = 1  # For one of several readers of a weight. Its few rows cannot show a smaller loss.


class ChosenTransform(NamedTuple):
    transform: Transform
    gain_db: float


class Costs(NamedTuple):
    """How many nodes each part of a transform would add. None means that the part is not possible."""

    shift: float | None
    scale: int
    leveling: int | None

    @classmethod
    def in_group(cls, group: Group, fragile: Container[Value] = ()) -> Costs:
        """Count the nodes for a group. A new bias counts half, as onnxruntime fuses it into a dynamic MatMul.

        The input of a Conv cannot be shifted, because the zeros that it is padded with would not move along.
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
    """Return a quantile without interpolating, so that a lone outlier cannot affect it."""
    return np.sort(values)[int(share * (len(values) - 1))]  # type: ignore[no-any-return]


def _root_mean_square(values: Array) -> Array:
    return np.sqrt(np.square(values).mean())  # type: ignore[no-any-return]


def _weight_norms(samples: list[WeightSample]) -> Array:
    return _floored(np.sqrt(np.sum([sample.channel_squares for sample in samples], axis=0)))


def _still_channels(moments: Moments, samples: list[WeightSample]) -> Array:
    """Return a mask of the channels that hardly vary in the samples. Other data may move them by any amount."""
    ranges = moments.high - moments.low
    moved = ranges > 0
    if not moved.any():
        return ~moved

    def is_small(sizes: Array, share: float, quantile: float) -> Array:
        return sizes <= share * _quantile(sizes[moved], quantile)

    # A small channel still matters if its weights are large. The second test is for tensors with few active ones.
    effects = ranges * _weight_norms(samples)
    is_quiet = is_small(ranges, 0.1, 0.75) & is_small(effects, 0.1, 0.75)
    is_quiet |= is_small(ranges, 0.02, 0.95) & is_small(effects, 0.02, 0.95)
    is_pinned = is_small(ranges, 0.25, 0.95) & (ranges <= 0.05 * np.abs(moments.mean))  # Near a large value.
    return is_quiet | is_pinned


def candidate_scales(moments: Moments, shift: Array | None, samples: list[WeightSample]) -> Iterator[Array]:
    """Yield scales per channel to try. The first kind is SmoothQuant's, with several migration strengths."""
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
        # A nearly constant channel may vary on other data, and must then do no more harm than before. So it is scaled
        # down by as much as the other weights grow, and further only while its own weights stay below the usual ones.
        usual = _root_mean_square((scale * weight_norm)[~still])
        least = usual / _root_mean_square(weight_norm[~still])
        scale[still] = np.maximum(np.minimum(scale, usual / weight_norm)[still], least)
        yield scale / np.sort(scale)[len(scale) // 2]


def _decibels(before: float, after: float) -> float:
    return 10 * math.log10(max(before, 1e-30) / max(after, 1e-30))


def _shift_to(center: Array, simulation: Simulation) -> Array:
    """Return `center` as a shift, but 0 for a nearly constant channel, which would be an outlier once it varied."""
    return center * ~_still_channels(simulation.moments, simulation.samples)


def _transforms(simulation: Simulation, can_shift: bool) -> Iterator[Transform]:
    for shift in [None, _shift_to(simulation.moments.mean, simulation)] if can_shift else [None]:
        if shift is not None:
            yield Transform(shift)
        for scale in candidate_scales(simulation.moments, shift, simulation.samples):
            yield Transform(shift, scale)


def _harm(error: Error) -> float:
    return error.total + _BIAS_WEIGHT * error.bias


def choose(
    simulation: Simulation, is_conv: bool, costs: Costs, places: Sequence[Simulation] = ()
) -> ChosenTransform | None:
    """Return the transform with the least error under the layer's usual scheme, of those that no scheme loses by.

    If the tensor is read in several graphs, `places` has a simulation for each, and none of them may lose much.
    """
    usual = STATIC if is_conv else DYNAMIC
    plain = {scheme: simulation.error(Transform(), scheme) for scheme in (DYNAMIC, STATIC, PER_TENSOR)}
    errors = {
        transform: simulation.error(transform, usual) for transform in _transforms(simulation, costs.shift is not None)
    }

    def worth(transform: Transform) -> float:
        return _decibels(_harm(plain[usual]), _harm(errors[transform])) - costs.of(transform) * GAIN_PER_NODE_DB

    def does_no_harm(transform: Transform) -> bool:
        others = (scheme for scheme in (PER_TENSOR, STATIC, DYNAMIC) if scheme != usual)
        return errors[transform].total < plain[usual].total and all(
            simulation.error(transform, scheme).total <= plain[scheme].total for scheme in others
        )

    def spares_every_place(transform: Transform) -> bool:
        return all(
            _decibels(place.error(transform, scheme).total, place.error(Transform(), scheme).total) <= _MOST_LOSS_DB
            for place in places
            for scheme in plain
        )

    if costs.shift is not None:
        centered = Transform(
            _shift_to((simulation.moments.low + simulation.moments.high) / 2, simulation), max(errors, key=worth).scale
        )
        errors[centered] = simulation.error(centered, usual)
    if costs.leveling is not None:  # It changes nothing for weights that are rounded per channel.
        errors |= {replace(transform, levels_outputs=True): error for transform, error in errors.items()}

    worthwhile = (each for each in sorted(errors, key=worth, reverse=True) if worth(each) >= LEAST_GAIN_DB)
    best = next(filter(spares_every_place, filter(does_no_harm, worthwhile)), None)
    if best is None:
        return None
    return ChosenTransform(
        _leveled_if_it_pays(simulation, best, costs), _decibels(plain[usual].total, errors[best].total)
    )


def _leveled_if_it_pays(simulation: Simulation, transform: Transform, costs: Costs) -> Transform:
    if costs.leveling is None or transform.levels_outputs:
        return transform
    leveled = replace(transform, levels_outputs=True)
    gain_db = _decibels(simulation.error(transform, PER_TENSOR).total, simulation.error(leveled, PER_TENSOR).total)
    return leveled if gain_db >= costs.leveling * LEVELING_GAIN_PER_NODE_DB else transform
