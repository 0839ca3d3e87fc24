"""`quantize_static` and `quantize_dynamic` work on a private copy, loaded once, with its weights left on disk."""

from __future__ import annotations

import copy
import inspect
import os
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.files.opening import annotated, mark_as_reloaded, open_model, source_path
from ortquant_fixes.fixes.hosts import range_reuse
from ortquant_fixes.fixes.job import JOB, Job, bound
from ortquant_fixes.fixes.quantizer.preparation import Request, prepare
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.loading import load
from ortquant_fixes.graph.opsets import upgraded
from ortquant_fixes.graph.transaction import require_writable
from ortquant_fixes.patching.fix import Fix, Patch


def _opset_that_upstream_wants(model: ModelProto, arguments: dict[str, Any]) -> int | None:
    """Its own upgrade would go through files that our weights are not in, so it is shown an empty model."""
    update = getattr(probing.upstream("quantization.quant_utils"), "update_opset_version", None)
    opset = walk.default_opset(model)
    if update is None or opset is None:
        return None
    extra = arguments["extra_options"] if "activation_type" in arguments else {}
    offered = {
        **arguments,
        "tensor_quant_overrides": extra.get("TensorQuantOverrides"),
        "block_size": extra.get("BlockSize", 0),
        "model": probing.model("g (float[1] x) => (float[1] y) { y = Identity(x) }", opset),
    }
    wanted = walk.default_opset(
        update(**{k: v for k, v in offered.items() if k in inspect.signature(update).parameters})
    )
    return None if wanted == opset else wanted


def _quantize(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(proceed).bind(*args, **kwargs)
    call.apply_defaults()
    arguments = call.arguments
    source, extra = arguments["model_input"], copy.deepcopy(arguments["extra_options"] or {})
    arguments["extra_options"] = extra
    with weights.scratch() as store:
        model = annotated(open_model(source, store))
        if isinstance(arguments["model_output"], (str, os.PathLike)):
            require_writable(Path(arguments["model_output"]))
        if isinstance(source, ModelProto):
            mark_as_reloaded(model)
        if opset := _opset_that_upstream_wants(model, arguments):
            mark_as_reloaded(model := annotated(upgraded(model, opset)))
        request = Request.of_entry_point(arguments)
        model = prepare(model, request)
        arguments.update(request.node_lists())
        path = store.stage(model) if "calibration_data_reader" in arguments else store.write(model)
        ranges_only = not extra.get("CalibStridedMinMax") and arguments.get("calibration_cache_path") is None
        with bound(JOB, Job(store, source_path(source), model, path, extra, ranges_only)):
            return proceed(**{**arguments, "model_input": path})


def _load(_proceed: Any, model_path: Path) -> ModelProto:
    """Upstream writes `<name>-inferred.onnx` beside the input, and deletes it."""
    job = JOB.get()
    if job and Path(model_path) == job.path:
        return copy_of(job.model)
    with weights.scratch() as store:
        model = annotated(store.set_aside(load(model_path, store)))
        store.bring_all_in(model)
    return model


def _reload(_proceed: Any, model: ModelProto) -> ModelProto:
    """Older releases strip the weights from their argument."""
    if job := JOB.get():
        mark_as_reloaded(result := annotated(job.weights.set_aside(model)))
        return result
    with weights.scratch() as store:
        mark_as_reloaded(result := annotated(store.set_aside(model)))
        store.bring_all_in(result)
    return result


def _weight_values(proceed: Any, initializer: TensorProto) -> Any:
    is_ours = weights.is_external(initializer) and initializer.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
    return weights.to_array(initializer) if is_ours else proceed(initializer)


def _calibrate_beside_weights(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> None:
    proceed(calibrator, *args, **kwargs)
    if job := JOB.get():
        if "SmoothQuant" in job.options:  # Then upstream calibrates a model of its own making, weights and all.
            calibrator.model = job.weights.set_aside(calibrator.model)
        calibrator.augmented_model_path = str(job.weights.new_path())
        calibrator.use_external_data_format = False


def _bring_in_gemm_weights(proceed: Any, wrapper: Any) -> Any:
    """Upstream's lowering, when it is not replaced, reads these weights past `tensor_proto_to_array`."""
    if job := JOB.get():
        read = {node.input[1] for node in walk.nodes(wrapper.model.graph) if node.op_type == "Gemm"}
        for tensor, _ in walk.tensors(wrapper.model):
            if tensor.name in read and weights.is_external(tensor):
                job.weights.bring_in(tensor)
    return proceed(wrapper)


def _probe() -> bool:
    with probing.saved(probing.model("g (float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=(4, 4))) as paths:
        neighbour = Path(paths[0]).with_name("in-inferred.onnx")
        neighbour.touch()
        probing.upstream().quantize_dynamic(*paths)
        return not neighbour.exists()


FIX = Fix(
    name="read-only-inputs",
    fault="Quantization writes beside its input, edits the caller's objects, and does not explain a bad file.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    patches=(
        Patch(seams.seam("quantize", "quantize_static", "model_input model_output calibration_data_reader"), _quantize),
        Patch(seams.seam("quantize", "quantize_dynamic", "model_input model_output"), _quantize),
        Patch(seams.seam("quant_utils", "load_model_with_shape_infer", "model_path"), _load),
        Patch(seams.seam("quant_utils", "save_and_reload_model_with_shape_infer", "model"), _reload),
        Patch(seams.WEIGHT_VALUES, _weight_values),
        range_reuse.PATCH,
        Patch(seams.CALIBRATOR_INIT, _calibrate_beside_weights),
        Patch(seams.GEMM_LOWERING, _bring_in_gemm_weights),
    ),
    needs=("whole-outputs",),
)
