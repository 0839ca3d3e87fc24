"""onnx's inference stops at an operator that it has no schema for, and the quantizer skips what has no type."""

from __future__ import annotations

from onnx import ModelProto, helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.fixes.hosts.shape_loop import infer_what_is_known
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_named
from ortquant_fixes.graph.types import FLOAT_TYPES, is_typed
from ortquant_fixes.patching.fix import Fix, Step


def _needed(model: ModelProto, request: Request) -> set[str]:
    """The tensors whose type the quantizer will ask for."""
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
    missing = _needed(model, request) - typed - {""}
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


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { a = com.microsoft.Gelu(x)  b = MatMul(a, w)  y = Tanh(b) }"
    return probing.lacks(probing.dynamic(probing.model(text, w=(4, 4))), "MatMulInteger")


UNTYPED_TENSORS = Fix(
    name="untyped-tensors",
    fault="After a fused or custom operator tensors have no type, so the quantizer skips them or crashes.",
    probe=_probe,
    cure=(Step(REWRITE, _add_types),),
    needs=("shape-fallback",),
    report="huggingface/sentence-transformers#2598",
)
