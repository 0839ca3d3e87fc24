"""Fixes that apply to every calibration method: the options of its session, and writing its table of ranges."""

from __future__ import annotations

import copy
import inspect
import re
from pathlib import Path
from typing import Any

import numpy as np

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import SESSION_OPTIONS
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.release import release_is

# --- custom-operators ---
# Calibration sessions load the libraries that were given to `register_custom_ops_library`.


def _probe_custom_operators() -> bool:
    """Return False if `quantize_static` has a parameter for a library, or if calibration opens a registered one."""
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
    probe=_probe_custom_operators,
    cure=(Step(SESSION_OPTIONS, sessions.load_libraries),),
    report="microsoft/onnxruntime#10082",
)


# --- memory-pattern ---
# Calibration sessions of onnxruntime 1.18 run without the memory pattern optimization.
#
# With it, a session plans one block of memory for all tensors, and uses that plan from its second run on. If some node
# has an output that nothing reads, 1.18 can put two tensors that are needed at the same time in the same place.


def _disable_memory_pattern(settings: Any) -> bool:
    settings.enable_mem_pattern = False
    return True


def _probe_memory_pattern() -> bool:
    text = "g (float[N, 6] x) => (float[N, 6] y) { a = Tanh(x)  unread = Neg(x)  b = Neg(a)  y = Sub(a, b) }"
    with probing.saved(source := probing.model(text)) as (path, augmented):
        calibrator = seams.upstream().create_calibrator(path, augmented_model_path=augmented)
        # Not the calibrator's own graph: the order of its nodes follows Python's hashes.
        session = sessions.open_in_process(path, calibrator.infer_session.get_session_options())
    first, second = (session.run(None, probing.samples(source)[0])[0] for _ in range(2))
    return bool((first != second).any())


MEMORY_PATTERN = Fix(
    name="memory-pattern",
    fault="If a node has an output that nothing reads, calibration can overwrite other tensors and record wrong "
    "ranges.",
    releases=">=1.18,<1.19",
    probe=_probe_memory_pattern,
    cure=(Step(SESSION_OPTIONS, _disable_memory_pattern),),
)


# --- calibration-table ---
# The ranges that a calibrator returns are converted to the form that `write_calibration_table` of the same release
# expects.


def _with_arrays(entry: Any) -> Any:
    """Return a copy of a range with arrays in place of numpy scalars, which upstream's JSON encoder cannot write."""
    entry = copy.copy(entry)
    vars(entry).update({key: np.array(value) for key, value in vars(entry).items() if isinstance(value, np.generic)})
    return entry


def _write_table(proceed: Any, calibration_cache: Any, *args: Any, **kwargs: Any) -> None:
    entries = dict(getattr(calibration_cache, "data", calibration_cache))
    if not all(hasattr(entry, "range_value") for entry in entries.values()):
        table = calibration_cache  # The caller has made the table by hand.
    elif release_is("<1.20"):  # These expect a plain dict of pairs of Python numbers.
        table = {name: [bound.item() for bound in entry.range_value] for name, entry in entries.items()}
    else:
        table = copy.copy(calibration_cache)
        converted = {name: _with_arrays(entry) for name, entry in entries.items()}
        if isinstance(table, dict):
            table = converted
        else:
            table.data = converted
    proceed(table, *args, **kwargs)


def _probe_calibration_table() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    tools = seams.upstream()
    with probing.saved(source) as (path, augmented):
        method = tools.CalibrationMethod.Percentile
        calibrator = tools.create_calibrator(path, augmented_model_path=augmented, calibrate_method=method)
        calibrator.collect_data(probing.Reader(probing.samples(source)))
        tools.write_calibration_table(calibrator.compute_data(), dir=str(Path(path).parent))
    return False


CALIBRATION_TABLE = Fix(
    name="calibration-table",
    fault="`write_calibration_table` raises TypeError on the ranges that a calibrator returns.",
    releases=">=1.18,<1.27",
    probe=_probe_calibration_table,
    cure=(Patch(seams.seam("quant_utils", "write_calibration_table", "calibration_cache"), _write_table),),
    report="microsoft/onnxruntime#17235",
)
