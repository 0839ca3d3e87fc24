"""The caller's model and options come back as they were.

The job hands upstream copies of both. Older releases also strip the weights from a model that they reload.
"""

from __future__ import annotations

from typing import Any

from onnx import ModelProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import JOB
from ortquant_fixes.fixes.hosts.opening import annotated, mark_as_reloaded
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _reload(_proceed: Any, model: ModelProto) -> ModelProto:
    with weights.scratch() as store:
        mark_as_reloaded(result := annotated(store.set_aside(model)))
        store.bring_all_in(result)
    return result


def _reload_a_copy(proceed: Any, model: ModelProto, *args: Any, **kwargs: Any) -> Any:
    return proceed(copy_of(model), *args, **kwargs)


def _probe() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=(32, 32))
    given, options = copy_of(source), {"WeightSymmetric": True}
    with probing.saved(source) as (_, output):
        probing.upstream().quantize_dynamic(given, output, extra_options=options)
    return given != source or len(options) > 1


FIX = Fix(
    name="callers-objects",
    kind=Kind.CORRECTNESS,
    fault="Quantization edits the caller's ModelProto and `extra_options`.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        JOB,
        Patch(seams.RELOAD, _reload, replaces=True),
    ),
    relies_on=(seams.QUANTIZER.only("load_model_with_shape_infer"),),
    fallback=(JOB, Patch(seams.RELOAD, _reload_a_copy)),
    split_from=("read-only-inputs",),
)
