"""Really round a tensor and its weights under a candidate transform, and measure the error of their product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ortquant_fixes.graph.dataflow import Array
from ortquant_fixes.passes.equalization.statistics import HeldOut, Moments
from ortquant_fixes.passes.equalization.transforms import Transform, usual_peak
from ortquant_fixes.passes.layers import Layer, largest_magnitudes

_COLUMNS, _LEAST_COLUMNS_PER_WEIGHT = 96, 32
# A column of a grouped Conv reads few channels, so it takes more columns to see them all.
_GROUPED_COLUMNS = 512
_ACTIVATION_STEPS = 255
_TINY = np.float32(1e-30)


class Scheme(NamedTuple):
    """A way to quantize. Activations have 8 bits, with one range per sample if dynamic and else one for all."""

    is_dynamic: bool
    is_per_channel: bool
    largest_weight: int


class Error(NamedTuple):
    """Sums of squares: of the whole error, and of the part of it that all rows share."""

    total: float
    bias: float


def _chosen_columns(peaks: Array, wanted: int) -> tuple[Array, Array]:
    """Those with the largest weights, which err most, and a random few that stand for the rest; and for how many."""
    ranked, largest = np.argsort(-peaks, kind="stable"), wanted // 4
    rest = np.random.default_rng(0).permutation(ranked[largest:])
    chosen = np.concatenate([ranked[:largest], rest[: wanted - largest]])
    counts = np.ones(len(chosen), np.float32)
    counts[largest:] = max(1, len(rest) / (wanted - largest))
    return chosen, counts


@dataclass(frozen=True)
class WeightSample:
    """Some output channels of a weight, as columns with a row per input channel, and figures of the whole weight.

    It is divided by its norm, so that each weight that reads a tensor counts alike.
    """

    columns: Array
    column_peaks: Array  # For a Conv, `columns` holds one kernel position, and this the largest over all of them.
    column_counts: Array
    channel_peaks: Array
    channel_squares: Array

    @classmethod
    def of(cls, layer: Layer, weights_in_group: int) -> WeightSample:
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
    """Edits `values`."""
    step = np.maximum(step, _TINY)
    values *= 1 / step
    np.rint(values, out=values)
    values *= step
    return values


class Trial:
    """`moments` are those of the samples that are not held out."""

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
        """A range always includes 0."""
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
