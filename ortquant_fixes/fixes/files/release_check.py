"""A model that is newer than the installed onnxruntime is named at once, and refused if the job cannot go on."""

from __future__ import annotations

import functools

import onnx
from onnx import ModelProto, helper

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import ON_LOAD
from ortquant_fixes.fixes.hosts.pipeline import BEFORE, Run
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime import release, sessions
from ortquant_fixes.runtime.release import release_is

_OLD_IR_VERSION, _OLD_OPSET = 7, 13
_IDENTITY = "g (float[1] x) => (float[1] y) { y = Identity(x) }"


@functools.cache
def _is_supported(ir_version: int, domain: str, opset: int) -> bool:
    """Whether onnxruntime loads a tiny model of these versions. It has no function that states its limits."""
    model = probing.model(_IDENTITY, _OLD_OPSET if domain else opset)
    model.ir_version = ir_version
    if domain:
        model.opset_import.append(helper.make_opsetid(domain, opset))
    error = sessions.load_error(model.SerializeToString())
    return error is None or "NOT_IMPLEMENTED" in str(error)  # A missing kernel says nothing of the user's model.


def _check(model: ModelProto, label: str, needs_session: bool) -> None:
    too_new = []
    if model.ir_version > _OLD_IR_VERSION and not _is_supported(model.ir_version, "", _OLD_OPSET):
        too_new.append(f"IR version {model.ir_version}")
    for entry in model.opset_import:
        domain = "" if entry.domain in walk.DEFAULT_DOMAINS else entry.domain
        is_recent = entry.version > _OLD_OPSET if not domain else domain == "ai.onnx.ml"
        if not is_recent or _is_supported(_OLD_IR_VERSION, domain, entry.version):
            continue
        if not domain or any(node.domain == domain for node in walk.nodes(model.graph)):
            too_new.append(f"opset {entry.version} {domain}".strip())
    if not too_new:
        return
    message = (
        f"{label} has {' and '.join(too_new)}, newer than onnxruntime {release.version()} supports. "
        "Upgrade onnxruntime, or export the model for an older version."
    )
    is_known_to_onnx = (
        model.ir_version <= onnx.IR_VERSION and (walk.default_opset(model) or 0) <= onnx.defs.onnx_opset_version()
    )
    if needs_session or not is_known_to_onnx:
        raise OrtQuantError(message)
    warn(message)  # The result may be meant for a later runtime.


def _check_before_preprocessing(model: ModelProto, run: Run) -> None:
    # Later releases go on without the optimizer.
    _check(model, run.label, not run.options["skip_optimization"] and release_is("<1.31"))


def _probe() -> bool:
    source = probing.model(_IDENTITY, ir_version=99)
    return not probing.complains(lambda: probing.preprocessed(source, skip_optimization=True), "99")


RELEASE_CHECK = Fix(
    name="release-check",
    kind=Kind.DIAGNOSIS,
    fault="A model that is too new for the installed onnxruntime fails late, under a temporary name, or not at all.",
    releases=">=1.16",
    probe=_probe,
    cure=(
        Step(ON_LOAD, _check),
        Step(BEFORE, _check_before_preprocessing),
    ),
)
