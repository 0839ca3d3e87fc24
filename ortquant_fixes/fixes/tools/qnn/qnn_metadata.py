"""A model's metadata is set aside while upstream optimizes it, as upstream crashes on any."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.qnn import calls
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _by_key(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _optimize(proceed: Any, model: ModelProto, *args: Any, **kwargs: Any) -> Any:
    metadata = _by_key(model)
    model.ClearField("metadata_props")
    try:
        result = proceed(model, *args, **kwargs)
    finally:
        helper.set_model_props(model, metadata)
    helper.set_model_props(result, _by_key(result) | metadata)
    return result


def _probe() -> bool:
    source = probing.model(calls.ONE_LAYER, w=(32, 32))
    helper.set_model_props(source, {"labels": "cat, dog"})
    return "labels" not in _by_key(calls.preprocessed(source))


FIX = Fix(
    name="qnn-metadata",
    kind=Kind.CORRECTNESS,
    fault="`qnn_preprocess_model` crashes on a model with `metadata_props`.",
    releases=">=1.24",
    probe=_probe,
    cure=(Patch(seams.late(seams.QNN, "save_and_reload_optimize_model", "model"), _optimize),),
)
