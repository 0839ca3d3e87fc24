"""A replacement for the stages of `quant_pre_process` that passes the model between them in memory.

The stages are the release's opset upgrade, symbolic shape inference, the optimizer, and onnx's shape inference.
Upstream passes the model on through files. On the way it loses external weights, discards the optimizer's result or
hides its failure, and it cannot handle models above 2 GB.
"""

from __future__ import annotations

import logging
import warnings
from collections import Counter

import onnx
from onnx import ModelProto, helper

from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.opening import reloaded
from ortquant_fixes.fixes.hosts.pipeline import PIPELINE, RESCUE, TRANSFORM, WEIGHTS_STAY_ON_DISK, Run
from ortquant_fixes.fixes.hosts.shape_loop import IncompleteInferenceError
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.opsets import upgraded
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.patching.selection import steps
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.optimizer import optimized
from ortquant_fixes.runtime.release import release_is

_LOG = logging.getLogger("onnxruntime.quantization.shape_inference")


def _upgrade_as_release_does(model: ModelProto, run: Run) -> ModelProto:
    """Upgrade an old model to opset 11, as upstream does. Which opsets count as old depends on the release."""
    if release_is(">=1.24"):
        newest_upgraded = 10
    elif release_is(">=1.23"):
        newest_upgraded = 9
    else:
        newest_upgraded = 6
    if (walk.default_opset(model) or 11) > newest_upgraded:
        return model
    try:
        return reloaded(upgraded(copy_of(model), 11))
    except OrtQuantError as error:
        run.notes.append(f"{error} It keeps its opset.")
        return model


def _infer_symbolically(model: ModelProto, run: Run) -> ModelProto:
    _LOG.info("Performing symbolic shape inference...")
    weights_stay_on_disk = any(may_stay(run) for may_stay in steps(WEIGHTS_STAY_ON_DISK))
    if not weights_stay_on_disk:
        run.weights.bring_all_in(model)
    # Older releases import the class into the module, where a patcher may have replaced it.
    kind = getattr(seams.upstream("quantization.shape_inference"), "SymbolicShapeInference", None)
    kind = kind or seams.upstream("tools.symbolic_shape_infer").SymbolicShapeInference
    settings = (run.options[name] for name in ("int_max", "auto_merge", "guess_output_rank", "verbose"))
    try:
        result: ModelProto = kind.infer_shapes(model, *settings) or model
    except IncompleteInferenceError as error:
        result = error.model
    return result if weights_stay_on_disk else run.weights.set_aside(result)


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
                _LOG.error("The optimizer failed: %s", one_line(error))
                run.notes.append(f"onnxruntime's optimizer failed, so the model stays unoptimized: {reason}")
                return model
    run.optimizer_error = None
    # With skip_symbolic_shape, these releases discard the optimized model by mistake. Where the optimizer changed no
    # operator that does no harm, and we keep their bytes.
    discards = run.options["skip_symbolic_shape"] and release_is(">=1.24,<1.31")
    return model if discards and _operator_counts(result) == _operator_counts(model) else result


def _transform(model: ModelProto, run: Run) -> ModelProto:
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
    seams.upstream("quantization.shape_inference").add_pre_process_metadata(model)
    return model


def _probe() -> bool:
    source = probing.model("g (float[2] x) => (float[2] y) { y = example.Mystery(x) }")
    source.opset_import.append(helper.make_opsetid("example", 1))
    # The optimizer cannot load this. The model must come back all the same, and the caller be told.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        probing.preprocessed(source, skip_symbolic_shape=True)
    return not any("Mystery" in str(each.message) for each in caught)


PREPROCESS_STAGES = Fix(
    name="preprocess-stages",
    fault="Between its stages, preprocessing loses external weights, discards the optimizer's result or hides its "
    "failure.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(TRANSFORM, _transform),),
    relies_on=(seams.PREPROCESSING,),
    fallback=(PIPELINE,),
    report="microsoft/onnxruntime#23558",
)
