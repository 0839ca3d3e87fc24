"""The preprocessing pipeline: the steps that surround the work of `quant_pre_process`.

In order: load a private copy, `BEFORE` steps, the transformation, `AFTER` steps, save. The transformation is shape
inference and optimization. Upstream's own function does it, between scratch files, unless a `TRANSFORM` step does.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.opening import is_path, open_model, source_path
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.snapshot import observe_model
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Host, Patch, Stage
from ortquant_fixes.patching.selection import bind, run_steps, steps
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.data_files import require_inside
from ortquant_fixes.storage.loading import label
from ortquant_fixes.storage.transaction import require_writable


@dataclass
class Run:
    """Describes one call of `quant_pre_process`. `options` are its arguments, and all `notes` go into one warning."""

    upstream: Callable[..., None]
    options: dict[str, Any]
    weights: Weights
    path: Path | None  # The user's file.
    label: str  # How messages name the model.
    source: ModelProto  # As it was loaded, without its large weights.
    notes: list[str] = field(default_factory=list)
    optimizer_error: Exception | None = None


def _by_upstream(model: ModelProto, run: Run) -> ModelProto:
    """Run upstream's function. After a failure it runs again if a `RESCUE` step helps; each step gets one try."""
    rescues = iter(steps(RESCUE))
    while True:
        given = run.path if run.path and model == run.source else saving.save_scratch(model, run.weights)
        result = Path(tempfile.mkdtemp(dir=run.weights.folder), "result.onnx")
        try:
            run.upstream(str(given), str(result), **{**run.options, "external_data_location": None})
        except Exception as error:  # onnxruntime's errors share no base class.
            run.optimizer_error = error
            if not any(rescue(model, run) for rescue in rescues):
                raise
        else:
            return open_model(result, run.weights)


def transform(model: ModelProto, run: Run) -> ModelProto:
    """Run shape inference and optimization as the options ask, and return the result. `model` may be edited."""
    ours = steps(TRANSFORM)
    return ours[0](model, run) if ours else _by_upstream(model, run)


def _save(model: ModelProto, output: Any, external: saving.External | None, run: Run) -> None:
    if is_path(output) and steps(WRITE):
        steps(WRITE)[0](model, Path(os.fsdecode(output)), external, run)
        return
    run.weights.bring_all_in(model)
    if external is None:
        onnx.save_model(model, output)
        return
    onnx.save_model(
        model,
        output,
        save_as_external_data=True,
        all_tensors_to_one_file=external.one_file,
        location=external.location,
        size_threshold=external.threshold,
    )


def _preprocess(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    options = dict(bind(proceed, *args, **kwargs).arguments)
    options.update(options.pop("deprecated_kwargs", {}))
    source, by_old_name = options.pop("input_model", None), options.pop("input_model_path", None)
    source = by_old_name if source is None else source
    output = options.pop("output_model_path")
    if source is None or output is None:
        raise OrtQuantError("quant_pre_process needs an input model and output_model_path.")
    reads_no_weights = options["skip_optimization"] and options["skip_onnx_shape"]
    if isinstance(source, ModelProto) and reads_no_weights and saving.has_unloaded_data(source):
        return proceed(*args, **kwargs)  # Upstream keeps the references to data that the caller did not load.
    if not isinstance(source, ModelProto):
        source = os.fsdecode(source) if is_path(source) else onnx.load(source)
    external = saving.External.of(options)
    with weights.scratch() as store:
        model = open_model(source, store)
        if is_path(output):
            path = Path(os.fsdecode(output))
            require_writable(path)
            if external and external.location and external.one_file:
                require_inside(external.location, path)
        run = Run(proceed, options, store, source_path(source), label(source), copy_of(model))
        run_steps(BEFORE, model, run)
        model = transform(model, run)
        for after in steps(AFTER):
            model = after(model, run)
        if run.notes:
            warn(f"{run.label}: {' '.join(dict.fromkeys(run.notes))}")
        _save(model, output, external, run)
    return None


PIPELINE = Host(
    "preprocessing pipeline",
    (
        Patch(
            seams.seam("shape_inference", "quant_pre_process", "input_model_path output_model_path"),
            _preprocess,
            "<1.18",
        ),
        Patch(
            seams.seam("shape_inference", "quant_pre_process", "input_model output_model_path"), _preprocess, ">=1.18"
        ),
    ),
)
# Edits the model. Its result is ignored.
BEFORE = Stage[Callable[[ModelProto, Run], object]]("pipeline: before", PIPELINE, observer=observe_model)
# Takes the place of upstream's function. It may edit the model that it gets.
TRANSFORM = Stage[Callable[[ModelProto, Run], ModelProto]]("pipeline: transform", PIPELINE)
# Returns whether shape inference may get the model without its large weights.
WEIGHTS_STAY_ON_DISK = Stage[Callable[[Run], bool]]("pipeline: weights stay on disk", PIPELINE)
# After the optimizer failed: returns whether it edited the model, so that another try is worthwhile.
RESCUE = Stage[Callable[[ModelProto, Run], bool]]("pipeline: rescue", PIPELINE, observer=observe_model)
AFTER = Stage[Callable[[ModelProto, Run], ModelProto]]("pipeline: after", PIPELINE, observer=observe_model)
# Takes the place of `onnx.save_model`, for an output that is a path.
WRITE = Stage[Callable[[ModelProto, Path, saving.External | None, Run], None]]("pipeline: write", PIPELINE)
