"""Bias correction: subtract from each layer's bias the mean error that rounding its weight will cause.

This changes the float results, and is right only for the rounding that it imitates.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.graph.dataflow import Array, Dataflow
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.passes.editing import Editor
from ortquant_fixes.passes.layer_groups import APPENDED, LinearLayer, find_groups
from ortquant_fixes.passes.model_and_samples import ActivationSession, PassFiles, Place, each_sample, opened
from ortquant_fixes.passes.zero_rows import fragile_values
from ortquant_fixes.runtime.blas import one_thread_if_small
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.samples.sources import Samples
from ortquant_fixes.storage.loading import ModelSource

# onnxruntime's integers for a weight, by its type and `reduce_range`. It rounds the signed type symmetrically.
_INTEGERS = {
    ("QInt8", False): (-127, 127),
    ("QInt8", True): (-64, 64),
    ("QUInt8", False): (0, 255),
    ("QUInt8", True): (0, 127),
}


@dataclass(frozen=True)
class WeightRounding:
    """The options that the quantizer will get. Empty `op_types` means all operators, and `exclude` names nodes."""

    per_channel: bool = True
    reduce_range: bool = True
    weight_type: str = "QInt8"
    op_types: Collection[str] = ()
    exclude: Collection[str] = ()

    def __post_init__(self) -> None:
        if (self.weight_type, self.reduce_range) not in _INTEGERS:
            raise OrtQuantError(f"Bias correction is for the weight types QInt8 and QUInt8, not {self.weight_type!r}.")

    @property
    def is_predictable(self) -> bool:
        """Whether we know how the installed release will round. Older ones override some options."""
        return (self.per_channel and self.weight_type == "QInt8") or release_is(">=1.21")

    def applies_to(self, layer: LinearLayer) -> bool:
        node = layer.node.proto
        return (not self.op_types or node.op_type in self.op_types) and node.name not in self.exclude

    def error(self, filters: Array) -> Array:
        """Return the rounded weight minus the weight. `filters` is laid out as `LinearLayer.filters` returns it."""
        least, most = _INTEGERS[self.weight_type, self.reduce_range]
        axes = (2, 3) if self.per_channel else None
        low, high = filters.min(axes, keepdims=True, initial=0), filters.max(axes, keepdims=True, initial=0)
        if least < 0:
            high = np.maximum(high, -low)
            low = -high
        step = np.where(high > low, (high - low) / np.float32(most - least), np.float32(1))
        zero_point = np.rint(least - low / step)
        error: Array = np.rint(filters / step)
        np.clip(error, least - zero_point, most - zero_point, out=error)
        error *= step
        error -= filters
        return error


def _channel_means(session: ActivationSession, samples: Samples) -> dict[Place, Array]:
    totals: dict[Place, Array] = {}
    counts: Counter[Place] = Counter()
    for sample in each_sample(samples, "Collecting means"):
        for place, rows in session.run(sample)[1]:
            totals[place] = totals.get(place, 0) + rows.sum(axis=0, dtype=np.float64)
            counts[place] += len(rows)
    means = {place: (totals[place] / counts[place]).astype(np.float32) for place in sorted(totals)}
    return {place: mean for place, mean in means.items() if np.isfinite(mean).all()}


@one_thread_if_small()
def _corrected(files: PassFiles, rounding: WeightRounding) -> tuple[ModelProto, int]:
    """Return the corrected model, and the number of corrected layers.

    A MatMul without a bias is left alone, as an Add after it would cost time and be rounded itself.
    """
    if not rounding.is_predictable:
        warn("No bias was corrected: before onnxruntime 1.21 that needs per-channel QInt8 weights.")
        return files.model, 0
    flow = Dataflow(copy_of(files.model))
    groups, fragile = find_groups(flow), fragile_values(flow)

    def is_wanted(layer: LinearLayer) -> bool:
        bias = layer.bias
        return rounding.applies_to(layer) and bias.slot != APPENDED and bias.node.outputs[0] not in fragile

    watched = [index for index, group in enumerate(groups) if any(map(is_wanted, group.layers))]
    means = _channel_means(ActivationSession(files.model, files.weights, watched), files.samples) if watched else {}
    editor, corrected = Editor(flow, files.weights, "corrected"), 0
    for (index, position), mean in means.items():
        for layer in filter(is_wanted, groups[index].places[position]):
            editor.edit(layer.bias, "Sub", layer.bias.along_axis(layer.response(rounding.error(layer.filters()), mean)))
            corrected += 1
    editor.finish()
    return flow.model, corrected


def correct_bias(
    source: ModelSource,
    output: str | os.PathLike[str],
    data: Any,
    *,
    per_channel: bool = True,
    reduce_range: bool = True,
    weight_type: str = "QInt8",
    op_types: Collection[str] = (),
    exclude: Collection[str] = (),
    external_data: bool = False,
) -> int:
    """Write a float model whose biases cancel the mean error of quantization, and return how many were corrected.

    The model is only meant to be quantized, with the same options as are given here.
    """
    rounding = WeightRounding(per_channel, reduce_range, weight_type, op_types, exclude)
    with opened(source, output, data) as files:
        result, corrected = _corrected(files, rounding)
        files.save(result, external_data)
    return corrected
