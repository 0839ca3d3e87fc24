"""A new symbol is named after its node's position, which upstream finds by comparing the node with all others."""

from __future__ import annotations

from typing import Any

from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.shapes.view import method
from ortquant_fixes.patching.fix import Fix, Patch


def _new_symbol(_proceed: Any, inference: Any, node: NodeProto, out_idx: int = 0, dim: int = 0) -> Any:
    model, positions = vars(inference).get("_ortquant_positions", (None, {}))
    if model is not inference.out_mp_:
        positions = {tuple(each.output): index for index, each in enumerate(inference.out_mp_.graph.node)}
        inference._ortquant_positions = inference.out_mp_, positions
    prefix = f"{node.op_type}{inference.prefix_}_{positions[tuple(node.output)]}_o{out_idx}_"
    return inference._new_symbolic_dim(prefix, dim)


def _probe() -> bool:
    source = probing.model("g (float[N] x) => (int64[1, M] y) { y = NonZero(x) }")
    return probing.calls(lambda: probing.inferred(source), "index") > 0


FIX = Fix(
    name="symbol-index",
    fault="Speed: each new symbol costs a scan of the whole graph.",
    releases=">=1.16",
    probe=_probe,
    patches=(Patch(method("_new_symbolic_dim_from_output", "node out_idx dim"), _new_symbol),),
)
