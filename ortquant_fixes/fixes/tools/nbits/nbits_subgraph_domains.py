"""A node with subgraphs, such as BeamSearch, keeps its domain. Upstream rebuilds it without one."""

from __future__ import annotations

from typing import Any

from onnx import helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _process(proceed: Any, quantizer: Any) -> None:
    request = Request(quantizer)
    owners = (node for node in walk.nodes(request.model.graph) if node.domain and walk.subgraphs(node))
    domains = {(node.op_type, *node.output): node.domain for node in owners}
    proceed(quantizer)
    for node in walk.nodes(request.model.graph) if domains else ():
        if not node.domain and (domain := domains.get((node.op_type, *node.output))):
            node.domain = domain
            log_change(FIX, [walk.describe(node)])


def _probe() -> bool:
    source = probing.model("g (float[1] x) => (float[1] y) { y = com.microsoft.BeamSearch(x) }")
    source.graph.node[0].attribute.append(helper.make_attribute("decoder", helper.make_graph([], "decoder", [], [])))
    return not calls.quantized(source).graph.node[0].domain


FIX = Fix(
    name="nbits-subgraph-domains",
    kind=Kind.CORRECTNESS,
    fault="The 4-bit quantizers drop the domain of a node with subgraphs, such as BeamSearch.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=seams.around_process(_process),
)
