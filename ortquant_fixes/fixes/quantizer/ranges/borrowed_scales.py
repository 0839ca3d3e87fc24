"""A tensor that should share another's scale stays float if that other tensor never gets a scale.

The output of a Transpose, for example, shares the scale of its input. Upstream waits for that scale in an endless loop.
"""

from __future__ import annotations

from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change


def _drop_unprovided(proceed: Any, quantizer: Any) -> None:
    provided = set(quantizer.quantized_value_map)
    for name, info in list(quantizer.tensors_to_quantize.items()):
        if info.quant_para_provider and info.quant_para_provider.input_name in provided:
            provided.add(name)
        else:
            del quantizer.tensors_to_quantize[name]
            log_change(BORROWED_SCALES, [f"tensor {name!r}"])
    proceed(quantizer)


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { h = Gemm(x, w, b)  t = Transpose(b)  y = Sub(h, t) }"
    source = probing.model(text, w=(4, 4), b=(4,))
    probing.calls(lambda: probing.static(source), "copy", most=10_000)  # Upstream copies its table in each round.
    return False


BORROWED_SCALES = Fix(
    name="borrowed-scales",
    fault="The QDQ quantizer loops forever over a tensor that is to share a scale which it never makes.",
    probe=_probe,
    cure=(Patch(seams.qdq("_quantize_sharing_param_tensors"), _drop_unprovided),),
)
