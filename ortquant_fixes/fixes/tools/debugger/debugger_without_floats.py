"""The errors of activations are computed also without the float model's, which the matching calls optional."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.debugger import calls
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _compute(proceed: Any, activations_match: Any, *args: Any, **kwargs: Any) -> Any:
    return proceed({name: {"float": [], **match} for name, match in activations_match.items()}, *args, **kwargs)


def _probe() -> bool:
    return not calls.tool().compute_activation_error({"x": {"pre_qdq": [np.ones(2)], "post_qdq": [np.ones(2)]}})


FIX = Fix(
    name="debugger-without-floats",
    kind=Kind.CORRECTNESS,
    fault="`compute_activation_error` crashes on a tensor that has no counterpart from the float model.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.late(seams.DEBUGGER, "compute_activation_error", "activations_match"), _compute),),
)
