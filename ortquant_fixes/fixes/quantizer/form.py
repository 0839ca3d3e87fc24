"""Fixes for the form of a model: its opset imports, IR version, tensor types, inputs and outputs."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto, TensorProto, helper

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.fixes.hosts.search_hooks import KEPT_OPSET
from ortquant_fixes.fixes.hosts.shape_loop import infer_what_is_known
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of, remove_named, remove_where
from ortquant_fixes.graph.opsets import admit_new_types, fit_ir_version, upgraded
from ortquant_fixes.graph.types import FLOAT_TYPES, is_typed
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

# --- opset-imports ---
# The quantizer needs the default domain to be imported exactly once, so the imports are rewritten to that form.


_ANY_OPSET = 13


def _import_default_domain_once(model: ModelProto, _request: Request) -> bool:
    imports = [entry for entry in model.opset_import if entry.domain in walk.DEFAULT_DOMAINS]
    versions = {entry.version for entry in imports}
    if len(imports) == 1 or len(versions) > 1:
        return False
    remove_where(model.opset_import, lambda entry: entry.domain in walk.DEFAULT_DOMAINS)
    model.opset_import.append(helper.make_opsetid("", max(versions, default=_ANY_OPSET)))
    return False


def _probe_opset_imports() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    source.opset_import.append(source.opset_import[0])
    return probing.differs(source, probing.dynamic(source))


OPSET_IMPORTS = Fix(
    name="opset-imports",
    fault="A model that imports the default domain twice, or not at all, is refused.",
    probe=_probe_opset_imports,
    cure=(Step(REWRITE, _import_default_domain_once),),
    report="microsoft/onnxruntime#15563",
)


# --- old-opsets ---
# A model is upgraded if its opset is too old for the nodes that quantization will add to it.


# The first opset that has Q/DQ nodes, and the first whose Q/DQ nodes take an axis, float16 and float8.
_QUANTIZATION, _PER_AXIS, _FLOAT16, _FLOAT8 = 10, 13, 19, 19
_BASE_OPSET = 11  # What upstream upgrades an older model to.
_DENSE = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def _quantizes_float16(model: ModelProto, request: Request) -> bool:
    float16 = {name for name, kind in walk.element_types(model.graph).items() if kind == TensorProto.FLOAT16}
    is_forced = request.extra.get("ForceQuantizeNoInputCheck") or request.extra.get("TensorQuantOverrides")
    nodes = (node for node in request.wanted_nodes(model) if is_forced or not request.only_follows(node))
    return any(name in float16 for node in nodes for name in (*node.input[:], *node.output[:]))


def _has_scales_per_axis(model: ModelProto, request: Request) -> bool:
    overrides = request.extra.get("TensorQuantOverrides") or {}
    if any("axis" in entry for entries in overrides.values() for entry in entries):
        return True
    matrices = {tensor.name for tensor in walk.initializers(model.graph) if len(tensor.dims) > 1}
    dense = (node for node in request.wanted_nodes(model) if node.op_type in _DENSE)
    return request.per_channel and any(not matrices.isdisjoint(node.input[:2]) for node in dense)


def _needed_opset(model: ModelProto, request: Request, opset: int) -> int:
    """Return the lowest opset, from the model's own upward, that supports the nodes that quantization will add."""
    if request.weight_type == TensorProto.FLOAT8E4M3FN:
        return max(opset, _FLOAT8)
    needed = opset if opset >= _QUANTIZATION else _BASE_OPSET
    if request.mode is not Mode.QDQ or opset >= _FLOAT16:
        return needed
    is_contrib = request.writes_contrib_operators  # The Q/DQ nodes of com.microsoft take all this at any opset.
    if not is_contrib and _quantizes_float16(model, request):
        return _FLOAT16
    if needed >= _PER_AXIS or (is_contrib and release_is(">=1.20.1")):
        return needed
    return _PER_AXIS if _has_scales_per_axis(model, request) else needed


def _operations(model: ModelProto) -> list[object]:
    return [
        (node.op_type, node.input[:], sorted(a.name for a in node.attribute[:])) for node in walk.nodes(model.graph)
    ]


def _upgrade_opset(model: ModelProto, request: Request) -> bool:
    opset = walk.default_opset(model) or _BASE_OPSET
    needed = _needed_opset(model, request, opset)
    if needed == opset:
        return False
    try:
        result = upgraded(copy_of(model), needed)
    except OrtQuantError as error:
        if needed != _PER_AXIS or opset < _QUANTIZATION:
            raise
        warn(str(error))  # The weights then get one scale each.
        return False
    upstream_upgrades = needed == _BASE_OPSET or request.weight_type == TensorProto.FLOAT8E4M3FN
    if upstream_upgrades and release_is("<1.23") and _operations(result) == _operations(model):
        return False  # These releases just change the number, which is right when no node changes.
    model.CopyFrom(result)
    return True


def _probe_old_opsets() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", opset=11, w=(4, 4))
    return probing.differs(source, probing.static(source, per_channel=True))


OLD_OPSETS = Fix(
    name="old-opsets",
    fault="Per-channel and float16 Q/DQ nodes are written into a model whose opset does not support them.",
    probe=_probe_old_opsets,
    cure=(Step(REWRITE, _upgrade_opset), KEPT_OPSET),
)


# --- untyped-tensors ---
# onnx's shape inference stops at an operator that it has no schema for, and the quantizer skips tensors without a type.
# The missing types are taken from onnxruntime's symbolic shape inference.


def _tensors_needing_types(model: ModelProto, request: Request) -> set[str]:
    """Return the names of the tensors whose type the quantizer will look up."""
    nodes = list(request.wanted_nodes(model))
    if request.mode is not Mode.DYNAMIC:
        if request.mode is Mode.OPERATORS or not request.extra.get("ForceQuantizeNoInputCheck"):
            # These are quantized only after another node is, and that node asks for the types.
            nodes = [node for node in nodes if not request.only_follows(node)]
        # QAttention gives floats, so its output needs no scale.
        scaled = [node for node in nodes if request.mode is not Mode.OPERATORS or node.op_type != "Attention"]
        return {name for node in nodes for name in node.input[:]} | {name for node in scaled for name in node.output[:]}
    names = {node.input[0] for node in nodes if node.op_type in ("Conv", "LSTM")}
    if "DefaultTensorType" not in request.extra:
        names.update(node.output[0] for node in nodes if node.op_type in ("MatMul", "Gemm", "Conv"))
    return names


def _add_types(model: ModelProto, request: Request) -> bool:
    scopes = list(walk.graphs(model.graph))
    typed = {name for scope in scopes for name, value in walk.value_infos(scope).items() if is_typed(value.type)}
    typed.update(tensor.name for tensor in walk.initializers(model.graph))
    missing = _tensors_needing_types(model, request) - typed - {""}
    if not missing:
        return False
    inferred = infer_what_is_known(seams.upstream("tools.symbolic_shape_infer").SymbolicShapeInference, model)
    found = {name: kind for name, kind in walk.element_types(inferred.graph).items() if name not in typed}
    if not any(found.get(name) in FLOAT_TYPES for name in missing):
        return False
    for scope in scopes:
        made = [name for node in scope.node for name in node.output[:] if name in found]
        remove_named(scope.value_info, found)
        scope.value_info.extend(helper.make_tensor_value_info(name, found[name], None) for name in made)
    return True


def _probe_untyped_tensors() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { a = com.microsoft.Gelu(x)  b = MatMul(a, w)  y = Tanh(b) }"
    return probing.lacks(probing.dynamic(probing.model(text, w=(4, 4))), "MatMulInteger")


UNTYPED_TENSORS = Fix(
    name="untyped-tensors",
    fault="After a fused or custom operator tensors have no type, so the quantizer skips them or crashes.",
    probe=_probe_untyped_tensors,
    cure=(Step(REWRITE, _add_types),),
    needs=("shape-fallback",),
    report="huggingface/sentence-transformers#2598",
)


# --- passed-inputs ---
# Quantizing a graph input that is also a graph output would define that tensor twice. So such outputs are hidden from
# the quantizer while it runs.


def _hide_passed_inputs(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    graph = quantizer.model.graph()
    inputs = quantizer.model.get_non_initializer_inputs()
    hidden = [(index, copy_of(value)) for index, value in enumerate(graph.output) if value.name in inputs]
    log_change(PASSED_INPUTS, (f"output {value.name!r}" for _, value in hidden))
    for index, _ in reversed(hidden):
        del graph.output[index]
    try:
        return proceed(quantizer, *args, **kwargs)
    finally:
        for index, value in hidden:
            graph.output.insert(index, value)


def _probe_passed_inputs() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y, float[2, 4] x) { y = MatMul(x, w) }", w=(4, 4))
    return probing.differs(source, probing.static(source))


PASSED_INPUTS = Fix(
    name="passed-inputs",
    fault="An input that is also an output makes the QDQ model invalid.",
    probe=_probe_passed_inputs,
    cure=(Patch(seams.qdq("quantize_model"), _hide_passed_inputs),),
)


# --- missing-kernels ---
# Release 1.23 has no kernel for the QuantizeLinear of opset 23, so the equivalent nodes of com.microsoft are used.


_CONTRIB_DOMAIN = "com.microsoft"


def _use_contrib_operators(plan: Plan) -> None:
    if (walk.default_opset(plan.model) or 0) < 23:
        return
    nodes = [node for node in walk.nodes(plan.graph) if walk.is_op(node, "QuantizeLinear", "DequantizeLinear")]
    # Those of com.microsoft take neither blocks nor float8.
    nodes = [node for node in nodes if all(attribute.name == "axis" for attribute in node.attribute)]
    if not any(node.op_type == "QuantizeLinear" for node in nodes):
        return
    for node in nodes:
        node.domain = _CONTRIB_DOMAIN
    if all(entry.domain != _CONTRIB_DOMAIN for entry in plan.model.opset_import):
        plan.model.opset_import.append(helper.make_opsetid(_CONTRIB_DOMAIN, 1))
    plan.note(
        f"The Q/DQ nodes are those of {_CONTRIB_DOMAIN}, as this onnxruntime cannot run the standard ones of opset 23",
        "for another runtime, export at opset 22 or upgrade onnxruntime",
    )


def _probe_missing_kernels() -> bool:
    if release_is("<1.23"):  # These do not run the float model either.
        return False
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", 23, 10, w=(4, 4))
    result = probing.static(source)
    return probing.differs(source, result) or probing.lacks(result, "QuantizeLinear")


MISSING_KERNELS = Fix(
    name="missing-kernels",
    fault="A statically quantized model of opset 23 does not load, as the release lacks its QuantizeLinear.",
    releases=">=1.23,<1.24",
    probe=_probe_missing_kernels,
    cure=(Step(FINISH, _use_contrib_operators),),
)


# --- ir-version ---
# The model's IR version is raised as far as the new initializers and their types require.


def _raise_ir_version(plan: Plan) -> None:
    fit_ir_version(plan.model)
    admit_new_types(plan.model)


def _probe_ir_version() -> bool:
    text = "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { y = MatMul(x, w) }"
    source = probing.model(text, opset=11, ir_version=3, w=(4, 4))
    return probing.differs(source, probing.static(source))


IR_VERSION = Fix(
    name="ir-version",
    fault="The IR version stays too old for the new initializers, or for their float8 or 4-bit types.",
    probe=_probe_ir_version,
    cure=(Step(FINISH, _raise_ir_version),),
)
