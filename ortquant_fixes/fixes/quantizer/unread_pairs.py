"""A tensor that nothing reads is not quantized.

From a session's second run on, this release can put the output of a node that nothing reads over a live tensor.
"""

from __future__ import annotations

from onnx import GraphProto, TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import sessions
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Kind, Step


def _read_names(graph: GraphProto) -> set[str]:
    return {name for node in graph.node for name in walk.reads(node)} | {value.name for value in graph.output}


def _split_in_float32(plan: Plan) -> None:
    """The session would add these Casts itself, and one more for each float16 part that nothing reads."""
    read, names, nodes = _read_names(plan.graph), Names.of_values(plan.graph), []
    for node in plan.graph.node:
        has_unread_part = any(plan.types.get(name) == TensorProto.FLOAT16 for name in set(node.output) - read)
        if not walk.is_op(node, "Split") or not has_unread_part:
            nodes.append(node)
            continue
        wide = names.fresh(f"{node.input[0]}_float32")
        nodes += [helper.make_node("Cast", node.input[:1], [wide], to=TensorProto.FLOAT), node]
        node.input[0] = wide
        for index, name in enumerate(node.output):
            node.output[index] = names.fresh(f"{name}_float32")
            if name in read:
                nodes.append(helper.make_node("Cast", [node.output[index]], [name], to=TensorProto.FLOAT16))
    if len(nodes) > len(plan.graph.node):
        set_nodes(plan.graph, nodes)


def _remove_unread(graph: GraphProto, op_type: str) -> None:
    read = _read_names(graph)
    remove_where(graph.node, lambda node: node.op_type == op_type and node.output[0] not in read)


def _remove(plan: Plan) -> None:
    _remove_unread(plan.graph, "DequantizeLinear")
    _remove_unread(plan.graph, "QuantizeLinear")
    _split_in_float32(plan)


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 8] y) { p, unread = Split<axis = 1>(x)  y = Gemm(p, w, b) }"
    source = probing.model(text, w=(2, 8), b=(8,))
    wide = probing.upstream().QuantType.QUInt16
    result = probing.static(source, activation_type=wide, weight_type=wide, extra_options={"UseQDQContribOps": True})
    session = sessions.open_session(result.SerializeToString(), sessions.options(sessions.NONE))
    first, second = (session.run(None, probing.samples(source)[0])[0] for _ in range(2))
    return bool((first != second).any())


FIX = Fix(
    name="unread-pairs",
    kind=Kind.CORRECTNESS,
    fault="Quantizing an output that nothing reads makes the model give noise from its second run on.",
    releases=">=1.18,<1.19",
    probe=_probe,
    cure=(Step(FINISH, _remove),),
)
