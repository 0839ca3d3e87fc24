"""The result of RTN, k_quant or GPTQ is saved whole or not at all. It has a class of its own, with its own saver."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.opening import is_path
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.graph import weights
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.storage import saving


def _save(proceed: Any, wrapper: Any, output_path: Any, use_external_data_format: bool = False) -> None:
    if not is_path(output_path) or saving.has_unloaded_data(wrapper.model):
        proceed(wrapper, output_path, use_external_data_format)
        return
    with weights.scratch() as store:
        external = saving.External() if use_external_data_format else None
        saving.save(wrapper.model, Path(os.fsdecode(output_path)), store, external)


def _probe() -> bool:
    if not calls.has_rtn():
        return False
    source = probing.model("g (float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    with probing.saved(source) as (_, output):
        sizes = set()
        for _ in range(2):
            quantizer = calls.quantizer(source, algo_config=calls.config("RTN"))
            quantizer.process()
            quantizer.model.save_model_to_file(output, True)
            sizes.add(os.path.getsize(f"{output}.data"))
    return len(sizes) > 1


FIX = Fix(
    name="rtn-whole-outputs",
    kind=Kind.CORRECTNESS,
    fault="RTN writes straight into its output files, so a failure spoils them and a rerun doubles the data.",
    releases=seams.RTN_RELEASES,
    probe=_probe,
    cure=(
        Patch(
            seams.late(seams.RTN_MODEL, "ONNXModel.save_model_to_file", "output_path use_external_data_format"),
            _save,
            replaces=True,
        ),
    ),
    fallback=(),
)
