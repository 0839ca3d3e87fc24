"""A quantized model and its data appear whole or not at all."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.job import JOB
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import saving
from ortquant_fixes.graph.weights import current_or_scratch
from ortquant_fixes.patching.fix import Fix, Patch, Stage
from ortquant_fixes.patching.selection import steps

BEFORE_SAVE = Stage()  # (ONNXModel), sorted and about to be written


def _save(proceed: Any, wrapper: Any, output_path: Any, use_external_data_format: bool = False) -> None:
    job = JOB.get()
    with current_or_scratch() as weights:
        foreign = job is None and saving.has_unloaded_data(wrapper.model)
        if foreign or not isinstance(output_path, (str, os.PathLike)):
            # A stream, or references that the caller manages: there is no file of ours to protect.
            if job:
                weights.bring_all_in(wrapper.model)
            proceed(wrapper, output_path, use_external_data_format)
            return
        wrapper.topological_sort()
        for check in steps(BEFORE_SAVE):
            check(wrapper)
        external = saving.External(attributes=True) if use_external_data_format else None
        saving.save(wrapper.model, Path(output_path), weights, external, job.source if job else None)


def _probe() -> bool:
    source = probing.model("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    with probing.saved(source) as paths:
        for _ in range(2):
            probing.upstream().quantize_dynamic(*paths, use_external_data_format=True)
        return os.path.getsize(f"{paths[1]}.data") > 64 * 64


FIX = Fix(
    name="whole-outputs",
    fault="A failed write destroys the file that was there, a rerun doubles the external data, and 2 GB is a limit.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    patches=(Patch(seams.SAVE, _save),),
)
