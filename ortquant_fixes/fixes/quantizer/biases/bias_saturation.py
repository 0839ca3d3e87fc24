"""A bias that does not fit int32 at its scale gets a wider weight scale, and only such a bias."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer.biases.int32_biases import INT32_MAX, Biased, Biases, repairing
from ortquant_fixes.graph import weights
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

# Half of int32, as the kernel adds the products to the bias in the same accumulator.
_ROOM = 2**30


def _widen(biases: Biases, use: Biased) -> bool:
    """If the bias overflows, raise the weight's scale and round the weight again. Return whether that was done."""
    bias, scale = np.abs(biases.bias(use)), biases.scale(use)
    saturates = bias > scale.astype(np.float64) * INT32_MAX
    source = use.weight_scale.removesuffix("_scale")
    stored = biases.tensors.get(f"{source}_quantized")
    if not saturates.any():
        return False
    if stored is not None:
        is_packed = weights.byte_size(stored) < np.prod(stored.dims)  # Two 4-bit values to a byte.
        if is_packed or source not in biases.floats:
            return False
    old = biases.read(use.weight_scale)
    least_positive = np.nextafter(old.dtype.type(0), old.dtype.type(1))
    needed = np.where(saturates, np.maximum(bias / _ROOM, least_positive), 0)
    needed = needed.reshape(-1, old.size).max(axis=0).reshape(old.shape) / biases.read(use.input_scale).item()
    biases.write(use.weight_scale, np.maximum(old, needed))
    if stored is not None:
        values = weights.to_array(biases.floats[source])
        shape = [old.size if axis == use.axis % max(values.ndim, 1) else 1 for axis in range(values.ndim)]
        steps, zero_point = biases.read(use.weight_scale).reshape(shape), biases.read(f"{source}_zero_point")
        limits = np.iinfo(zero_point.dtype)
        biases.write(stored.name, np.clip((values / steps).round() + zero_point.reshape(shape), limits.min, limits.max))
    return True


def _fit_biases(plan: Plan, biases: Biases) -> None:
    if getattr(plan.quantizer, "qdq_disable_weight_adjust_for_int32_bias", False):
        return
    widened = {use.weight_scale for use in biases.uses if _widen(biases, use)}
    for use in biases.uses:
        # In the QOperator format upstream may widen a tied weight itself, and leave earlier biases behind.
        # In float16 its division overflows long before int32 does.
        is_suspect = plan.mode is Mode.OPERATORS or biases.scale(use).dtype == np.float16
        if not widened.isdisjoint(use[:2]) or (is_suspect and biases.is_stale(use)):
            biases.requantize(use)
            log_change(BIAS_SATURATION, [f"bias {plan.plain(use.bias)!r}"])


def _let_upstream_widen(
    proceed: Any, quantizer: Any, input_scale: Any, weight_scale: Any, *args: Any, **kwargs: Any
) -> Any:
    if weight_scale.size > 1 and release_is("<1.27"):
        return False, weight_scale  # These releases then quantize the weight again without its axis.
    # It writes into this array, which is read-only once it has widened it before.
    return proceed(quantizer, input_scale, weight_scale.copy(), *args, **kwargs)


def _probe() -> bool:
    text = "g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) { y = Conv(x, w, b) }"
    source = probing.model(text, w=np.full((1, 1, 1, 1), 1e-9, np.float32), b=np.array([3], np.float32))
    return probing.differs(source, probing.operators(source))


BIAS_SATURATION = Fix(
    name="bias-saturation",
    fault="With tiny weights a bias overflows int32, and the layer loses it.",
    probe=_probe,
    cure=(
        *repairing(_fit_biases),
        Patch(seams.operators(*seams.BIAS_CHECK), _let_upstream_widen, ">=1.23"),
    ),
    report="microsoft/onnxruntime#22020",
)
