"""Calibration sessions load the registered custom operator libraries."""

from __future__ import annotations

import inspect
import re

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import SESSION_OPTIONS
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime import sessions


def _probe() -> bool:
    """The fault is gone if `quantize_static` has a parameter for a library, or calibration opens a registered one."""
    if re.search("custom_op|sess(ion)?_opt", " ".join(inspect.signature(seams.upstream().quantize_static).parameters)):
        return False
    from unittest import mock  # Slow to import, and only needed here.

    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    with (
        mock.patch.object(sessions, "registered_libraries", lambda: ["absent-library"]),
        probing.saved(source) as (path, augmented),
    ):
        return not probing.complains(
            lambda: seams.upstream().create_calibrator(path, augmented_model_path=augmented), "absent-library"
        )


CUSTOM_OPERATORS = Fix(
    name="custom-operators",
    fault="Calibration cannot load a library of custom operators.",
    probe=_probe,
    cure=(Step(SESSION_OPTIONS, sessions.load_libraries),),
    report="microsoft/onnxruntime#10082",
)
