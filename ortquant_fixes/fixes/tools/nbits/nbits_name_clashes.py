"""A weight is copied under another name when the names that upstream derives from its own are taken.

They may be taken by the model, or by another node that stores the same weight in another way.
"""

from __future__ import annotations

import re
from typing import Any

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.layers import Layer, drop_unread
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph.names import Names, separate_node_names
from ortquant_fixes.patching.fix import Fix, Kind
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _suffixes(request: Request) -> str:
    if request.is_like_rtn:
        return r"Q\dG\d+|scale|zp"
    if request.is_qdq:
        return r"DQ_(?:Q4|Q4_output|Q4_output_transposed|scales|zero_points)"
    return rf"Q{request.bits}|scales|zero_points" if request.has_own_blocks else "Bnb4|absmax"


def _copy_weights(request: Request) -> None:
    names, derived = Names.of_values(request.model.graph), re.compile(f"(.*)_(?:{_suffixes(request)})", re.DOTALL)
    spent = {found[1] for found in map(derived.fullmatch, names.taken) if found}
    names.taken |= spent
    groups: dict[int, dict[object, list[Layer]]] = {}
    for layer in request.reached_layers():
        settings = request.per_node.get(layer.node.name, {}) if request.is_like_rtn else {}
        way = layer.node.op_type, repr(sorted(settings.items()))
        groups.setdefault(id(layer.weight.tensor), {}).setdefault(way, []).append(layer)
    copied = []
    for ways in groups.values():
        for index, group in enumerate(ways.values()):
            weight = group[0].weight
            if index or weight.name in spent:
                weight.home.initializer.append(weight.tensor)
                name = weight.home.initializer[-1].name = names.fresh(weight.name)
                copied.append(weight.name)
                for layer in group:
                    layer.point_at(name)
    drop_unread(request.model.graph, copied)
    log_change(FIX, (f"initializer {name!r}" for name in copied))


def _process(proceed: Any, quantizer: Any) -> None:
    request = Request(quantizer)
    _copy_weights(request)
    proceed(quantizer)
    log_change(FIX, (f"node {name!r}" for name in separate_node_names(request.model.graph)))


def _probe() -> bool:
    text = "g (float[4, 32] x) => (float[4, 32] y) { h = MatMul(x, w)  y = Mul(h, w_scales) }"
    source = probing.model(text, w=(32, 32), w_scales=(32,))
    return calls.is_far(source, calls.quantized(source))


FIX = Fix(
    name="nbits-name-clashes",
    kind=Kind.CORRECTNESS,
    fault="The 4-bit quantizers reuse a name that is taken, as when a Gather and a MatMul read one weight.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=seams.around_process(_process),
)
