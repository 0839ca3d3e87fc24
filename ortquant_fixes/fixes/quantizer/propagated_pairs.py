"""From opset 21 on, the int8 QDQ pairs that onnxruntime would add after a Reshape and its like are written out.

The optimizer carries a tensor's scale across such nodes by adding pairs. It marks those as int8, later turns their zero
points into uint8, and fails on the mismatch. The pairs change no value, as these nodes only move values.
"""

from __future__ import annotations

from collections.abc import Container

from onnx import GraphProto, ModelProto, TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.planner import MAKE_LOADABLE
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Kind, Step

_MOVERS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")
_DROPPED = ("Identity", "Dropout")  # The optimizer removes these first.


def _write_pairs_in(scope: GraphProto, signed: Container[str], names: Names) -> bool:
    quantized = {node.input[0] for node in scope.node if node.op_type == "QuantizeLinear"}
    parameters: dict[str, list[str]] = {}  # The scale and zero point of each tensor that holds only int8 levels.
    nodes = []
    for node in scope.node:
        nodes.append(node)
        if walk.is_op(node, "DequantizeLinear") and walk.operand(node, 2) in signed:
            parameters[node.output[0]] = node.input[1:]
        elif walk.is_op(node, *_MOVERS, *_DROPPED) and node.input[0] in parameters and node.output[0] not in quantized:
            name = node.output[0]
            parameters[name] = parameters[node.input[0]]
            if node.op_type in _MOVERS:
                node.output[0], integers = names.fresh(f"{name}_QuantizeLinear_Input"), names.fresh(f"{name}_quantized")
                nodes.append(helper.make_node("QuantizeLinear", [node.output[0], *parameters[name]], [integers]))
                nodes.append(helper.make_node("DequantizeLinear", [integers, *parameters[name]], [name]))
    changed = len(nodes) > len(scope.node)
    set_nodes(scope, nodes)
    return changed


def _write_pairs(model: ModelProto) -> bool:
    if (walk.default_opset(model) or 0) < 21:
        return False
    sort_nodes(model.graph)
    names, scopes = Names.of_values(model.graph), list(walk.graphs(model.graph))
    signed = {t.name for scope in scopes for t in scope.initializer if t.data_type == TensorProto.INT8 and not t.dims}
    changes = [_write_pairs_in(scope, signed, names) for scope in reversed(scopes)]
    return any(changes)


def _probe() -> bool:
    text = """g (float[2, 8] x) => (float[4, 4] y) <int64[2] s = {4, 4}> {
        h = Sigmoid(x)  d = Dropout(h)  y = Reshape(d, s) }"""
    source = probing.model(text, 21, 10)
    result = probing.static(source, reduce_range=True)
    return probing.differs(source, result, optimize=True) or probing.lacks(result, "QuantizeLinear")


FIX = Fix(
    name="propagated-pairs",
    kind=Kind.CORRECTNESS,
    fault="An int8 QDQ model of opset 21 does not load in a default session.",
    releases=">=1.27",
    probe=_probe,
    cure=(Step(MAKE_LOADABLE, _write_pairs),),
    needs=("default-session",),
)
