"""With a scale per channel, static quantization can give a weight int8 for uint8. It then gets 7 bits."""

from __future__ import annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer.operators.seven_bits import can_saturate, keeping_to_seven_bits
from ortquant_fixes.patching.fix import Fix
from ortquant_fixes.patching.runner import log_change


def _probe() -> bool:
    source = probing.model("g (float[2, 4, 3] x) => (float[2, 4, 1] y) { y = Conv(x, w) }", w=(4, 4, 3))
    return can_saturate(probing.operators(source, per_channel=True))


CHANNEL_WEIGHT_TYPE: Fix = Fix(
    name="channel-weight-type",
    fault="With `per_channel`, uint8 weights become int8 in silence, which saturates processors without VNNI.",
    probe=_probe,
    cure=(keeping_to_seven_bits(True, lambda name: log_change(CHANNEL_WEIGHT_TYPE, [f"weight {name!r}"])),),
)
