"""Calibration sessions load the registered custom operator libraries, and a missing one is named."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto, helper

from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import sessions
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.patching.fix import Fix, Patch, Stage
from ortquant_fixes.patching.selection import steps

# Steps are `(SessionOptions)`, which they edit.
SESSION_OPTIONS = Stage()


def open_calibration_session(model: ModelProto, path: Any, providers: Any) -> Any:
    settings = sessions.options()
    for adjust in steps(SESSION_OPTIONS):
        adjust(settings)
    try:
        return sessions.open_session(path, settings, providers)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        node = sessions.unregistered_node(model, error)
        reason = f"onnxruntime cannot load it: {one_line(error)}" if node is None else sessions.library_advice(node)
        raise OrtQuantError(f"The model cannot be calibrated. {reason}") from error


def _create_session(_proceed: Any, calibrator: Any) -> None:
    path, providers = calibrator.augmented_model_path, calibrator.execution_providers
    calibrator.infer_session = open_calibration_session(calibrator.model, path, providers)


def _probe() -> bool:
    source = probing.model("g (float[2] x) => (float[2] y) { y = example.Mystery(x) }")
    source.opset_import.append(helper.make_opsetid("example", 1))
    try:
        probing.static(source)
    except Exception as error:
        return "register_custom_ops_library" not in str(error)
    return True


FIX = Fix(
    name="custom-operators",
    fault="Calibration cannot load a library of custom operators.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    patches=(Patch(seams.CALIBRATOR_SESSION, _create_session),),
)
