"""Fixes for quantized models that are valid as files, but fail or give wrong results in an optimized session."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import RUNNING_JOB
from ortquant_fixes.fixes.hosts.plan import Plan, result_is_final
from ortquant_fixes.fixes.hosts.planner import FINISH, MAKE_LOADABLE
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.edit import as_max_and_min, remove_where, replace_own_nodes, set_nodes
from ortquant_fixes.graph.layers import channel_axis
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.qdq import Pairs, keep_unfused
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.runtime.server import Settings

# --- Writing Q/DQ pairs before the optimizer does ---
# The optimizer propagates a tensor's scale across nodes that only move values, such as Reshape, by adding a
# QuantizeLinear and a DequantizeLinear after them. Such a pair changes no value, and the optimizer adds none where the
# model has one. So the next two fixes write the pairs that it would get wrong.


_MOVERS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")
_DROPPED = ("Identity", "Dropout")  # The optimizer removes these first.
# Gets the name of a tensor that a pair could follow, and the element type of that pair.
PairFilter = Callable[[str, int], bool]


def _origin(name: str, producers: dict[str, NodeProto]) -> NodeProto | None:
    """Return the DequantizeLinear from which a tensor comes through nodes that only move values, or None."""
    is_moved = False
    while name in producers and walk.is_op(node := producers[name], *_MOVERS, *_DROPPED) and node.output[0] == name:
        is_moved, name = is_moved or node.op_type in _MOVERS, node.input[0]
    source = producers.get(name)
    return source if is_moved and source is not None and source.op_type == "DequantizeLinear" else None


def _write_pairs_in(scope: GraphProto, scalar_types: dict[str, int], names: Names, is_needed: PairFilter) -> bool:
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


def _write_pairs(model: ModelProto, is_needed: PairFilter) -> bool:
    """Write a Q/DQ pair after each moved tensor for which `is_needed` is true. Return whether any was written."""
    names, scopes = Names.of_values(model.graph), list(walk.graphs(model.graph))
    scalars = {tensor.name: tensor.data_type for tensor in walk.initializers(model.graph) if not tensor.dims}
    changes = [_write_pairs_in(scope, scalars, names, is_needed) for scope in reversed(scopes)]
    return any(changes)


# --- captured-pairs ---
# If a subgraph reads the result of a node such as Reshape, the optimizer adds a Q/DQ pair between them. It takes the
# subgraph's read for an input of the If or Loop, and writes past the end of that node's inputs. This can crash the
# process, so the pair is written before any session loads the model.


def _write_captured_pairs(plan: Plan) -> None:
    if not any(map(walk.subgraphs, plan.graph.node)):
        return
    captured = {name for node in walk.nodes(plan.graph) for name in walk.captures(node)}
    _write_pairs(plan.model, lambda name, _element_type: name in captured)


def _probe_captured_pairs() -> bool:
    """Inspect the quantized graph instead of loading it, which would crash the process."""
    text = """g (float[4, 4] x) => (float[4, 4] y) { h = MatMul(x, w)  t = Transpose(h)
        m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)  y = If(c) <
        then_branch = a () => (float[4, 4] u) { u = Neg(t) },
        else_branch = b () => (float[4, 4] v) { v = Abs(t) }> }"""
    result = probing.static(probing.model(text, w=(4, 4)), op_types_to_quantize=["MatMul"])
    return any(node.op_type == "Transpose" and node.output[0] == "t" for node in result.graph.node)


CAPTURED_PAIRS = Fix(
    name="captured-pairs",
    fault="Loading a QDQ model whose subgraph reads a reshaped tensor crashes the process.",
    probe=_probe_captured_pairs,
    cure=(Step(FINISH, _write_captured_pairs),),
)


# --- propagated-pairs ---
# From opset 21 on, the optimizer marks the pairs that it adds as int8, later turns their zero points into uint8, and
# fails on the mismatch. If the model does not load, its int8 pairs are written in advance.


def _write_int8_pairs(model: ModelProto) -> bool:
    if (walk.default_opset(model) or 0) < 21:
        return False
    return _write_pairs(model, lambda _name, element_type: element_type == TensorProto.INT8)


def _probe_propagated_pairs() -> bool:
    text = """g (float[2, 8] x) => (float[4, 4] y) <int64[2] s = {4, 4}> {
        h = Sigmoid(x)  d = Dropout(h)  y = Reshape(d, s) }"""
    source = probing.model(text, 21, 10)
    result = probing.static(source, reduce_range=True)
    return probing.differs(source, result, optimize=True) or probing.lacks(result, "QuantizeLinear")


PROPAGATED_PAIRS = Fix(
    name="propagated-pairs",
    fault="An int8 QDQ model of opset 21 does not load in a default session.",
    releases=">=1.27",
    probe=_probe_propagated_pairs,
    cure=(Step(MAKE_LOADABLE, _write_int8_pairs),),
    needs=("default-session",),
)


# --- clipped-inputs ---
# The optimizer fails when it fuses a QuantizeLinear with a Clip that reads a graph input. If the model does not load,
# such a Clip is rewritten as Max and Min.


def _rewrite_clipped_inputs(model: ModelProto) -> bool:
    graph, names = model.graph, Names.of_values(model.graph)
    computed = {name for node in graph.node for name in node.output}
    return replace_own_nodes(
        graph,
        lambda node: walk.is_op(node, "Clip") and node.input[0] not in computed and any(node.input[1:]),
        lambda node: as_max_and_min(node, node.input[1:], names),
    )


def _probe_clipped_inputs() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) <float top = {6}> { c = Clip(x, , top)  y = MatMul(c, w) }"
    source = probing.model(text, w=(4, 4))
    result = probing.static(source)
    return probing.differs(source, result, optimize=True) or any(t.name == "w" for t in result.graph.initializer)


CLIPPED_INPUTS = Fix(
    name="clipped-inputs",
    fault="A quantized model with a Clip on its input does not load in a default session.",
    releases=">=1.18,<1.24",
    probe=_probe_clipped_inputs,
    cure=(Step(MAKE_LOADABLE, _rewrite_clipped_inputs),),
    needs=("default-session",),
)


# --- unfusable-scales ---
# Integer operators take one weight scale per output channel, but the optimizer fuses a layer into them whatever the
# axis of its scales is. The result then fails when it runs or, if the weight is square, is wrong. So a layer with
# scales along another axis is kept from being fused.


def _is_fused(node: NodeProto, has_quantized_output: bool) -> bool:
    """Return whether the optimizer fuses the node without checking the axis of its scales."""
    if node.op_type == "Conv":
        return has_quantized_output
    return node.op_type == "Gemm" or not has_quantized_output or release_is("<1.32")


def _is_output_axis(node: NodeProto, axis: int, rank: int) -> bool:
    return axis % rank == channel_axis(node, rank) and (node.op_type != "MatMul" or rank == 2)


def _misread_operand(node: NodeProto, pairs: Pairs) -> int | None:
    """Return the position of the input whose scales a fused kernel would misread, or None."""
    if not walk.is_op(node, "Conv", "Gemm", "MatMul") or not all(map(pairs.has_eight_bits, node.input[:2])):
        return None
    if not _is_fused(node, node.output[0] in pairs.quantized):
        return None
    left, right = (pairs.dequantizers[name] for name in node.input[:2])

    def has_scales_per_axis(source: NodeProto) -> bool:
        return math.prod(pairs.constants[source.input[2]].dims) > 1 and not walk.attribute(source, "block_size")

    weight, axis = pairs.weight(node.input[1]), walk.attribute(right, "axis", 1)
    if weight is not None and has_scales_per_axis(right) and not _is_output_axis(node, axis, len(weight.dims)):
        return 1
    # The kernels take one scale for the left operand. With a signed one, the optimizer does not fuse.
    return 0 if has_scales_per_axis(left) and pairs.constants[left.input[2]].data_type == TensorProto.UINT8 else None


def _prevent_wrong_fusions(plan: Plan) -> None:
    if plan.mode is not Mode.QDQ or not (plan.request.per_channel or plan.overrides):
        return
    pairs, slots = Pairs(plan.graph), {}
    for node in walk.nodes(plan.graph):
        if (slot := _misread_operand(node, pairs)) is not None:
            slots[node.output[0]] = slot
            plan.note("Runs in float, as no integer kernel takes scales along that axis", walk.describe(node))
    keep_unfused(plan.graph, slots)


def _probe_unfusable_scales() -> bool:
    rows_of_different_sizes = np.array([[1, -1], [9, 7]], np.float32)
    source = probing.model("g (float[8, 2] x) => (float[8, 2] y) { y = Gemm(x, w) }", w=rows_of_different_sizes)
    overrides = {"w": [{"quant_type": seams.upstream().QuantType.QInt8, "axis": 0}]}
    result = probing.static(source, reduce_range=True, extra_options={"TensorQuantOverrides": overrides})
    return probing.differs(source, result, optimize=True)


UNFUSABLE_SCALES = Fix(
    name="unfusable-scales",
    fault="With scales along another axis than the output channels, a default session gives wrong results or fails.",
    probe=_probe_unfusable_scales,
    cure=(Step(FINISH, _prevent_wrong_fusions),),
)


# --- unread-pairs ---
# From a session's second run on, onnxruntime 1.18 can write an output that nothing reads over a tensor that is still
# needed. Quantization adds nodes with such outputs, and changes which tensors share memory. So the quantized model is
# run twice, and if the results differ, the unread outputs are removed or given a reader.


# Tensors grow in proportion to the batch, so only alignment makes the memory plans of small batches differ.
_BATCH_SIZES = (1, 2, 3, 16)


def _unread_outputs(graph: GraphProto) -> list[str]:
    read = walk.read_names(graph)
    return [name for node in graph.node for name in node.output if name and name not in read]


def _unread_nodes(graph: GraphProto) -> list[NodeProto]:
    read = walk.read_names(graph)
    return [node for node in graph.node if read.isdisjoint(node.output)]


def _foldable_shapes(graph: GraphProto) -> list[tuple[NodeProto, str]]:
    """Return each Shape node that reads a dequantized tensor, with the name of the quantized tensor.

    The optimizer folds such a node into a constant, which leaves its DequantizeLinear unread.
    """
    integers = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    is_static = all(dim.dim_value for value in graph.input for dim in value.type.tensor_type.shape.dim)
    shapes = (node for node in graph.node if is_static and walk.is_op(node, "Shape"))
    return [(node, integers[node.input[0]]) for node in shapes if node.input[0] in integers]


def _remove_unread_outputs(graph: GraphProto) -> None:
    for node, integers in _foldable_shapes(graph):
        node.input[0] = integers
    while unread := {name for node in _unread_nodes(graph) for name in node.output if name}:
        remove_where(graph.node, lambda node: not unread.isdisjoint(node.output))
    # The remaining unread outputs belong to nodes that are needed, so each gets a Size and a Cast as readers. The
    # Cast's output is unread in turn, but it is an int16 scalar, and a tensor only reuses memory of its own size.
    names = Names.of_values(graph)
    for name in _unread_outputs(graph):
        size, end = names.fresh(f"{name}_size"), names.fresh(f"{name}_unread")
        graph.node.append(helper.make_node("Size", [name], [size]))
        graph.node.append(helper.make_node("Cast", [size], [end], to=TensorProto.INT16))


def _has_one_memory_plan(graph: GraphProto) -> bool:
    """Return whether a few runs cover all memory layouts: there are no subgraphs, and only the batch is dynamic."""
    has_subgraphs = any(walk.subgraphs(node) for node in graph.node)
    sizes = [dim.dim_value for value in graph.input for dim in value.type.tensor_type.shape.dim[1:]]
    return not has_subgraphs and all(sizes)


def _repeats_its_results(model: ModelProto, source: bytes | Path) -> bool:
    """Return whether a second run gives the same outputs as the first. `source` is the model's file or its bytes."""
    for level in (sessions.NONE, sessions.ALL):
        session = sessions.Session(source, Settings(level, threads=0))
        for size in _BATCH_SIZES:
            feed = probing.samples(model, 1, size)[0]
            first, second = session.run([], feed), session.run([], feed)
            if any(a.tobytes() != b.tobytes() for a, b in zip(first, second, strict=True)):
                return False
    return True


def _second_run_differs(plan: Plan) -> bool | None:
    """Return whether the quantized model's second run differs from its first, or None if that cannot be tested."""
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
    except Exception:  # Not every model runs on synthetic inputs.
        return None
    return False if _has_one_memory_plan(plan.graph) else None


def _remove_unread_outputs_if_harmful(plan: Plan) -> None:
    if not (_unread_outputs(plan.graph) or _foldable_shapes(plan.graph)):
        return
    differs = _second_run_differs(plan)
    # If the test gave no answer, edit only a model with a whole node that nothing reads. Many correct models have a
    # node with one unread output.
    if differs or (differs is None and _unread_nodes(plan.graph)):
        _remove_unread_outputs(plan.graph)


def _probe_unread_pairs() -> bool:
    text = "g (float[2, 4] x) => (float[2, 8] y) { p, unread = Split<axis = 1>(x)  y = Gemm(p, w, b) }"
    source = probing.model(text, w=(2, 8), b=(8,))
    wide = seams.upstream().QuantType.QUInt16
    result = probing.static(source, activation_type=wide, weight_type=wide, extra_options={"UseQDQContribOps": True})
    return not _repeats_its_results(result, result.SerializeToString())


UNREAD_PAIRS = Fix(
    name="unread-pairs",
    fault="A quantized model with a tensor that nothing reads can output noise from its second run on.",
    releases=">=1.18,<1.19",
    probe=_probe_unread_pairs,
    cure=(Step(FINISH, _remove_unread_outputs_if_harmful),),
)
