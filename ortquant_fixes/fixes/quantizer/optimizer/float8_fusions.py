"""Nodes between float8 Q/DQ nodes are kept from the optimizer, which would fuse them into integer operators.

It fuses no node whose output has a second reader, so each gets one: a Size that nothing uses. Where that is not enough,
a Max with one input goes after each DequantizeLinear. That changes no value, and unlike an Identity it is not optimized
away. It comes second because it also hides the quantization from providers that have float8 kernels.
"""

from __future__ import annotations

from onnx import ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.planner import MAKE_LOADABLE
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import replace_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Step


def _float8_constants(model: ModelProto) -> set[str]:
    return {tensor.name for tensor in walk.initializers(model.graph) if tensor.data_type == TensorProto.FLOAT8E4M3FN}


def _add_second_readers(model: ModelProto) -> bool:
    names, float8 = Names.of_values(model.graph), _float8_constants(model)
    for scope in walk.graphs(model.graph):
        computed = {name for node in scope.node for name in node.output}
        for node in list(scope.node):
            if node.op_type == "QuantizeLinear" and node.input[0] in computed and walk.operand(node, 2) in float8:
                scope.node.append(helper.make_node("Size", node.input[:1], [names.fresh(f"{node.input[0]}_size")]))
    return bool(float8)


def _separate(model: ModelProto) -> bool:
    names, float8 = Names.of_values(model.graph), _float8_constants(model)

    def reads_float8(node: NodeProto) -> bool:
        return node.op_type == "DequantizeLinear" and not float8.isdisjoint(node.input)

    def with_a_max(node: NodeProto) -> list[NodeProto]:
        result, node.output[0] = node.output[0], names.fresh(node.output[0])
        return [node, helper.make_node("Max", node.output, [result])]

    replace_nodes(model.graph, reads_float8, with_a_max)
    return bool(float8)


def _probe() -> bool:
    source = probing.model("g (float[16, 8] x) => (float[16, 8] y) { y = MatMul(x, w) }", 19, 9, w=(8, 8))
    result = probing.float8(source)
    return probing.differs(source, result, optimize=True) or probing.lacks(result, "QuantizeLinear")


FLOAT8_FUSIONS = Fix(
    name="float8-fusions",
    fault="A float8 model with a MatMul does not load in a default session.",
    releases=">=1.18,<1.32",
    probe=_probe,
    cure=(Step(MAKE_LOADABLE, _add_second_readers), Step(MAKE_LOADABLE, _separate)),
    needs=("default-session",),
)
