"""The caller's model and options come back as they were.

Upstream adds to the options, and strips the weights from a model that it saves on the way.
"""

from __future__ import annotations

import copy
from typing import Any

from onnx import ModelProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.opening import reloaded
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.selection import bind


def _hand_over_copies(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    # Not a deep copy: an option may hold anything, and someone's operator class may share it with the caller.
    call.arguments["extra_options"] = copy.copy(call.arguments["extra_options"])
    if isinstance(call.arguments["model_input"], ModelProto):
        call.arguments["model_input"] = copy_of(call.arguments["model_input"])
    return proceed(*call.args, **call.kwargs)


def _reload(_proceed: Any, model: ModelProto) -> ModelProto:
    with weights.scratch() as store:
        result = reloaded(store.set_aside(model))
        store.bring_all_in(result)
    return result


def _reload_a_copy(proceed: Any, model: ModelProto, *args: Any, **kwargs: Any) -> Any:
    return proceed(copy_of(model), *args, **kwargs)


def _probe() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=(32, 32))
    given, options = copy_of(source), {"WeightSymmetric": True}
    with probing.saved(source) as (_, output):
        seams.upstream().quantize_dynamic(given, output, extra_options=options)
    return given != source or len(options) > 1


_COPIES = tuple(Patch(target, _hand_over_copies) for target in seams.ENTRY_POINTS)
CALLERS_OBJECTS = Fix(
    name="callers-objects",
    fault="Quantization edits the caller's ModelProto and `extra_options`.",
    probe=_probe,
    cure=(
        *_COPIES,
        Patch(seams.RELOAD, _reload, replaces=True),
    ),
    relies_on=(seams.QUANTIZER.only("load_model_with_shape_infer"),),
    fallback=(*_COPIES, Patch(seams.RELOAD, _reload_a_copy)),
    report="microsoft/onnxruntime#23268",
)
