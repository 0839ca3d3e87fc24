"""A tensor that is read as float is still there after its producer is quantized."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change


def _dequantize_what_is_read(proceed: Any, quantizer: Any) -> None:
    """Upstream keeps only the quantized form of a tensor, unless it sees a float reader. It misses some."""
    proceed(quantizer)
    computed = {name for node in quantizer.new_nodes for name in node.output[:]}
    given = walk.given_names(quantizer.model.graph()) | computed
    for name in dict.fromkeys(name for node in quantizer.new_nodes for name in walk.reads(node)):
        if name not in given and (dequantize := quantizer._dequantize_value(name)) is not None:
            quantizer.new_nodes.append(dequantize)
            log_change(DROPPED_TENSORS, [f"tensor {name!r}"])


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) <bool[4] c = {1, 0, 1, 0}> { h = MatMul(x, w)  y = Where(c, h, x) }"
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.operators(source))


DROPPED_TENSORS = Fix(
    name="dropped-tensors",
    fault="A tensor that only a subgraph or a Where reads as float is dropped.",
    probe=_probe,
    cure=(Patch(seams.operators("_dequantize_outputs"), _dequantize_what_is_read),),
)
