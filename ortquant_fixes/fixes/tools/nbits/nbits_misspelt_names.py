"""A misspelt node name or operator type is reported."""

from __future__ import annotations

from typing import Any

import onnx

from ortquant_fixes.errors import warn_of_unknown
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_nodes
from ortquant_fixes.patching.fix import Fix, Kind
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _process(proceed: Any, quantizer: Any) -> None:
    request = Request(quantizer)
    nodes = [*walk.nodes(request.model.graph), *called_nodes(request.model)]
    listed = {*quantizer.nodes_to_exclude, *request.included, *request.per_node}
    warn_of_unknown("node name", sorted(listed, key=str), {node.name for node in nodes})
    if others := request.op_types - {"MatMul", "Gather", *(node.op_type for node in nodes)}:
        warn_of_unknown("operator type", sorted(others), {schema.name for schema in onnx.defs.get_all_schemas()})
    proceed(quantizer)


def _probe() -> bool:
    source = probing.model(calls.ONE_LAYER, w=(32, 32))
    return not probing.complains(lambda: calls.quantized(source, nodes_to_exclude=["lm_haed"]), "lm_haed")


FIX = Fix(
    name="nbits-misspelt-names",
    kind=Kind.DIAGNOSIS,
    fault="The 4-bit quantizers ignore a misspelt node name or operator type in silence.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=seams.around_process(_process),
)
