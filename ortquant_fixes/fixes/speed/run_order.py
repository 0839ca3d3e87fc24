"""Have a calibration session run its nodes in the order in which the model lists them.

In that order each tensor's minimum and maximum are taken as soon as it is computed, and it can then be freed. In the
default order, onnxruntime computes all of a sample's activations first.
"""

from __future__ import annotations

from typing import Any

import onnxruntime

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import SESSION_OPTIONS
from ortquant_fixes.patching.fix import Fix, Kind, Step

_FILE_ORDER = onnxruntime.ExecutionOrder.PRIORITY_BASED


def _free_early(settings: Any) -> bool:
    settings.execution_order = _FILE_ORDER
    # A memory pattern is a second block for all activations, and planning it takes quadratic time.
    settings.enable_mem_pattern = False
    return True


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    with probing.saved(source) as (path, augmented):
        calibrator = seams.upstream().create_calibrator(path, augmented_model_path=augmented)
    return bool(calibrator.infer_session.get_session_options().execution_order != _FILE_ORDER)


RUN_ORDER = Fix(
    name="run-order",
    kind=Kind.SPEED,
    fault="MinMax calibration computes all of a sample's activations before it reduces and frees any.",
    probe=_probe,
    cure=(Step(SESSION_OPTIONS, _free_early),),
    relies_on=(seams.CALIBRATION,),
)
