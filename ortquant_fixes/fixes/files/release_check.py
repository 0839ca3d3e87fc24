"""A model that is newer than the installed onnxruntime is refused at once, by name."""

from __future__ import annotations

import functools

from onnx import ModelProto, helper

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, release
from ortquant_fixes.fixes.files.opening import ON_LOAD
from ortquant_fixes.fixes.hosts import sessions
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Fix, Step

_OLD_IR_VERSION, _OLD_OPSET = 7, 13
_IDENTITY = "g (float[1] x) => (float[1] y) { y = Identity(x) }"


@functools.cache
def _loads(ir_version: int, domain: str, opset: int) -> bool:
    """onnxruntime does not publish its limits, so it is asked."""
    model = probing.model(_IDENTITY, _OLD_OPSET if domain else opset)
    model.ir_version = ir_version
    if domain:
        model.opset_import.append(helper.make_opsetid(domain, opset))
    try:
        sessions.open_session(model.SerializeToString(), sessions.options())
    except Exception as error:
        return "NOT_IMPLEMENTED" in str(error)  # A missing kernel for Identity says nothing of the user's model.
    return True


def _check(model: ModelProto, label: str, _weights: Weights) -> ModelProto:
    too_new = []
    if model.ir_version > _OLD_IR_VERSION and not _loads(model.ir_version, "", _OLD_OPSET):
        too_new.append(f"IR version {model.ir_version}")
    for entry in model.opset_import:
        domain = "" if entry.domain in walk.DEFAULT_DOMAINS else entry.domain
        is_recent = entry.version > _OLD_OPSET if not domain else domain == "ai.onnx.ml"
        if not is_recent or _loads(_OLD_IR_VERSION, domain, entry.version):
            continue
        if not domain or any(node.domain == domain for node in walk.nodes(model.graph)):
            too_new.append(f"opset {entry.version} {domain}".strip())
    if too_new:
        raise OrtQuantError(
            f"{label} has {' and '.join(too_new)}, newer than onnxruntime {release.version()} supports. "
            "Upgrade onnxruntime, or export the model for an older version."
        )
    return model


def _probe() -> bool:
    try:
        probing.preprocessed(probing.model(_IDENTITY, ir_version=99))
    except Exception as error:
        return "in.onnx" not in str(error)
    return True


FIX = Fix(
    name="release-check",
    fault="A model that is too new for the installed onnxruntime fails late, under a temporary name, or not at all.",
    releases=">=1.16",
    probe=_probe,
    steps=(Step(ON_LOAD, _check),),
    needs=("preprocess-files",),
)
