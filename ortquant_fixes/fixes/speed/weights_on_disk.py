"""Keep the large weights on disk while upstream calibrates and quantizes, and read each one when it is needed.

Upstream's code then works on a "light" model, in which large initializers are only references to a file. Other people's
code would not expect those, so this fix is off whenever such code takes part.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import pipeline, shape_loop
from ortquant_fixes.fixes.hosts.job import RUNNING_JOB, WEIGHTS_STAY_ON_DISK, Job
from ortquant_fixes.fixes.hosts.opening import reloaded
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind, Patch, Step


def _may_stay_on_disk(request: Request) -> bool:
    return not request.extra.get("SmoothQuant")  # That hands the model to another package.


def _light_job() -> Job | None:
    """Return the running job, if it has given upstream a model whose large weights stay on disk."""
    job = RUNNING_JOB.get()
    return job if job and job.light_path else None


def _load(proceed: Any, model_path: Path) -> Any:
    """Return a copy of the job's model, which is in memory with its shapes inferred, instead of loading its file."""
    job = _light_job()
    return copy_of(job.model) if job and Path(model_path) == job.light_path else proceed(model_path)


def _reload(proceed: Any, model: ModelProto) -> Any:
    """Infer the model's shapes without saving and loading it, as upstream would."""
    job = _light_job()
    return reloaded(job.weights.set_aside(model)) if job else proceed(model)


def _weight_values(proceed: Any, initializer: TensorProto) -> Any:
    is_on_disk = weights.current() and weights.is_external(initializer) and initializer.data_type in FLOAT_TYPES
    return weights.to_array(initializer) if is_on_disk else proceed(initializer)


def _calibrate_beside_weights(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> None:
    """Have the augmented model written to the folder of the weights' file, to which it refers."""
    proceed(calibrator, *args, **kwargs)
    if job := _light_job():
        calibrator.augmented_model_path = str(job.weights.new_path())
        calibrator.use_external_data_format = False


def _probe() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=(32, 32))
    # Two loads are needed: one of the input, and the probe's own load of the result.
    return probing.calls(lambda: probing.dynamic(source), "load_model") > 2


QUANTIZE_WEIGHTS = Fix(
    name="quantize-weights",
    kind=Kind.SPEED,
    fault="Quantization saves and loads all weights again at each stage.",
    probe=_probe,
    cure=(
        Step(WEIGHTS_STAY_ON_DISK, _may_stay_on_disk),
        Patch(seams.LOAD, _load),
        Patch(seams.RELOAD, _reload),
        Patch(seams.WEIGHT_VALUES, _weight_values),
        Patch(seams.CALIBRATOR_INIT, _calibrate_beside_weights),
    ),
    relies_on=(seams.CALIBRATION, seams.QUANTIZER),
    needs=("whole-outputs", "gemm-to-matmul"),
)


# preprocess-weights: Keep the large weights on disk during preprocessing. Symbolic shape inference copies its model for
# each subgraph and each pass, and decodes weights whose values it never needs. With this fix it gets a model in which
# large initializers are only references to a file.


def _probe_preprocessing() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = Add(x, w) }", w=np.ones((32, 32), "f"))
    source.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 32
    return probing.calls(lambda: probing.preprocessed(source), onnx.numpy_helper.to_array.__name__) > 0


PREPROCESS_WEIGHTS = Fix(
    name="preprocess-weights",
    kind=Kind.SPEED,
    fault="Shape inference copies and decodes weights that it has no use for.",
    releases=">=1.16",
    probe=_probe_preprocessing,
    cure=(
        Step(pipeline.WEIGHTS_STAY_ON_DISK, lambda _run: True),
        shape_loop.LIGHT_MODELS,
    ),
    relies_on=(seams.SHAPES, seams.PREPROCESSING),
    needs=("preprocess-stages",),
)
