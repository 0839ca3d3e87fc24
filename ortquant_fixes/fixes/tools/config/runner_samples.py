"""The runner finds the samples beside a model that is named without a folder, and says so when there are none."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ortquant_fixes.errors import MissingFileError
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.config import calls
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _construct(proceed: Any, reader: Any, model_path: Any, *args: Any, **kwargs: Any) -> None:
    folder = Path(model_path).parent
    if os.path.isfile(model_path) and not any(folder.glob("test_data_set_*")):
        raise MissingFileError(
            f"There are no samples beside '{model_path}'. Save each in '{folder}' as test_data_set_N/input_0.pb, "
            "with one file for each input."
        )
    proceed(reader, model_path if os.path.dirname(model_path) else os.path.join(os.curdir, model_path), *args, **kwargs)


def _probe() -> bool:
    return calls.has_runner() and probing.lacks(calls.run(calls.one_layer(), path="in.onnx"), "QuantizeLinear")


FIX = Fix(
    name="runner-samples",
    kind=Kind.CORRECTNESS,
    fault="`static_quantize_runner` crashes on a model in the current folder, or without samples beside it.",
    releases=seams.RUNNER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.late(seams.RUNNER, "OnnxModelCalibrationDataReader.__init__", "model_path"), _construct),),
)
