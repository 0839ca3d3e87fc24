"""RTN, k_quant and GPTQ write a valid graph.

They do not import the domain of MatMulNBits. They sort the nodes by name, which loses all unnamed ones but one, fails
on an input that no node reads, and overlooks what subgraphs read.
"""

from __future__ import annotations

from typing import Any

from onnx import helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph.names import Nicknames
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.runner import log_change

_CONTRIB = "com.microsoft"


def _process(proceed: Any, quantizer: Any) -> None:
    request, excluded = Request(quantizer), quantizer.nodes_to_exclude
    if not request.is_like_rtn:
        proceed(quantizer)
        return
    nicknames, quantizer.nodes_to_exclude = Nicknames(request.model.graph), set(excluded)
    for node in request.model.graph.node:
        if not node.name and nicknames.is_shared(node):
            is_excluded, name = "" in excluded, nicknames.give(node)
            quantizer.nodes_to_exclude.update([name] if is_excluded else [])
    try:
        proceed(quantizer)
    finally:
        quantizer.nodes_to_exclude = excluded
        nicknames.take_back(request.model.graph)
    model = request.model
    if any(node.domain == _CONTRIB for node in model.graph.node) and _CONTRIB not in (
        o.domain for o in model.opset_import
    ):
        model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
        log_change(FIX, ["the opsets"])


def _sort(proceed: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    graph = wrapper.model.graph
    read = {name for node in graph.node for name in node.input[:]}
    if read.issuperset(value.name for value in graph.input) and len({n.name for n in graph.node}) == len(graph.node):
        proceed(wrapper, *args, **kwargs)
    if sort_nodes(graph):
        log_change(FIX, ["the order of the nodes"])


def _probe() -> bool:
    return calls.has_rtn() and calls.is_invalid(calls.by_rtn(probing.model(calls.ONE_LAYER, w=(32, 32))))


FIX = Fix(
    name="rtn-graphs",
    kind=Kind.CORRECTNESS,
    fault="RTN, k_quant and GPTQ omit their operator's domain, lose unnamed nodes and crash on an unread input.",
    releases=seams.RTN_RELEASES,
    probe=_probe,
    cure=(
        Patch(seams.NBITS_PROCESS, _process),
        Patch(seams.late(seams.RTN_MODEL, "ONNXModel.topological_sort"), _sort),
    ),
)
