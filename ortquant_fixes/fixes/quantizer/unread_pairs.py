"""A tensor that nothing reads is not quantized, where quantizing it would spoil the results.

From a session's second run on, onnxruntime 1.18 can put the output of a node that nothing reads over a live tensor.
Whether it does depends on the session's memory plan, so the quantized model is run twice to find out.
"""

from __future__ import annotations

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import sessions
from ortquant_fixes.fixes.hosts.job import RUNNING_JOB
from ortquant_fixes.fixes.hosts.plan import Plan, result_is_final
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Kind, Step

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Cast")
# Tensors grow in proportion to the batch, so only alignment makes the memory plans of small batches differ.
_BATCH_SIZES = (1, 2, 3, 16)


def _is_risky_split(plan: Plan, node: NodeProto, read: set[str]) -> bool:
    unread = set(node.output) - read
    return walk.is_op(node, "Split") and any(plan.types.get(name) == TensorProto.FLOAT16 for name in unread)


def _split_in_float32(plan: Plan) -> None:
    """The session would add these Casts itself, and one more for each float16 part that nothing reads."""
    read, names, nodes = walk.read_names(plan.graph), Names.of_values(plan.graph), []
    for node in plan.graph.node:
        if not _is_risky_split(plan, node, read):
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


def _unread_nodes(graph: GraphProto) -> list[NodeProto]:
    read = walk.read_names(graph)
    return [node for node in graph.node if read.isdisjoint(node.output)]


def _remove_unread_nodes(graph: GraphProto) -> None:
    while unread := {name for node in _unread_nodes(graph) for name in node.output if name}:
        remove_where(graph.node, lambda node: not unread.isdisjoint(node.output))


def _has_hazard(plan: Plan) -> bool:
    """Whether quantization leaves something unread. Other unread nodes are the float model's own."""
    read = walk.read_names(plan.graph)
    has_unread_conversion = any(node.op_type in _CONVERSIONS for node in _unread_nodes(plan.graph))
    return has_unread_conversion or any(_is_risky_split(plan, node, read) for node in plan.graph.node)


def _has_one_memory_plan(graph: GraphProto) -> bool:
    """Whether a few runs can stand for all: there is no control flow, and only the batch size is open."""
    has_subgraphs = any(walk.subgraphs(node) for node in graph.node)
    sizes = [dim.dim_value for value in graph.input for dim in value.type.tensor_type.shape.dim[1:]]
    return not has_subgraphs and all(sizes)


def _repeats_its_results(model: ModelProto, source: bytes | str) -> bool:
    """Whether a second run gives what the first one gave. `source` is the model's file or its bytes."""
    for level in (sessions.NONE, sessions.ALL):
        session = sessions.open_session(source, sessions.options(level))
        for size in _BATCH_SIZES:
            feed = probing.samples(model, 1, size)[0]
            first, second = session.run(None, feed), session.run(None, feed)
            if any(a.tobytes() != b.tobytes() for a, b in zip(first, second, strict=True)):
                return False
    return True


def _is_shown_to_be_harmless(plan: Plan) -> bool:
    job = RUNNING_JOB.get()
    if job is None or not result_is_final() or not _has_one_memory_plan(plan.graph):
        return False
    model = job.weights.set_aside(plan.model)
    try:
        # Saving sorts the nodes like this, and their order decides the memory plan.
        probing.upstream("quantization.onnx_model").ONNXModel(model).topological_sort()
        return _repeats_its_results(model, str(job.weights.stage(model)))
    except Exception:  # Not every model runs on made-up inputs.
        return False


def _remove(plan: Plan) -> None:
    if _has_hazard(plan) and not _is_shown_to_be_harmless(plan):
        _remove_unread_nodes(plan.graph)
        _split_in_float32(plan)


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 8] y) { p, unread = Split<axis = 1>(x)  y = Gemm(p, w, b) }"
    source = probing.model(text, w=(2, 8), b=(8,))
    wide = probing.upstream().QuantType.QUInt16
    result = probing.static(source, activation_type=wide, weight_type=wide, extra_options={"UseQDQContribOps": True})
    return not _repeats_its_results(result, result.SerializeToString())


FIX = Fix(
    name="unread-pairs",
    kind=Kind.CORRECTNESS,
    fault="Quantizing an output that nothing reads makes the model give noise from its second run on.",
    releases=">=1.18,<1.19",
    probe=_probe,
    cure=(Step(FINISH, _remove),),
)
