"""The caller's ModelProto comes back as it was. Upstream edits it, or strips its weights as it saves it on the way."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.qnn import calls
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _hand_over_a_copy(proceed: Any, model_input: Any, *args: Any, **kwargs: Any) -> Any:
    return proceed(copy_of(model_input) if isinstance(model_input, ModelProto) else model_input, *args, **kwargs)


def _probe() -> bool:
    source = probing.model(calls.ONE_LAYER, w=(32, 32))
    calls.preprocessed(given := copy_of(source), as_file=False)
    return given != source


FIX = Fix(
    name="qnn-callers-model",
    kind=Kind.CORRECTNESS,
    fault="`qnn_preprocess_model` edits the caller's ModelProto, and from 1.24 on empties its weights.",
    releases=">=1.18,!=1.23.*",
    probe=_probe,
    cure=(Patch(seams.late(seams.QNN, "qnn_preprocess_model", "model_input"), _hand_over_a_copy),),
)
