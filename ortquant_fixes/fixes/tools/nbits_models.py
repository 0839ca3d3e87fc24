"""Fixes for the model around the 4-bit weights: its IR version, its opset, its domains and how it is loaded."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, TensorProto, helper

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import nbits, tool_seams
from ortquant_fixes.fixes.tools.nbits import NBitsRequest
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.graph.opsets import admit_new_types, fit_ir_version, upgraded
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import load_with_data

# --- nbits-ir-version ---
# The IR version is raised where the result needs it: for initializers that are not listed as inputs, and for 4-bit
# types.


def _raise_ir_version(proceed: Any, quantizer: Any) -> None:
    proceed(quantizer)
    model = NBitsRequest(quantizer).model
    if fit_ir_version(model) | admit_new_types(model):
        log_change(NBITS_IR_VERSION, ["the IR version"])


def _probe_ir_version() -> bool:
    source = probing.model(nbits.ONE_LAYER, 8, 3, w=(32, 32))
    source.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, (32, 32)))
    return nbits.is_invalid(nbits.quantized(source))


NBITS_IR_VERSION = Fix(
    name="nbits-ir-version",
    fault="The 4-bit quantizers leave the IR version too old for their new initializers.",
    probe=_probe_ir_version,
    cure=tool_seams.around_process(_raise_ir_version),
)


# --- nbits-opset ---
# 4-bit tensors need opset 21. Upstream only changes the opset's number, so the nodes are converted here first.

_OPSET, _IR_VERSION = 21, 10


def _operations(model: ModelProto) -> list[object]:
    """Return a summary of the nodes, to compare before and after the opset conversion.

    The axis of a Softmax is left out: if the converter adds no nodes around it, it still works on the last axis.
    """
    found: list[object] = []
    for node in walk.nodes(model.graph):
        is_settled = walk.is_op(node, "Softmax", "LogSoftmax", "Constant") or walk.subgraphs(node)
        attributes = () if is_settled else sorted((a.name, a.i, a.s, a.ints[:]) for a in node.attribute)
        found.append((node.op_type, node.input[:], attributes))
    return found


def _adopt_converted_nodes(model: ModelProto, converted: ModelProto) -> None:
    """Copy the converted nodes into the model. It keeps its own weights, which the converter never got."""
    graph, known = model.graph, {tensor.name for tensor in model.graph.initializer}
    set_nodes(graph, converted.graph.node)
    graph.initializer.extend(tensor for tensor in converted.graph.initializer if tensor.name not in known)
    graph.ClearField("sparse_initializer")
    for field in ("functions", "opset_import"):
        model.ClearField(field)
        getattr(model, field).extend(getattr(converted, field))
    if model.ir_version < 4:  # From version 4 on, an initializer that is listed as an input can be overridden.
        remove_where(graph.input, lambda value: value.name in known)
    model.ir_version = max(model.ir_version, _IR_VERSION)


def _convert_nodes(model: ModelProto) -> None:
    """Convert the model to opset 21 if any node needs it. Otherwise it stays as it is, to keep upstream's bytes."""
    light = weights.outline(model, "elsewhere")
    sort_nodes(light.graph)
    before = _operations(light)
    try:
        converted = upgraded(light, _OPSET)
    except OrtQuantError as error:
        warn(f"{error} Only the opset's number is changed, so check that the result loads.")
        return
    if _operations(converted) != before:
        _adopt_converted_nodes(model, converted)
        log_change(NBITS_OPSET, ["the opsets"])


def _upgrade_opset(proceed: Any, quantizer: Any) -> None:
    request = NBitsRequest(quantizer)
    writes_int4 = request.has_own_blocks and (request.is_qdq or "Gather" in request.op_types)
    if writes_int4 and (walk.default_opset(request.model) or _OPSET) < _OPSET:
        _convert_nodes(request.model)
    proceed(quantizer)


def _probe_opset() -> bool:
    text = "g (float[4, 32] x) => (float[4, 1] y) { h = MatMul(x, w)  y = ReduceMean<axes = [1]>(h) }"
    return release_is(">=1.19") and nbits.is_invalid(nbits.as_qdq(probing.model(text, w=(32, 32))))


NBITS_OPSET = Fix(
    name="nbits-opset",
    fault="For 4-bit embedding tables and the QDQ format, the opset is set to 21 without converting the nodes.",
    releases=">=1.19",
    probe=_probe_opset,
    cure=(Patch(tool_seams.NBITS_PROCESS, _upgrade_opset),),
)


# --- nbits-subgraph-domains ---
# Upstream rebuilds each node that has subgraphs, such as BeamSearch, without its domain. The domain is put back.


def _restore_domains(proceed: Any, quantizer: Any) -> None:
    request = NBitsRequest(quantizer)
    owners = (node for node in walk.nodes(request.model.graph) if node.domain and walk.subgraphs(node))
    domains = {(node.op_type, *node.output): node.domain for node in owners}
    proceed(quantizer)
    for node in walk.nodes(request.model.graph) if domains else ():
        if not node.domain and (domain := domains.get((node.op_type, *node.output))):
            node.domain = domain
            log_change(NBITS_SUBGRAPH_DOMAINS, [walk.describe(node)])


def _probe_subgraph_domains() -> bool:
    source = probing.model("g (float[1] x) => (float[1] y) { y = com.microsoft.BeamSearch(x) }")
    source.graph.node[0].attribute.append(helper.make_attribute("decoder", helper.make_graph([], "decoder", [], [])))
    return not nbits.quantized(source).graph.node[0].domain


NBITS_SUBGRAPH_DOMAINS = Fix(
    name="nbits-subgraph-domains",
    fault="The 4-bit quantizers drop the domain of a node with subgraphs, such as BeamSearch.",
    probe=_probe_subgraph_domains,
    cure=tool_seams.around_process(_restore_domains),
)


# --- nbits-model-files ---
# The model may be given as any kind of path, and each algorithm works on the model that the constructor loaded.
# Upstream's RTN, k_quant and GPTQ load the file again, without its external data, and import `transformers` if a
# config.json lies beside it. Loading it again would also undo the rewrites of the other fixes.


def _accept_any_path(proceed: Any, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    source = os.fspath(model) if isinstance(model, os.PathLike) else model
    try:
        proceed(quantizer, source, *args, **kwargs)
    except onnx.checker.ValidationError:  # Newer releases of onnx refuse external data behind a symbolic link.
        if not isinstance(source, str):
            raise
        proceed(quantizer, load_with_data(source), *args, **kwargs)


def _needs_a_file(request: NBitsRequest) -> bool:
    """Tell whether this is GPTQ, which runs the model, on a model so large that a session needs it as a file."""
    sizes = (weights.byte_size(tensor) for tensor, _ in walk.tensors(request.model))
    return request.algorithm == "GPTQ" and sum(sizes) > saving.MOST_FILE_BYTES


def _use_loaded_model(proceed: Any, quantizer: Any) -> None:
    request, path = NBitsRequest(quantizer), getattr(quantizer, "model_path", None)
    if not request.is_like_rtn or path is None:
        proceed(quantizer)
        return
    with weights.scratch() as store:
        quantizer.model_path = str(store.stage(store.set_aside(request.model))) if _needs_a_file(request) else None
        try:
            proceed(quantizer)
        finally:
            quantizer.model_path = path


def _probe_model_files() -> bool:
    with probing.saved(probing.model(nbits.ONE_LAYER, w=(32, 32))) as (path, _):
        return probing.lacks(nbits.quantized(Path(path)), "MatMulNBits")


NBITS_MODEL_FILES = Fix(
    name="nbits-model-files",
    fault="The 4-bit quantizer fails on a `Path`, and RTN loads the file again without its external data.",
    probe=_probe_model_files,
    cure=(
        Patch(tool_seams.late(tool_seams.NBITS, f"{tool_seams.NBITS_CLASS}.__init__", "model"), _accept_any_path),
        Patch(tool_seams.NBITS_PROCESS, _use_loaded_model),
    ),
)
