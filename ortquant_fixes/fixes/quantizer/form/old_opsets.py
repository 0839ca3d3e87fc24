"""A model is upgraded when its opset is too old for the nodes that get written into it."""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.fixes.hosts.search_hooks import KEPT_OPSET
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.opsets import upgraded
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is

# The first opset that has Q/DQ nodes, and the first whose Q/DQ nodes take an axis, float16 and float8.
_QUANTIZATION, _PER_AXIS, _FLOAT16, _FLOAT8 = 10, 13, 19, 19
_BASE = 11  # What upstream upgrades an older model to.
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
    if request.weight_type == TensorProto.FLOAT8E4M3FN:
        return max(opset, _FLOAT8)
    needed = opset if opset >= _QUANTIZATION else _BASE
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


def _upgrade(model: ModelProto, request: Request) -> bool:
    opset = walk.default_opset(model) or _BASE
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
    upstream_upgrades = needed == _BASE or request.weight_type == TensorProto.FLOAT8E4M3FN
    if upstream_upgrades and release_is("<1.23") and _operations(result) == _operations(model):
        return False  # These releases just change the number, which is right when no node changes.
    model.CopyFrom(result)
    return True


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", opset=11, w=(4, 4))
    return probing.differs(source, probing.static(source, per_channel=True))


OLD_OPSETS = Fix(
    name="old-opsets",
    fault="Per-channel and float16 nodes are written into an opset that does not have them.",
    probe=_probe,
    cure=(Step(REWRITE, _upgrade), KEPT_OPSET),
)
