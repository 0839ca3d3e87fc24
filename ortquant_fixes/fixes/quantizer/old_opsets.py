"""A model is upgraded when its opset is too old for the nodes that get written into it."""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import FOLLOWERS, Mode, Request
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES, release_is
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.opsets import upgraded
from ortquant_fixes.patching.fix import Fix, Kind, Step

_QUANTIZATION, _BASE, _PER_AXIS, _FLOAT16 = 10, 11, 13, 19


def _needed_opset(model: ModelProto, request: Request, opset: int) -> int:
    needed = opset if opset >= _QUANTIZATION else _BASE
    if request.mode is not Mode.QDQ or opset >= _FLOAT16:
        return needed
    is_contrib = request.writes_contrib_operators
    nodes, scopes = list(request.wanted_nodes(model)), list(walk.graphs(model.graph))
    value_infos = {name: value for scope in scopes for name, value in walk.value_infos(scope).items()}
    types = {name: value.type.tensor_type.elem_type for name, value in value_infos.items()}
    is_forced = request.extra.get("ForceQuantizeNoInputCheck") or request.extra.get("TensorQuantOverrides")
    leaders = [node for node in nodes if is_forced or node.op_type not in FOLLOWERS]
    if not is_contrib and any(
        types.get(name) == TensorProto.FLOAT16 for node in leaders for name in (*node.input[:], *node.output[:])
    ):
        return _FLOAT16
    matrices = {tensor.name for scope in scopes for tensor in scope.initializer if len(tensor.dims) > 1}
    dense = [node for node in nodes if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    by_option = request.per_channel and any(not matrices.isdisjoint(node.input[:2]) for node in dense)
    by_override = any(
        "axis" in entry for entries in (request.extra.get("TensorQuantOverrides") or {}).values() for entry in entries
    )
    has_axes = (by_option or by_override) and not (is_contrib and release_is(">=1.20.1"))
    return max(needed, _PER_AXIS) if has_axes else needed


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
    if needed == _BASE and release_is("<1.23") and _operations(result) == _operations(model):
        return False  # These releases just change the number, which is right when no node changes.
    model.CopyFrom(result)
    return True


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", opset=11, w=(4, 4))
    return probing.differs(source, probing.static(source, per_channel=True))


FIX = Fix(
    name="old-opsets",
    kind=Kind.CORRECTNESS,
    fault="Per-channel and float16 nodes are written into an opset that does not have them.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(REWRITE, _upgrade),),
)
