"""Round a weight to int8, and build the nodes that make floats of it again."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import weights
from ortquant_fixes.graph.dataflow import Array
from ortquant_fixes.graph.names import Names

_ROWS_AT_ONCE, _LARGEST = 4096, 127


def _magnitudes(values: Array, axis: int | None) -> Array:
    others = tuple(each for each in range(values.ndim) if each != axis)
    highest, lowest = values.max(others, keepdims=True, initial=0), values.min(others, keepdims=True, initial=0)
    return np.asarray(np.maximum(np.abs(highest), np.abs(lowest)))


def _integers(values: Array, scales: Array, largest: int) -> Array:
    """Divide and round a block of rows at a time, so that a large weight is never copied whole."""
    integers = np.empty(values.shape, np.int8)
    source, target, divisors = np.atleast_1d(values, integers, np.broadcast_to(scales, values.shape))
    for start in range(0, len(source), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        target[rows] = np.rint(source[rows] / divisors[rows]).clip(-largest, largest)
    return integers


def round_weight(values: Array, axis: int | None, largest: int = _LARGEST) -> tuple[Array, Array]:
    """Return the integers and their float32 scales: one scale, or one for each slice along `axis`."""
    scales = np.asarray(_magnitudes(values, axis).astype(np.float32) / np.float32(largest))
    return _integers(values, np.where(scales, scales, np.float32(1)), largest), scales


def balance_kernels(values: Array, integers: Array, scales: Array) -> Array:
    """Return a Conv's integers with a few rounded the other way, so that each kernel's errors add up to about zero.

    Neighbouring pixels are alike, so those errors then cancel in the result. This is the idea of SQuant.
    """
    length = int(np.prod(values.shape[2:]))
    rounded = integers.reshape(-1, length)
    errors = rounded - (values / np.where(scales, scales, 1)).astype(np.float32).reshape(-1, length)
    excess = np.rint(errors.sum(1, keepdims=True))
    step = np.sign(excess).astype(np.int8)
    # The values that were nearest to a tie move first.
    nearness = np.where(np.abs(rounded - step.astype(np.int16)) <= _LARGEST, errors * step, -1)
    moves = (np.argsort(np.argsort(-nearness, 1, "stable"), 1) < np.abs(excess)) & (nearness > 0)
    return np.asarray((rounded - step * moves).reshape(values.shape))


def round_table(values: Array, axis: int | None) -> tuple[Array, Array]:
    """Return the integers, and scales of the table's own type, so that a lookup needs only one Cast."""
    scales = np.maximum(_magnitudes(values, axis) / _LARGEST, np.finfo(values.dtype).tiny).astype(values.dtype)
    return _integers(values, scales, _LARGEST), scales


def restoring_nodes(name: str, integers: TensorProto, scales: TensorProto, to: int, names: Names) -> list[NodeProto]:
    """Return the nodes that compute the weight `name` in the float type `to`. The last one has the result."""
    floats, scaled = names.fresh(f"{name}_cast"), names.fresh(f"{name}_scaled")
    nodes = [
        helper.make_node("Cast", [integers.name], [floats], to=scales.data_type),
        helper.make_node("Mul", [floats, scales.name], [scaled]),
    ]
    if to != scales.data_type:
        nodes.append(helper.make_node("Cast", [scaled], [names.fresh(scaled)], to=to))
    return nodes


def rounded_weight(
    graph: GraphProto, weight: TensorProto, axis: int | None, names: Names, largest: int = _LARGEST
) -> list[NodeProto]:
    """Add a weight's integers and scales to the graph's initializers, and return the nodes that restore it."""
    integers, scales = round_weight(weights.to_array(weight), axis, largest)
    stored = weights.from_array(integers, names.fresh(f"{weight.name}_int8"))
    factors = weights.from_array(scales, names.fresh(f"{weight.name}_scales"))
    graph.initializer.extend([stored, factors])
    return restoring_nodes(weight.name, stored, factors, weight.data_type, names)
