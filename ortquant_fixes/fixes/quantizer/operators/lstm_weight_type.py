"""An LSTM's weights become int8 whatever `weight_type` says. In place of uint8, they get 7 bits."""

from __future__ import annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer.operators.seven_bits import can_saturate, keeping_to_seven_bits
from ortquant_fixes.patching.fix import Fix
from ortquant_fixes.patching.runner import log_change


def _probe() -> bool:
    text = "g (float[2, 1, 4] x) => (float[2, 1, 1, 4] y) { y = LSTM<hidden_size = 4>(x, w, r) }"
    return can_saturate(probing.dynamic(probing.model(text, w=(1, 16, 4), r=(1, 16, 4))))


LSTM_WEIGHT_TYPE: Fix = Fix(
    name="lstm-weight-type",
    fault="An LSTM's uint8 weights become int8 in silence, which saturates processors without VNNI.",
    probe=_probe,
    cure=(keeping_to_seven_bits(False, lambda name: log_change(LSTM_WEIGHT_TYPE, [f"weight {name!r}"])),),
)
