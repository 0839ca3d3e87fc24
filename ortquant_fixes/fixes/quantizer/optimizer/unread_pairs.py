"""No node of a quantized model has an output that nothing reads, where that would spoil the results.

From a session's second run on, onnxruntime 1.18 can put such an output over a tensor that is still needed. Quantization
adds such nodes, and changes which tensors share memory. So the quantized model is run twice to find out.
"""

from __future__ import annotations

from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import RUNNING_JOB
from ortquant_fixes.fixes.hosts.plan import Plan, result_is_final
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.server import Settings

# Tensors grow in proportion to the batch, so only alignment makes the memory plans of small batches differ.
_BATCH_SIZES = (1, 2, 3, 16)


def _unread_outputs(graph: GraphProto) -> list[str]:
    read = walk.read_names(graph)
    return [name for node in graph.node for name in node.output if name and name not in read]


def _unread_nodes(graph: GraphProto) -> list[NodeProto]:
    read = walk.read_names(graph)
    return [node for node in graph.node if read.isdisjoint(node.output)]


def _foldable_shapes(graph: GraphProto) -> list[tuple[NodeProto, str]]:
    """Shape nodes with the integers behind their input. Folding such a node leaves its DequantizeLinear unread."""
    integers = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    is_static = all(dim.dim_value for value in graph.input for dim in value.type.tensor_type.shape.dim)
    shapes = (node for node in graph.node if is_static and walk.is_op(node, "Shape"))
    return [(node, integers[node.input[0]]) for node in shapes if node.input[0] in integers]


def _repair(graph: GraphProto) -> None:
    for node, integers in _foldable_shapes(graph):
        node.input[0] = integers
    while unread := {name for node in _unread_nodes(graph) for name in node.output if name}:
        remove_where(graph.node, lambda node: not unread.isdisjoint(node.output))
    # What is left are the other outputs of nodes that are needed. Each gets a reader. The last one's own output is
    # unread in turn, but it is an int16 scalar, and a tensor only ever takes over the memory of one of its own size.
    names = Names.of_values(graph)
    for name in _unread_outputs(graph):
        size, end = names.fresh(f"{name}_size"), names.fresh(f"{name}_unread")
        graph.node.append(helper.make_node("Size", [name], [size]))
        graph.node.append(helper.make_node("Cast", [size], [end], to=TensorProto.INT16))


def _has_one_memory_plan(graph: GraphProto) -> bool:
    """Whether a few runs can stand for all: there is no control flow, and only the batch size is open."""
    has_subgraphs = any(walk.subgraphs(node) for node in graph.node)
    sizes = [dim.dim_value for value in graph.input for dim in value.type.tensor_type.shape.dim[1:]]
    return not has_subgraphs and all(sizes)


def _repeats_its_results(model: ModelProto, source: bytes | Path) -> bool:
    """Whether a second run gives what the first one gave. `source` is the model's file or its bytes."""
    for level in (sessions.NONE, sessions.ALL):
        session = sessions.Session(source, Settings(level, threads=0))
        for size in _BATCH_SIZES:
            feed = probing.samples(model, 1, size)[0]
            first, second = session.run([], feed), session.run([], feed)
            if any(a.tobytes() != b.tobytes() for a, b in zip(first, second, strict=True)):
                return False
    return True


def _is_spoilt(plan: Plan) -> bool | None:
    """Whether a second run gives other results than the first. None if that cannot be found out."""
    job = RUNNING_JOB.get()
    may_never_end = any(node.op_type == "Loop" for node in walk.nodes(plan.graph))
    if job is None or not result_is_final() or may_never_end:
        return None
    model = job.weights.set_aside(plan.model)
    try:
        # Saving sorts the nodes like this, and their order decides the memory plan.
        seams.upstream("quantization.onnx_model").ONNXModel(model).topological_sort()
        if not _repeats_its_results(model, job.weights.stage(model)):
            return True
    except Exception:  # Not every model runs on made-up inputs.
        return None
    return False if _has_one_memory_plan(plan.graph) else None


def _repair_if_needed(plan: Plan) -> None:
    if not (_unread_outputs(plan.graph) or _foldable_shapes(plan.graph)):
        return
    is_spoilt = _is_spoilt(plan)
    # If it is unknown, a whole node that nothing reads decides. Many a sound model has a single unread output.
    if is_spoilt or (is_spoilt is None and _unread_nodes(plan.graph)):
        _repair(plan.graph)


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 8] y) { p, unread = Split<axis = 1>(x)  y = Gemm(p, w, b) }"
    source = probing.model(text, w=(2, 8), b=(8,))
    wide = seams.upstream().QuantType.QUInt16
    result = probing.static(source, activation_type=wide, weight_type=wide, extra_options={"UseQDQContribOps": True})
    return not _repeats_its_results(result, result.SerializeToString())


UNREAD_PAIRS = Fix(
    name="unread-pairs",
    fault="Quantizing an output that nothing reads makes the model give noise from its second run on.",
    releases=">=1.18,<1.19",
    probe=_probe,
    cure=(Step(FINISH, _repair_if_needed),),
)
