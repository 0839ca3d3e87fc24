"""Write out the Q/DQ pairs that onnxruntime's optimizer would add, and would fail on.

The optimizer carries a tensor's scale across nodes that only move values, such as Reshape, by adding a QuantizeLinear
and a DequantizeLinear after them. Such a pair changes no value. The optimizer adds none where the model has one.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import GraphProto, ModelProto, NodeProto, helper

from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.names import Names

_MOVERS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")
_DROPPED = ("Identity", "Dropout")  # The optimizer removes these first.
# Gets the name of a tensor that a pair could follow, and the element type of that pair.
Choice = Callable[[str, int], bool]


def _origin(name: str, producers: dict[str, NodeProto]) -> NodeProto | None:
    """The DequantizeLinear whose values a tensor holds, if they have been moved on the way."""
    is_moved = False
    while name in producers and walk.is_op(node := producers[name], *_MOVERS, *_DROPPED) and node.output[0] == name:
        is_moved, name = is_moved or node.op_type in _MOVERS, node.input[0]
    source = producers.get(name)
    return source if is_moved and source is not None and source.op_type == "DequantizeLinear" else None


def _write_in(scope: GraphProto, scalar_types: dict[str, int], names: Names, is_needed: Choice) -> bool:
    producers = dataflow.producers(scope.node)
    quantized = {node.input[0] for node in scope.node if node.op_type == "QuantizeLinear"}
    origins = {name: _origin(name, producers) for name in producers.keys() - quantized}
    nodes = []
    for node in scope.node:
        nodes.append(node)
        name = node.output[0]
        origin = origins.get(name)
        element_type = None if origin is None else scalar_types.get(walk.operand(origin, 2))
        if origin is not None and element_type is not None and is_needed(name, element_type):
            node.output[0], integers = names.fresh(f"{name}_QuantizeLinear_Input"), names.fresh(f"{name}_quantized")
            pair = (("QuantizeLinear", node.output[0], integers), ("DequantizeLinear", integers, name))
            for op_type, source, result in pair:
                nodes.append(helper.make_node(op_type, [source, *origin.input[1:]], [result], domain=origin.domain))
    if len(nodes) == len(scope.node):
        return False
    set_nodes(scope, nodes)
    return True


def write_pairs(model: ModelProto, is_needed: Choice) -> bool:
    """Return whether any was written."""
    names, scopes = Names.of_values(model.graph), list(walk.graphs(model.graph))
    scalars = {tensor.name: tensor.data_type for tensor in walk.initializers(model.graph) if not tensor.dims}
    changes = [_write_in(scope, scalars, names, is_needed) for scope in reversed(scopes)]
    return any(changes)
