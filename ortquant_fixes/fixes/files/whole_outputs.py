"""A quantized model and its data appear whole or not at all."""

from __future__ import annotations

import os
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from onnx import ModelProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import RUNNING_JOB
from ortquant_fixes.fixes.hosts.opening import is_path
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import read


def _is_left_to_upstream(wrapper: Any, output_path: Any) -> bool:
    """Whether upstream should save: into a stream, or a model whose external data the caller has not loaded.

    For a stream, this also reads the weights that are on disk back into the model.
    """
    if is_path(output_path):
        return not weights.current() and saving.has_unloaded_data(wrapper.model)
    if store := weights.current():
        store.bring_all_in(wrapper.model)
    return True


def _write(model: ModelProto, output_path: Any, store: Weights, is_external: bool) -> None:
    job = RUNNING_JOB.get()
    external = saving.External(attributes=True) if is_external else None
    saving.save(model, Path(os.fsdecode(output_path)), store, external, job.source if job else None)


def _store() -> AbstractContextManager[Weights]:
    """The running job's weights if there is one, as they know the input files, which must not be replaced."""
    job = RUNNING_JOB.get()
    return nullcontext(job.weights) if job else weights.current_or_scratch()


def _save(proceed: Any, wrapper: Any, output_path: Any, use_external_data_format: bool = False) -> Any:
    if _is_left_to_upstream(wrapper, output_path):
        return proceed(wrapper, output_path, use_external_data_format)
    wrapper.topological_sort()
    with _store() as store:
        return _write(wrapper.model, output_path, store, use_external_data_format)


def _save_by_way_of_scratch(
    proceed: Any, wrapper: Any, output_path: Any, use_external_data_format: bool = False
) -> Any:
    if _is_left_to_upstream(wrapper, output_path):
        return proceed(wrapper, output_path, use_external_data_format)
    with _store() as store:
        draft = Path(tempfile.mkdtemp(dir=store.folder), Path(os.fsdecode(output_path)).name)
        proceed(wrapper, str(draft), use_external_data_format)
        return _write(read(draft, store), output_path, store, use_external_data_format)


def _probe() -> bool:
    source = probing.model("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    with probing.saved(source) as paths:
        for _ in range(2):
            seams.upstream().quantize_dynamic(*paths, use_external_data_format=True)
        return os.path.getsize(f"{paths[1]}.data") > 64 * 64


WHOLE_OUTPUTS = Fix(
    name="whole-outputs",
    fault="Quantization writes straight into its output files, so a failure spoils them and a rerun doubles the data.",
    probe=_probe,
    cure=(Patch(seams.SAVE, _save, replaces=True),),
    relies_on=(seams.QUANTIZER.only("_check_init"),),
    fallback=(Patch(seams.SAVE, _save_by_way_of_scratch),),
    report="microsoft/winml-cli#185",
)
