"""Keep the large weights on disk while upstream calibrates and quantizes, and read each one when it is needed.

Upstream's code then works on a "light" model, in which large initializers are only references to a file. Other people's
code would not expect those, so this fix is off whenever such code takes part.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto

from ortquant_fixes.fixes import probing, seams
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
    """The running job, if it has given upstream a light model."""
    job = RUNNING_JOB.get()
    return job if job and job.light_path else None


def _load(proceed: Any, model_path: Path) -> Any:
    """The job has this model in memory already, with its shapes inferred."""
    job = _light_job()
    return copy_of(job.model) if job and Path(model_path) == job.light_path else proceed(model_path)


def _reload(proceed: Any, model: ModelProto) -> Any:
    """Upstream saves a model and loads it again only to infer its shapes."""
    job = _light_job()
    return reloaded(job.weights.set_aside(model)) if job else proceed(model)


def _weight_values(proceed: Any, initializer: TensorProto) -> Any:
    is_on_disk = weights.current() and weights.is_external(initializer) and initializer.data_type in FLOAT_TYPES
    return weights.to_array(initializer) if is_on_disk else proceed(initializer)


def _calibrate_beside_weights(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> None:
    """The augmented model refers to the weights' file, so it must be written to the same folder."""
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
