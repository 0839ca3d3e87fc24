"""Fixes for `qnn_preprocess_model`, which fuses nodes and transposes inputs for Qualcomm's QNN provider."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import tool_seams
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import rename_values
from ortquant_fixes.graph.types import Dim, dims_of
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change

ONE_LAYER = "g (float[2, 32] x) => (float[2, 32] y) { y = MatMul(x, w) }"


def preprocessed(source: ModelProto, as_file: bool = True, **options: Any) -> ModelProto:
    """Run the tool for a probe and return its result, or the source if the tool changed nothing and wrote no file."""
    with probing.saved(source) as (path, output):
        tool = importlib.import_module(tool_seams.QNN).qnn_preprocess_model
        return onnx.load(output if tool(path if as_file else source, output, **options) else path)


class _PendingFusion:
    """The nodes that one call of a fusion's `fuse` wants to remove and add.

    Create it before that call. `fuse` only appends to two lists, so its work can be undone until the lists are applied.
    """

    def __init__(self, fusion: Any) -> None:
        self._fusion, self._old, self._new = fusion, len(fusion.nodes_to_remove), len(fusion.nodes_to_add)

    @property
    def removed(self) -> list[NodeProto]:
        return list(self._fusion.nodes_to_remove[self._old :])

    @property
    def added(self) -> list[NodeProto]:
        return list(self._fusion.nodes_to_add[self._new :])

    def withdraw(self) -> None:
        """Cancel this fusion, and keep those that were found before it."""
        del self._fusion.nodes_to_remove[self._old :], self._fusion.nodes_to_add[self._new :]


# --- qnn-callers-model ---
# Upstream edits the caller's ModelProto, or strips its weights while it saves a temporary file. So it gets a copy.


def _preprocess_a_copy(proceed: Any, model_input: Any, *args: Any, **kwargs: Any) -> Any:
    return proceed(copy_of(model_input) if isinstance(model_input, ModelProto) else model_input, *args, **kwargs)


def _probe_callers_model() -> bool:
    source = probing.model(ONE_LAYER, w=(32, 32))
    preprocessed(given := copy_of(source), as_file=False)
    return given != source


QNN_CALLERS_MODEL = Fix(
    name="qnn-callers-model",
    fault="`qnn_preprocess_model` edits the caller's ModelProto, and from 1.24 on empties its weights.",
    releases=">=1.18,!=1.23.*",
    probe=_probe_callers_model,
    cure=(Patch(tool_seams.late(tool_seams.QNN, "qnn_preprocess_model", "model_input"), _preprocess_a_copy),),
)


# --- qnn-metadata ---
# Upstream's optimization step crashes on a model with any metadata, so the metadata is removed for that step.


def _metadata(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _optimize_without_metadata(proceed: Any, model: ModelProto, *args: Any, **kwargs: Any) -> Any:
    """Run upstream's optimization without the metadata, then put that back on the source and the result."""
    metadata = _metadata(model)
    model.ClearField("metadata_props")
    try:
        result = proceed(model, *args, **kwargs)
    finally:
        helper.set_model_props(model, metadata)
    helper.set_model_props(result, _metadata(result) | metadata)
    return result


def _probe_metadata() -> bool:
    source = probing.model(ONE_LAYER, w=(32, 32))
    helper.set_model_props(source, {"labels": "cat, dog"})
    return "labels" not in _metadata(preprocessed(source))


QNN_METADATA = Fix(
    name="qnn-metadata",
    fault="`qnn_preprocess_model` crashes on a model with `metadata_props`.",
    releases=">=1.24",
    probe=_probe_metadata,
    cure=(
        Patch(tool_seams.late(tool_seams.QNN, "save_and_reload_optimize_model", "model"), _optimize_without_metadata),
    ),
)


# --- qnn-layer-norm ---
# Nodes are fused into a LayerNormalization only if they normalize the last axis, and have a gain and a bias of that
# axis's length. Upstream checks neither.


def _reduced_axes(fusion: Any, mean: NodeProto) -> list[int]:
    """Return the axes of a ReduceMean, or an empty list if it reduces all axes or computes them at run time."""
    if not (name := walk.operand(mean, 1)):
        return list(walk.attribute(mean, "axes", []))
    maker = next((node for node in fusion.model.nodes() if walk.is_op(node, "Constant") and name in node.output), None)
    tensor = fusion.model.get_initializer(name) if maker is None else constant_tensor(maker)
    return [] if tensor is None else list(weights.to_array(tensor).ravel())


def _inferred_dims(fusion: Any, name: str) -> list[Dim] | None:
    """Return a tensor's shape, or None if it is unknown. Older releases infer no shapes before they fuse."""
    if "_ortquant_types" not in vars(fusion):
        inferred = onnx.shape_inference.infer_shapes(weights.outline(fusion.model.model, "elsewhere"))
        fusion._ortquant_types = walk.value_infos(inferred.graph)
    return dims_of(fusion._ortquant_types[name].type) if name in fusion._ortquant_types else None


def _is_layer_norm(fusion: Any, removed: list[NodeProto], fused: NodeProto) -> bool:
    """Tell whether the fused node computes the same as the nodes that it would replace."""
    gain, bias = (fusion.model.get_constant_value(name).size for name in fused.input[1:])
    dims = _inferred_dims(fusion, fused.input[0])
    width = dims[-1] if dims and isinstance(dims[-1], int) else max(gain, 2)
    last = [[-1], [len(dims) - 1]] if dims else [[-1]]
    means = (node for node in removed if node.op_type == "ReduceMean")
    return gain == bias == width and all(
        walk.attribute(m, "keepdims", 1) and _reduced_axes(fusion, m) in last for m in means
    )


def _fuse_last_axis_only(proceed: Any, fusion: Any, *args: Any, **kwargs: Any) -> None:
    pending = _PendingFusion(fusion)
    proceed(fusion, *args, **kwargs)
    if pending.added and not _is_layer_norm(fusion, pending.removed, pending.added[0]):
        log_change(QNN_LAYER_NORM, [walk.describe(pending.removed[0])])
        pending.withdraw()


def _probe_layer_norm() -> bool:
    text = """g (float[2, 4, 8] x) => (float[2, 4, 8] y) <float two = {2}, float tiny = {0.00001}> {
        mean = ReduceMean<axes = [1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
        spread = ReduceMean<axes = [1]>(squares)  safe = Add(spread, tiny)  root = Sqrt(safe)
        unit = Div(centred, root)  scaled = Mul(unit, gain)  y = Add(scaled, bias) }"""
    source = probing.model(text, gain=(8,), bias=np.full(8, 0.1, np.float32))
    return probing.differs(source, preprocessed(source, fuse_layernorm=True))


QNN_LAYER_NORM = Fix(
    name="qnn-layer-norm",
    fault="`qnn_preprocess_model` fuses a normalization over other axes into a LayerNormalization over the last axis.",
    probe=_probe_layer_norm,
    cure=(Patch(tool_seams.FUSE_LAYER_NORM, _fuse_last_axis_only),),
)


# --- qnn-near-misses ---
# Nodes that match only part of a fusion's pattern are left as they are. Upstream crashes where the graph ends before
# the pattern does, or where a dimension is symbolic. It also removes tensors that a graph output or a subgraph still
# needs.


def _fuse_whole_matches_only(proceed: Any, fusion: Any, *args: Any, **kwargs: Any) -> None:
    """Run a fusion, and cancel it if it crashes or would remove a tensor that is still needed."""
    pending = _PendingFusion(fusion)
    try:
        proceed(fusion, *args, **kwargs)
    except (KeyError, TypeError, ValueError):
        # Upstream met a tensor that no node reads, a symbolic dimension, or an array where it expects a scalar.
        pending.withdraw()
        return
    lost = _outputs(pending.removed) - _outputs(pending.added)
    if lost and not lost.isdisjoint(walk.observed_names(fusion.model.graph())):
        log_change(QNN_NEAR_MISSES, [walk.describe(pending.removed[0])])
        pending.withdraw()


def _outputs(nodes: list[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output[:]}


def _apply_keeping_constants(proceed: Any, fusion: Any) -> Any:
    """Apply the fusions, and restore the constants that only subgraphs read, which upstream removes as unused."""
    graph = fusion.model.graph()
    captured = {name for node in graph.node for name in walk.captures(node)}
    tensors = [tensor for tensor in graph.initializer if tensor.name in captured]
    inputs = [value for value in graph.input if value.name in captured]
    constants = [node for node in graph.node if walk.is_op(node, "Constant") and node.output[0] in captured]
    result = proceed(fusion)
    if lost := captured and captured - walk.defined_names(graph):
        graph.initializer.extend(tensor for tensor in tensors if tensor.name in lost)
        graph.input.extend(value for value in inputs if value.name in lost)
        for node in (node for node in constants if node.output[0] in lost):
            graph.node.insert(0, node)
        log_change(QNN_NEAR_MISSES, (f"tensor {name!r}" for name in sorted(lost)))
    return result


def _probe_near_misses() -> bool:
    text = """g (float[2, 8] x) => (float[2, 8] y, float[2, 8] e)
        <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half) }"""
    source = probing.model(text)
    return probing.differs(source, preprocessed(source))


QNN_NEAR_MISSES = Fix(
    name="qnn-near-misses",
    fault=(
        "A QNN fusion crashes on a partial match of its pattern, or removes a tensor that an output or a subgraph "
        "needs."
    ),
    probe=_probe_near_misses,
    cure=(
        Patch(tool_seams.FUSE_LAYER_NORM, _fuse_whole_matches_only),
        Patch(tool_seams.late(tool_seams.GELU, "FusionGelu.fuse"), _fuse_whole_matches_only),
        Patch(tool_seams.late(tool_seams.LP_NORM, "FusionLpNormalization.fuse"), _fuse_whole_matches_only),
        Patch(
            tool_seams.late(tool_seams.SPACE_TO_DEPTH, "FusionSpaceToDepth.fuse"), _fuse_whole_matches_only, ">=1.23"
        ),
        Patch(tool_seams.late(tool_seams.FUSION, "Fusion.apply"), _apply_keeping_constants),
    ),
)


# --- qnn-channel-last ---
# When an input or output becomes channel-last, upstream adds a Transpose and redirects the nodes of the main graph to
# the channel-first tensor. Subgraphs that read the tensor must be redirected too.


def _redirect_subgraphs(proceed: Any, model: ModelProto, *args: Any, **kwargs: Any) -> None:
    graph, count = model.graph, len(model.graph.node)
    proceed(model, *args, **kwargs)
    inputs, channels_first = {value.name for value in graph.input}, {}
    for transpose in graph.node[count:]:
        (source,), (result,) = transpose.input, transpose.output
        channels_first.update({source: result} if source in inputs else {result: source})
    for node in graph.node:
        for subgraph in walk.subgraphs(node):
            if read := {name: channels_first[name] for name in walk.graph_captures(subgraph) if name in channels_first}:
                rename_values(subgraph, lambda name, read=read: read.get(name, name))  # type: ignore[misc]
                log_change(QNN_CHANNEL_LAST, [walk.describe(node)])


def _probe_channel_last() -> bool:
    text = """g (float[1, 2, 2] x) => (float[1, 2, 2] y) { top = ReduceMax<keepdims = 0>(x)  c = Equal(top, top)
        y = If(c) <then_branch = a () => (float[1, 2, 2] p) { p = Neg(x) },
                   else_branch = b () => (float[1, 2, 2] q) { q = Abs(x) }> }"""
    source = probing.model(text)
    result, x = preprocessed(source, inputs_to_make_channel_last=["x"]), probing.samples(source)[0]["x"]
    return bool((probing.run(result, {"x": x.transpose(0, 2, 1).copy()})[0] != -x).any())


QNN_CHANNEL_LAST = Fix(
    name="qnn-channel-last",
    fault="`qnn_preprocess_model` makes an input or output channel-last, but subgraphs still read it as channel-first.",
    probe=_probe_channel_last,
    cure=(Patch(tool_seams.late(tool_seams.QNN, "update_io_to_channel_last", "model"), _redirect_subgraphs),),
)
