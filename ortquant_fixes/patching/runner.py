"""Run a fix's step, log what it changed in the model, and name the fix in an unexpected error."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from ortquant_fixes.errors import OrtQuantError, printable
from ortquant_fixes.patching import foreign
from ortquant_fixes.patching.fix import Fix, Kind, Patch, Step

_LOG = logging.getLogger("ortquant_fixes")
_EXPECTED = (OrtQuantError, OSError, MemoryError, Warning)
_FIX_OF_ERROR = "_ortquant_fixes_arose_in"


def log_change(fix: Fix, subjects: Iterable[str]) -> None:
    """Write to the debug log what a fix has changed. A patch calls this itself; for a step it is automatic."""
    if _LOG.isEnabledFor(logging.DEBUG) and (names := ", ".join(dict.fromkeys(subjects))):
        _LOG.debug("%s changed: %s", fix.name, printable(names))


def run_step(fix: Fix, step: Step[Any], *args: Any) -> Any:
    is_observed = fix.kind is Kind.CORRECTNESS and _LOG.isEnabledFor(logging.DEBUG)
    changes = step.stage.observer(*args) if is_observed and step.stage.observer else None
    try:
        result = step.run(*args)
    except Exception as error:
        _name_fix(error, fix)
        raise
    if changes:
        log_change(fix, changes(result))
    return result


def name_patch(error: Exception) -> None:
    """Add to an error the name of the fix whose patch raised it, unless other code that the patch called did."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if fix := _fix_running_in(frame):
            _name_fix(error, fix)
            return
        if not foreign.is_ours_or_a_library(frame):
            return


def _is_running(function: Any, frame: FrameType) -> bool:
    """Return whether the frame is a call of this function, and not of another closure with the same code."""
    if getattr(function, "__code__", None) is not frame.f_code:
        return False
    cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    return all(frame.f_locals.get(name) is cell.cell_contents for name, cell in cells)


def _fix_running_in(frame: FrameType) -> Fix | None:
    """Return the only fix of the frame's module, or else the one whose patch the frame is running."""
    fixes = [value for value in frame.f_globals.values() if isinstance(value, Fix)]
    if len(fixes) == 1:
        return fixes[0]
    for fix in fixes:
        patches = (part for part in (*fix.cure, *(fix.fallback or ())) if isinstance(part, Patch))
        if any(_is_running(patch.around, frame) for patch in patches):
            return fix
    return None


def _is_from_a_session(error: Exception) -> bool:
    """Return whether an onnxruntime session raised the error. It is then about the model or its samples, not a fix."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__", "").startswith("onnxruntime.capi.") for frame, _ in frames)


def _name_fix(error: Exception, fix: Fix) -> None:
    """Add the fix's name to an unexpected error, in place, so that the error keeps its class."""
    is_expected = isinstance(error, _EXPECTED) or foreign.is_foreign_error(error) or _is_from_a_session(error)
    if is_expected or _FIX_OF_ERROR in vars(error):
        return
    vars(error)[_FIX_OF_ERROR] = fix.name
    note = f"[in the fix {fix.name} of ortquant-fixes: please report this; ORTQUANT_FIXES_SKIP={fix.name} turns it off]"
    if len(error.args) <= 1:
        error.args = (" ".join([*map(str, error.args), note]),)
    else:  # The class may need these arguments as they are.
        vars(error).setdefault("__notes__", []).append(note)
