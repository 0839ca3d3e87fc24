"""Give the quantizer of a subgraph only the ranges of the tensors that the subgraph uses.

Upstream builds a new quantizer for each subgraph, which computes a scale for every range of the whole model.
"""

from __future__ import annotations

from typing import Any

from onnx import GraphProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _quantize_subgraph(proceed: Any, quantizer: Any, subgraph: GraphProto, graph_key: str) -> Any:
    all_ranges = quantizer.tensors_range
    if all_ranges is None:
        return proceed(quantizer, subgraph, graph_key)
    table = getattr(all_ranges, "data", all_ranges)
    used = walk.graph_captures(subgraph)
    for graph in walk.graphs(subgraph):
        used.extend(walk.defined_names(graph))
    own_ranges = {name: table[name] for name in used if name in table}
    quantizer.tensors_range = own_ranges
    try:
        return proceed(quantizer, subgraph, graph_key)
    finally:
        table.update(own_ranges)  # Quantizing a subgraph can adjust ranges, and later subgraphs must see that.
        quantizer.tensors_range = all_ranges


def _probe() -> bool:
    chain = " ".join(f"t{index + 1} = Add(t{index}, t{index})" for index in range(10))
    branches = "then_branch = a () => (float[2] u) { u = Neg(t0) }, else_branch = b () => (float[2] v) { v = Abs(t0) }"
    text = f"g (float[2] t0) => (float[2] t10, float[2] y) <bool c = {{1}}> {{ {chain}  y = If(c) <{branches}> }}"

    def scales(nested: bool) -> int:
        source, options = probing.model(text), {"EnableSubgraph": nested}
        return probing.calls(lambda: probing.operators(source, extra_options=options), "compute_scale_zp")

    return scales(True) > 2 * scales(False)


SUBGRAPH_RANGES = Fix(
    name="subgraph-ranges",
    kind=Kind.SPEED,
    fault="For each subgraph, the scale of every tensor of the model is computed again.",
    probe=_probe,
    cure=(Patch(seams.operators("quantize_subgraph", "subgraph graph_key"), _quantize_subgraph),),
    relies_on=(seams.QUANTIZER,),
)
