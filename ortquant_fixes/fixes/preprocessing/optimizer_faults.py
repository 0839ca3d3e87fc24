"""Fixes that keep onnxruntime's graph optimizer from failing on a model, or from changing its results."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper, shape_inference

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.pipeline import AFTER, BEFORE, RESCUE, Run
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.branches import has_branch_constants, hoist_branch_constants
from ortquant_fixes.graph.edit import copy_of, remove_named
from ortquant_fixes.graph.names import Names, separate_scopes
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.qdq import Pairs, keep_unfused
from ortquant_fixes.graph.weights import current_or_scratch
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.release import release_is

# --- foldable-if ---
# Some releases fail to load a model when they inline an If branch that holds a large constant. Such constants are moved
# to the main graph.


def _loads_optimized(model: ModelProto) -> bool:
    with current_or_scratch() as weights:
        return sessions.load_error(weights.stage(model), sessions.BASIC) is None


def _hoist_if_it_helps(model: ModelProto, _context: Run | Request) -> bool:
    """Move the branches' constants to the main graph, if the model loads only that way.

    Only the optimizer knows which conditions it can fold, so the model is loaded before and after.
    """
    if not has_branch_constants(model.graph) or _loads_optimized(model):
        return False
    hoisted = copy_of(model)
    hoist_branch_constants(hoisted.graph)
    fit_ir_version(hoisted)
    helps = _loads_optimized(hoisted)
    if helps:
        model.CopyFrom(hoisted)
    return helps


def _hoist_in_unoptimized(model: ModelProto, run: Run) -> ModelProto:
    hoisted = run.options["skip_optimization"] and _hoist_if_it_helps(model, run)
    return onnx.shape_inference.infer_shapes(model) if hoisted else model


def _probe_foldable_if() -> bool:
    text = """g (float[2, 16] x) => (float[2, 16] y) { y = If(c) <
        then_branch = a () => (float[2, 16] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 16] v) { v = MatMul(x, w) }> }"""
    source = probing.model(text, c=np.array(True))
    for branch in source.graph.node[0].attribute:
        branch.g.initializer.append(numpy_helper.from_array(np.ones((16, 16), np.float32), "w"))
    return probing.differs(source, probing.preprocessed(source, skip_optimization=True), optimize=True)


FOLDABLE_IF = Fix(
    name="foldable-if",
    fault="A session fails with `HasExternalDataInMemory` when it inlines an If branch that holds a large constant.",
    releases=">=1.24,<1.28",
    probe=_probe_foldable_if,
    cure=(
        Step(RESCUE, _hoist_if_it_helps),
        Step(AFTER, _hoist_in_unoptimized),
        Step(REWRITE, _hoist_if_it_helps),
    ),
    report="microsoft/onnxruntime#29071",
)


# --- folded-pad ---
# The optimizer folds a Pad with zeros into the padding of the pool after it. But a MaxPool ignores its own padding, so
# a negative border stays negative where it should become 0. Such a Pad is kept from being folded.


def _never_negative(nodes: list[NodeProto], constants: dict[str, TensorProto]) -> set[str]:
    def has_floor(clip: NodeProto) -> bool:
        lowest = constants.get(walk.operand(clip, 1))
        return bool((walk.attribute(clip, "min", -1) if lowest is None else weights.to_array(lowest).item()) >= 0)

    sources = (n for n in nodes if walk.is_op(n, "Relu", "Sigmoid", "Abs") or (walk.is_op(n, "Clip") and has_floor(n)))
    kept = {"Identity", "Cast", "Transpose", "MaxPool", "AveragePool"}
    return dataflow.downstream(nodes, (node.output[0] for node in sources), kept)


def _separate_pads_from_pools(model: ModelProto, _request: Request | None = None) -> bool:
    nodes = list(walk.nodes(model.graph))
    pads = [
        node for node in nodes if walk.is_op(node, "Pad") and walk.attribute(node, "mode", b"constant") == b"constant"
    ]
    if not pads:
        return False
    constants = Pairs(model.graph).constants
    pads = [
        pad
        for pad in pads
        if walk.operand(pad, 2) not in constants or not weights.to_array(constants[pad.input[2]]).any()
    ]
    harmless = _never_negative(nodes, constants)

    def padded(sources: Iterable[NodeProto]) -> set[str]:
        return dataflow.downstream(nodes, (pad.output[0] for pad in sources), {"Cast", "Identity"})

    at_risk = {"MaxPool": padded(pad for pad in pads if pad.input[0] not in harmless)}
    if release_is("<1.21"):  # These do not tell an AveragePool to count the padding.
        at_risk["AveragePool"] = padded(pads)
    pools = (n for n in nodes if n.op_type in at_risk and n.input[0] in at_risk[n.op_type])
    slots = {node.output[0]: 0 for node in pools if not walk.attribute(node, "count_include_pad")}
    keep_unfused(model.graph, slots)
    return bool(slots)


def _separate_pads_before_optimizing(model: ModelProto, run: Run) -> None:
    if not run.options["skip_optimization"]:
        _separate_pads_from_pools(model)


def _probe_folded_pad() -> bool:
    text = """g (float[1, 4, 4, 4] x) => (float[1, 4, 3, 3] y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        n = Neg(x)  p = Pad(n, pads)  y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(p) }"""
    source = probing.model(text)
    return probing.differs(source, probing.preprocessed(source))


FOLDED_PAD = Fix(
    name="folded-pad",
    fault="The optimizer folds a Pad with zeros into a MaxPool, whose border then turns negative.",
    releases=">=1.20,<1.32",
    probe=_probe_folded_pad,
    cure=(Step(BEFORE, _separate_pads_before_optimizing), Step(REWRITE, _separate_pads_from_pools)),
)


# --- lost-sign ---
# The optimizer propagates a DequantizeLinear across a node that only moves values, such as Transpose. If it has no zero
# point, the optimizer takes the values for unsigned. So signed integers get an explicit zero point there.


_CROSSED = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")
_SIGNED = (TensorProto.INT8, TensorProto.INT16)


def _add_zero_points(model: ModelProto, _request: Request | None = None) -> bool:
    nodes = list(walk.nodes(model.graph))
    bare = [node for node in nodes if node.op_type == "DequantizeLinear" and not walk.operand(node, 2)]
    crossing = (node.input[0] for node in nodes if bare and node.op_type in _CROSSED)
    moved = dataflow.upstream(nodes, crossing, {"Identity", "Dropout"})
    if not (bare := [node for node in bare if node.output[0] in moved]):
        return False
    inferred, names = shape_inference.infer_shapes(model).graph, Names.of_values(model.graph)
    constants = Pairs(inferred).constants
    types = walk.element_types(inferred) | {name: tensor.data_type for name, tensor in constants.items()}
    for node in bare:
        scale, element_type = constants.get(node.input[1]), types.get(node.input[0])
        if element_type in _SIGNED and scale is not None and math.prod(scale.dims) == 1:
            node.input[2:] = [names.fresh(f"{node.output[0]}_zero_point")]
            model.graph.initializer.append(helper.make_tensor(node.input[2], element_type, scale.dims, [0]))
    return False


def _add_zero_points_before_optimizing(model: ModelProto, run: Run) -> None:
    if not run.options["skip_optimization"]:
        _add_zero_points(model)


def _probe_lost_sign() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) <float scale = {0.1}> {
        f = DequantizeLinear(stored, scale)  w = Transpose(f)  y = MatMul(x, w) }"""
    source = probing.model(text, stored=np.arange(-8, 8, dtype=np.int8).reshape(4, 4))
    return probing.differs(source, probing.preprocessed(source))


LOST_SIGN = Fix(
    name="lost-sign",
    fault="The optimizer turns the negative values of an int8 tensor without a zero point into 0.",
    releases=">=1.16,<1.28",
    probe=_probe_lost_sign,
    cure=(Step(BEFORE, _add_zero_points_before_optimizing), Step(REWRITE, _add_zero_points)),
)


# --- shadowed-names ---
# The optimizer confuses tensors of different graphs that have the same name, in two ways. It gives the float16 Casts
# that it adds to a subgraph names that an outer graph has; those are renamed. And it keeps the shape annotation of a
# tensor that it removes from one If branch, while the other branch may have a different tensor of that name; that
# annotation is removed.


_CAST_PREFIXES = ("InsertedPrecisionFreeCast_", "InsertedCast_")


def _shadows_a_cast(graph: GraphProto) -> bool:
    outer = {name for node in graph.node for name in node.output if name.startswith(_CAST_PREFIXES)}
    subgraphs = [subgraph for node in graph.node for subgraph in walk.subgraphs(node)]
    inner = (name for subgraph in subgraphs for node in walk.nodes(subgraph) for name in node.output)
    return not outer.isdisjoint(inner) or any(map(_shadows_a_cast, subgraphs))


def _drop_stale_shapes(graph: GraphProto) -> None:
    """Remove each annotation whose tensor is gone, if another graph has a tensor of that name and another type."""
    types: dict[str, list[TypeProto | None]] = {}
    for scope in walk.graphs(graph):
        annotations = walk.value_infos(scope)
        for name in walk.defined_names(scope):
            types.setdefault(name, []).append(annotations[name].type if name in annotations else None)

    def visit(scope: GraphProto, outer: set[str]) -> None:
        visible = outer | walk.defined_names(scope)
        gone = (value for value in scope.value_info if value.name not in visible)
        stale = {value.name for value in gone if any(kind != value.type for kind in types.get(value.name, ()))}
        remove_named(scope.value_info, stale)
        for node in scope.node:
            for subgraph in walk.subgraphs(node):
                visit(subgraph, visible)

    visit(graph, set())


def _resolve_shadowed_names(model: ModelProto, _run: Run) -> ModelProto:
    if any(map(walk.subgraphs, model.graph.node)):
        _drop_stale_shapes(model.graph)
    if _shadows_a_cast(model.graph):
        separate_scopes(model.graph)
    return model


def _probe_shadowed_names() -> bool:
    text = """g (float16[2, 4] x) => (float16[2, 4] y) {
        h = MatMul(x, w)  m = ReduceMax<keepdims = 0>(x)  c = Greater(m, zero)  y = If(c) <
        then_branch = a () => (float16[2, 4] u) { u = MatMul(h, w) },
        else_branch = b () => (float16[2, 4] v) { v = Neg(h) }> }"""
    source = probing.model(text, w=np.eye(4, dtype=np.float16), zero=np.zeros((), np.float16))
    return probing.differs(source, probing.preprocessed(source))


SHADOWED_NAMES = Fix(
    name="shadowed-names",
    fault="Preprocessing a model with subgraphs gives a float16 Cast a name that is in use, or keeps stale shapes in "
    "If branches.",
    releases=">=1.16",
    probe=_probe_shadowed_names,
    cure=(Step(AFTER, _resolve_shadowed_names),),
)
