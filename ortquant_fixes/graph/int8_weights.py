"""Store a weight as int8, for a layer that still computes in float."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.names import Names


def channel_axis(layer: NodeProto, rank: int) -> int:
    """The axis of the layer's weight along which its output channels lie."""
    if layer.op_type == "MatMul":
        return rank - 1
    is_rows = layer.op_type in ("Conv", "Gather") or walk.attribute(layer, "transB", 0)
    return 0 if is_rows else 1


def rounded_weight(
    graph: GraphProto, weight: TensorProto, axis: int | None, names: Names, largest: int = 127
) -> list[NodeProto]:
    """Add the integers and their scales, one or one per slice along `axis`, to the graph's initializers.

    Return the nodes that give floats again; the last one has the result. A session computes them once, when it loads,
    which it would not do for a DequantizeLinear.
    """
    values = weights.to_array(weight).astype(np.float32, copy=False)
    others = tuple(each for each in range(values.ndim) if each != axis)
    scales = np.abs(values).max(others, keepdims=True, initial=0) / np.float32(largest)
    integers = np.rint(values / np.where(scales, scales, 1)).clip(-largest, largest).astype(np.int8)
    stored, scale, floats, scaled = (
        names.fresh(f"{weight.name}_{part}") for part in ("int8", "scales", "cast", "scaled")
    )
    graph.initializer.extend([weights.from_array(integers, stored), weights.from_array(scales, scale)])
    nodes = [
        helper.make_node("Cast", [stored], [floats], to=TensorProto.FLOAT),
        helper.make_node("Mul", [floats, scale], [scaled]),
    ]
    if weight.data_type != TensorProto.FLOAT:
        nodes.append(helper.make_node("Cast", [scaled], [names.fresh(scaled)], to=weight.data_type))
    return nodes
