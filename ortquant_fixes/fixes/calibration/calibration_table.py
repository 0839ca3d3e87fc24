"""Make `write_calibration_table` accept the ranges that a calibrator of the same release returns."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import numpy as np

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.runtime.release import release_is


def _with_arrays(entry: Any) -> Any:
    """Upstream's JSON encoder knows numpy arrays, but not numpy scalars."""
    entry = copy.copy(entry)
    vars(entry).update({key: np.array(value) for key, value in vars(entry).items() if isinstance(value, np.generic)})
    return entry


def _write(proceed: Any, calibration_cache: Any, *args: Any, **kwargs: Any) -> None:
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


def _probe() -> bool:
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
    probe=_probe,
    cure=(Patch(seams.seam("quant_utils", "write_calibration_table", "calibration_cache"), _write),),
    report="microsoft/onnxruntime#17235",
)
