"""A tensor that is to borrow another's scale stays float if that one never gets a scale."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _drop_unprovided(proceed: Any, quantizer: Any) -> None:
    provided = set(quantizer.quantized_value_map)
    for name, info in list(quantizer.tensors_to_quantize.items()):
        if info.quant_para_provider and info.quant_para_provider.input_name in provided:
            provided.add(name)
        else:
            del quantizer.tensors_to_quantize[name]
    proceed(quantizer)


def _probe() -> bool:
    text = """g (int8[2, 4] q) => (float[4, 2] y) <float scale = {0.5}> {
        x = DequantizeLinear(q, scale)  y = Transpose(x) }"""
    options = {"ForceQuantizeNoInputCheck": True}
    # Upstream loops forever, copying its table in each round.
    return (
        probing.calls(lambda: probing.static(probing.model(text), extra_options=options), "copy", most=10_000) > 10_000
    )


FIX = Fix(
    name="borrowed-scales",
    kind=Kind.CORRECTNESS,
    fault="The QDQ quantizer loops forever over a tensor that is to share a scale which it never makes.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.qdq("_quantize_sharing_param_tensors"), _drop_unprovided),),
    split_from=("graph-form",),
)
