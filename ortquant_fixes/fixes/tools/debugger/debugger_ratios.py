"""The ratio of signal to noise is computed also for scalars, and for float16 values whose squares leave that type."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.debugger import calls
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _flat(tensors: Any) -> list[NDArray[Any]]:
    arrays = map(np.ravel, [tensors] if isinstance(tensors, (np.ndarray, np.generic)) else tensors)
    return [array.astype(np.float32) if array.dtype == np.float16 else array for array in arrays]


def _compute(proceed: Any, x: Any, y: Any) -> Any:
    return proceed(_flat(x), _flat(y))


def _probe() -> bool:
    signal = np.full(8, 200, np.float16)
    return not math.isfinite(calls.tool().compute_signal_to_quantization_noice_ratio(signal, signal + 1))


FIX = Fix(
    name="debugger-ratios",
    kind=Kind.CORRECTNESS,
    fault="The debugger's ratio of signal to noise overflows on float16 tensors, and crashes on scalars.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.late(seams.DEBUGGER, "compute_signal_to_quantization_noice_ratio", "x y"), _compute),),
)
