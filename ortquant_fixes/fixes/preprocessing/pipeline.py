"""`quant_pre_process`, written afresh so that weights stay on disk and each stage can be repaired.

In order: load, `BEFORE` steps, the release's opset upgrade, symbolic inference, the optimizer (with `RESCUE` steps
if it fails), onnx's inference, `AFTER` steps, save.
"""

from __future__ import annotations

import inspect
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError, one_line, warn
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.files.opening import annotated, mark_as_reloaded, open_model, source_path
from ortquant_fixes.fixes.hosts import sessions
from ortquant_fixes.fixes.hosts.optimizer import optimized
from ortquant_fixes.fixes.release import release_is
from ortquant_fixes.fixes.shapes.loop import SET_ASIDE_VALUES, IncompleteInferenceError
from ortquant_fixes.graph import saving, walk
from ortquant_fixes.graph.data_files import require_inside
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.loading import label
from ortquant_fixes.graph.opsets import upgraded
from ortquant_fixes.graph.transaction import require_writable
from ortquant_fixes.graph.weights import Weights, scratch
from ortquant_fixes.patching.fix import Fix, Patch, Stage
from ortquant_fixes.patching.selection import steps


@dataclass
class Run:
    """One call. `options` are its arguments by name; `notes` end up in one warning."""

    options: dict[str, Any]
    weights: Weights
    label: str
    source: ModelProto
    notes: list[str] = field(default_factory=list)
    optimizer_error: Exception | None = None


def _upgrade_as_release_does(model: ModelProto, run: Run) -> ModelProto:
    newest_upgraded = 10 if release_is(">=1.24") else 9 if release_is(">=1.23") else 6
    if (walk.default_opset(model) or 11) > newest_upgraded:
        return model
    try:
        model = annotated(upgraded(copy_of(model), 11))
    except OrtQuantError as error:
        run.notes.append(f"{error} It keeps its opset.")
        return model
    mark_as_reloaded(model)
    return model


def _infer_symbolically(model: ModelProto, run: Run) -> ModelProto:
    settings = (run.options[name] for name in ("int_max", "auto_merge", "guess_output_rank", "verbose"))
    try:
        result = probing.upstream("tools.symbolic_shape_infer").SymbolicShapeInference.infer_shapes(model, *settings)
    except IncompleteInferenceError as error:
        return error.model
    return result or model


def _operator_counts(model: ModelProto) -> Counter[str]:
    return Counter(node.op_type for node in walk.nodes(model.graph))


def _optimize(model: ModelProto, run: Run) -> ModelProto:
    rescues = iter(steps(RESCUE))
    while True:
        try:
            result = optimized(model, run.weights)
            break
        except OSError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class.
            run.optimizer_error = error
            if not any(rescue(model, run) for rescue in rescues):
                node = sessions.unregistered_node(model, error)
                reason = one_line(error) if node is None else sessions.library_advice(node)
                run.notes.append(f"onnxruntime's optimizer failed, so the model stays unoptimized: {reason}")
                return model
    run.optimizer_error = None
    # These releases throw the optimizer's work away without symbolic inference, which is right only if it did none.
    discards = run.options["skip_symbolic_shape"] and release_is(">=1.24,<1.31")
    return model if discards and _operator_counts(result) == _operator_counts(model) else result


def transform(model: ModelProto, run: Run) -> ModelProto:
    """Upstream's three stages. The argument may be edited."""
    model = _upgrade_as_release_does(model, run)
    if not run.options["skip_symbolic_shape"]:
        model = _infer_symbolically(model, run)
    if not run.options["skip_optimization"]:
        model = _optimize(model, run)
    if not run.options["skip_onnx_shape"]:
        try:
            model = onnx.shape_inference.infer_shapes(model)
        except onnx.shape_inference.InferenceError as error:
            run.notes.append(f"onnx's shape inference failed: {one_line(error)}")
    return model


def _arguments(upstream: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Path, dict[str, Any]]:
    call = inspect.signature(upstream).bind(*args, **kwargs)
    call.apply_defaults()
    options = {**call.arguments, **call.arguments.get("deprecated_kwargs", {})}
    source = options.get("input_model")
    source = options.get("input_model_path") if source is None else source
    if source is None or options["output_model_path"] is None:
        raise OrtQuantError("quant_pre_process needs an input model and output_model_path.")
    return source, Path(options["output_model_path"]), options


def _preprocess(proceed: Any, *args: Any, **kwargs: Any) -> None:
    source, output, options = _arguments(proceed, args, kwargs)
    external = None
    if options["save_as_external_data"]:
        location = options["external_data_location"] and os.fspath(options["external_data_location"])
        external = saving.External(
            location, options["all_tensors_to_one_file"], options["external_data_size_threshold"]
        )
    with scratch() as weights:
        model = open_model(source, weights)
        require_writable(output)
        if external and external.location and external.one_file:
            require_inside(external.location, output)
        run = Run(options, weights, label(source), copy_of(model))
        for step in steps(BEFORE):
            step(model, run)
        model = transform(model, run)
        for step in steps(AFTER):
            model = step(model, run)
        probing.upstream("quantization.quant_utils").add_pre_process_metadata(model)
        if run.notes:
            warn(f"{run.label}: {' '.join(dict.fromkeys(run.notes))}")
        saving.save(model, output, weights, external, source_path(source))


_PATCHES = (
    Patch(
        seams.seam("shape_inference", "quant_pre_process", "input_model_path output_model_path"), _preprocess, "<1.18"
    ),
    Patch(seams.seam("shape_inference", "quant_pre_process", "input_model output_model_path"), _preprocess, ">=1.18"),
    SET_ASIDE_VALUES,
)
BEFORE = Stage(*_PATCHES)  # (model, run): edits the model.
RESCUE = Stage(*_PATCHES)  # (model, run) -> whether it edited the model, so that another try is worthwhile.
AFTER = Stage(*_PATCHES)  # (model, run) -> model


def _probe() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=(32, 32))
    with probing.saved(source) as paths:
        for _ in range(2):
            probing.upstream("quantization.shape_inference").quant_pre_process(*paths, save_as_external_data=True)
        return Path(paths[1]).with_name("w").stat().st_size > 32 * 32 * 4


FIX = Fix(
    name="preprocess-files",
    fault="Preprocessing loses external weights, half writes its output, stops at 2 GB and hides a failed optimizer.",
    releases=">=1.16",
    probe=_probe,
    patches=_PATCHES,
)
