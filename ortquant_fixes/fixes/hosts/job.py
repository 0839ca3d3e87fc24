"""The job: what happens to a model before a calibrator or a quantizer sees it.

`quantize_static` and `quantize_dynamic` load it once, into a private copy. `REWRITE` steps turn that into an
equivalent model which upstream handles, and upstream's own function then runs on the result. A client that builds a
calibrator and a quantizer itself gets the same steps in both constructors, which therefore agree on every name.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx import ModelProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import search_hooks
from ortquant_fixes.fixes.hosts.context import bound
from ortquant_fixes.fixes.hosts.opening import annotated, is_path, mark_as_reloaded, open_model, source_path
from ortquant_fixes.fixes.hosts.request import Mode, NameList, Request, mode_of, static_op_types
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.opsets import upgraded
from ortquant_fixes.graph.snapshot import observe_model
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Host, Patch, Stage
from ortquant_fixes.patching.selection import bind, current, run_steps, steps
from ortquant_fixes.runtime import worker
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES
from ortquant_fixes.samples.kept import KeptSamples
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import label
from ortquant_fixes.storage.transaction import require_writable

SUBGRAPH_PRODUCER = "onnx-quantizer"  # How upstream marks the model that it wraps around a subgraph.


@dataclass(frozen=True)
class Retry:
    """What is to be different when a job's model is quantized again."""

    arguments: Mapping[str, Any] = field(default_factory=dict)  # Of the quantizer's constructor.
    # For each node that must stay float, by its first output, the reason. An empty one is not told.
    left_float: Mapping[str, str] = field(default_factory=dict)
    is_run: bool = False  # Whether the result will be run on samples.
    ranges: Any = None  # In place of the calibrated ones.
    finish: Callable[[ModelProto], None] | None = None  # Edits the quantized model.


@dataclass(frozen=True)
class Job:
    """One call of `quantize_static` or `quantize_dynamic`."""

    weights: Weights
    source: Path | None  # The user's file.
    model: ModelProto  # After the rewrites, and without its large weights.
    request: Request
    # The file that upstream is told to load, if it works on a model whose large weights stay on disk.
    light_path: Path | None
    # Whether calibration sees all samples in one call, and its histograms are never shown to anyone.
    ranges_only: bool
    samples: KeptSamples
    unread_reader: Any  # The caller's, where the ranges may come from a cache instead.
    retry: Retry | None = None  # Set while the model is quantized again.


RUNNING_JOB: ContextVar[Job | None] = ContextVar("ortquant_fixes.job", default=None)


def job_of(calibrator: Any) -> Job | None:
    """Return the job that a calibrator serves, or None for one that a client built."""
    job: Job | None = vars(calibrator).get("_ortquant_job")
    return job


def rewritten(model: ModelProto, request: Request) -> ModelProto:
    """Run the `REWRITE` steps on a model with inferred shapes, which they may edit, and return the result."""
    for rewrite in steps(REWRITE):
        if rewrite(model, request):
            model = annotated(model)
    return model


def _opset_that_upstream_wants(model: ModelProto, arguments: dict[str, Any]) -> int | None:
    """Return the opset to which upstream would upgrade the model, or None if it would not.

    Its own upgrade would come after our rewrites, and is not always exact. So it is asked with an empty model.
    """
    update = getattr(seams.upstream("quantization.quantize"), "update_opset_version", None)
    opset = walk.default_opset(model)
    if update is None or opset is None or current().differences_in(seams.QUANTIZER.only("update_opset_version")):
        return None
    extra = (arguments["extra_options"] or {}) if "activation_type" in arguments else {}
    offered = {
        **arguments,
        "tensor_quant_overrides": extra.get("TensorQuantOverrides"),
        "block_size": extra.get("BlockSize", 0),
        "model": probing.model("g (float[1] x) => (float[1] y) { y = Identity(x) }", opset),
    }
    if opset == 10:  # Of this one it only warns, and it will do that again.
        offered["model"].opset_import[0].version = 11
    before = walk.default_opset(offered["model"])
    wanted = walk.default_opset(
        update(**{k: v for k, v in offered.items() if k in inspect.signature(update).parameters})
    )
    return None if wanted == before else wanted


def _quantize(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    arguments, source = call.arguments, call.arguments["model_input"]
    extra = arguments["extra_options"] or {}
    is_static = "calibration_data_reader" in arguments
    request = Request.of_entry_point(arguments, passed={*list(arguments)[: len(args)], *kwargs})
    worker.start()  # It gets ready while the model is loaded and calibrated.
    with weights.scratch() as store:
        model = open_model(source, store)
        run_steps(ON_LOAD, model, label(source), is_static and arguments["calibration_data_reader"] is not None)
        if is_path(arguments["model_output"]):
            require_writable(Path(os.fsdecode(arguments["model_output"])))
        model = annotated(model)
        if isinstance(source, ModelProto):
            mark_as_reloaded(model)
        as_given = model.SerializeToString()
        if opset := _opset_that_upstream_wants(model, arguments):
            mark_as_reloaded(model := annotated(upgraded(model, opset)))
        model = rewritten(model, request)
        arguments.update(request.changed_arguments())

        light_path = None
        if any(may_stay(request) for may_stay in steps(WEIGHTS_STAY_ON_DISK)):
            light_path = arguments["model_input"] = store.stage(model) if is_static else store.write(model)
        elif model.SerializeToString() != as_given:
            arguments["model_input"] = saving.save_scratch(model, store)
        has_cache = arguments.get("calibration_cache_path") is not None
        ranges_only = not extra.get("CalibStridedMinMax") and not has_cache
        reader = arguments["calibration_data_reader"] if has_cache else None
        samples = KeptSamples(model.graph, [value.name for value in model.graph.output])
        job = Job(store, source_path(source), model, request, light_path, ranges_only, samples, reader)
        with bound(RUNNING_JOB, job), weights.using(store if light_path else None):
            return proceed(*call.args, **call.kwargs)


def _rewrite_in_place(model: ModelProto, request: Request) -> None:
    with weights.scratch() as store:
        light = store.set_aside(model)
        as_given = light.SerializeToString()
        result = rewritten(light, request)
        if result.SerializeToString() != as_given:
            store.bring_all_in(result)
            model.CopyFrom(result)


def _construct_quantizer(proceed: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(proceed, *args, **kwargs)
    arguments = call.arguments
    model = arguments["model"]
    if arguments["extra_options"] is None:
        arguments["extra_options"] = {}
    if not RUNNING_JOB.get() and model.producer_name != SUBGRAPH_PRODUCER and not saving.has_unloaded_data(model):
        # Like upstream, we edit a model that its loader has marked, and a copy of any other.
        module = seams.upstream("quantization.base_quantizer")
        if not module.model_has_infer_metadata(model):
            model = arguments["model"] = module.save_and_reload_model_with_shape_infer(copy_of(model))
        request = Request.of(mode_of(arguments.get("mode")), arguments)
        _rewrite_in_place(model, request)
        arguments.update(request.changed_arguments())
    proceed(*call.args, **call.kwargs)


def _construct_calibrator(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> None:
    proceed(calibrator, *args, **kwargs)
    if job := RUNNING_JOB.get():
        calibrator._ortquant_job = job
    elif not saving.has_unloaded_data(calibrator.model):
        op_types = NameList(calibrator.op_types_to_calibrate or static_op_types())
        _rewrite_in_place(calibrator.model, Request(Mode.CALIBRATION, op_types))


def _create_calibrator(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    job = RUNNING_JOB.get()
    return search_hooks.create_calibrator(proceed, job.model, *args, **kwargs) if job else proceed(*args, **kwargs)


def _outside_the_job(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    """Read the samples as if no job were running, as the user's reader may call these tools itself."""
    with bound(RUNNING_JOB, None), weights.using(None):
        return proceed(*args, **kwargs)


_SETTINGS = "weight_qType activation_qType tensors_range nodes_to_quantize nodes_to_exclude op_types_to_quantize"
_QDQ, _OPERATORS = (f"model per_channel reduce_range {own}{_SETTINGS} extra_options" for own in ("", "mode static "))
CONSTRUCTORS = seams.qdq("__init__", _QDQ), seams.operators("__init__", _OPERATORS)
JOB = Host(
    "job",
    tuple(
        Patch(target, around, QUANTIZER_RELEASES)
        for target, around in (
            *((target, _quantize) for target in seams.ENTRY_POINTS),
            *((target, _construct_quantizer) for target in CONSTRUCTORS),
            (seams.CALIBRATOR_INIT, _construct_calibrator),
            (seams.CREATE_CALIBRATOR, _create_calibrator),
            (seams.MINMAX_COLLECT, _outside_the_job),
            (seams.HISTOGRAM_COLLECT, _outside_the_job),
        )
    ),
)
# Gets the model as it was loaded, its name in messages, and whether the job must run it in a session.
ON_LOAD = Stage[Callable[[ModelProto, str, bool], None]]("job: on load", JOB)
# Edits the model, and returns whether its annotations must be inferred again.
REWRITE = Stage[Callable[[ModelProto, Request], bool]]("job: rewrite", JOB, observer=observe_model)
# Returns whether upstream may get the model without its large weights. The step's fix then serves them on demand.
WEIGHTS_STAY_ON_DISK = Stage[Callable[[Request], bool]]("job: weights stay on disk", JOB)
