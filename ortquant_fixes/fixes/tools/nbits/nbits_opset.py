"""The nodes are converted to opset 21, which 4-bit tensors need. Upstream only changes the number."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.graph.opsets import upgraded
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

_OPSET, _IR_VERSION = 21, 10


def _operations(model: ModelProto) -> list[object]:
    """What the nodes do. A Softmax that the converter leaves in one piece works on the last axis, as it did."""
    found: list[object] = []
    for node in walk.nodes(model.graph):
        is_settled = walk.is_op(node, "Softmax", "LogSoftmax", "Constant") or walk.subgraphs(node)
        attributes = () if is_settled else sorted((a.name, a.i, a.s, a.ints[:]) for a in node.attribute)
        found.append((node.op_type, node.input[:], attributes))
    return found


def _take_over(model: ModelProto, converted: ModelProto) -> None:
    """The weights stay where they are: the converter never had them."""
    graph, known = model.graph, {tensor.name for tensor in model.graph.initializer}
    set_nodes(graph, converted.graph.node)
    graph.initializer.extend(tensor for tensor in converted.graph.initializer if tensor.name not in known)
    graph.ClearField("sparse_initializer")
    for field in ("functions", "opset_import"):
        model.ClearField(field)
        getattr(model, field).extend(getattr(converted, field))
    if model.ir_version < 4:  # From then on, being listed makes an initializer overridable.
        remove_where(graph.input, lambda value: value.name in known)
    model.ir_version = max(model.ir_version, _IR_VERSION)


def _upgrade(model: ModelProto) -> None:
    light = weights.outline(model, "elsewhere")
    sort_nodes(light.graph)
    before = _operations(light)
    try:
        converted = upgraded(light, _OPSET)
    except OrtQuantError as error:
        warn(f"{error} Its opset is only relabelled, so check that the result loads.")
        return
    if _operations(converted) != before:
        _take_over(model, converted)
        log_change(FIX, ["the opsets"])


def _process(proceed: Any, quantizer: Any) -> None:
    request = Request(quantizer)
    writes_int4 = request.has_own_blocks and (request.is_qdq or "Gather" in request.op_types)
    if writes_int4 and (walk.default_opset(request.model) or _OPSET) < _OPSET:
        _upgrade(request.model)
    proceed(quantizer)


def _probe() -> bool:
    text = "g (float[4, 32] x) => (float[4, 1] y) { h = MatMul(x, w)  y = ReduceMean<axes = [1]>(h) }"
    return release_is(">=1.19") and calls.is_invalid(calls.as_qdq(probing.model(text, w=(32, 32))))


FIX = Fix(
    name="nbits-opset",
    kind=Kind.CORRECTNESS,
    fault="For 4-bit tables and the QDQ format, the opset becomes 21 without the nodes being converted.",
    releases=">=1.19",
    probe=_probe,
    cure=(Patch(seams.NBITS_PROCESS, _process),),
)
