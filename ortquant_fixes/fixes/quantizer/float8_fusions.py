"""A float8 DequantizeLinear is kept apart from its reader, which the optimizer would fuse into an integer operator.

Between them goes a Max with one input. That changes no value, and unlike an Identity it is not optimized away.
"""

from __future__ import annotations

from onnx import ModelProto, TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.planner import MAKE_LOADABLE
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Kind, Step


def _separate(model: ModelProto) -> bool:
    names, scopes = Names.of_values(model.graph), list(walk.graphs(model.graph))
    float8 = {t.name for scope in scopes for t in scope.initializer if t.data_type == TensorProto.FLOAT8E4M3FN}
    if not float8:
        return False
    for scope in reversed(scopes):
        nodes = []
        for node in scope.node:
            nodes.append(node)
            if node.op_type == "DequantizeLinear" and not float8.isdisjoint(node.input):
                name = node.output[0]
                node.output[0] = names.fresh(name)
                nodes.append(helper.make_node("Max", node.output, [name]))
        set_nodes(scope, nodes)
    return True


def _probe() -> bool:
    source = probing.model("g (float[16, 8] x) => (float[16, 8] y) { y = MatMul(x, w) }", 19, 9, w=(8, 8))
    result = probing.float8(source)
    return probing.differs(source, result, optimize=True) or probing.lacks(result, "QuantizeLinear")


FIX = Fix(
    name="float8-fusions",
    kind=Kind.CORRECTNESS,
    fault="A float8 model with a MatMul does not load in a default session.",
    releases=">=1.18,<1.32",
    probe=_probe,
    cure=(Step(MAKE_LOADABLE, _separate),),
    needs=("default-session",),
)
