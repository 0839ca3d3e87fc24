"""A preprocessed model is checked, and what is wrong with it or unknown about it is said."""

from __future__ import annotations

from onnx import ModelProto, NodeProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.pipeline import AFTER, Run
from ortquant_fixes.fixes.hosts.shape_loop import is_needed
from ortquant_fixes.graph import verify, walk
from ortquant_fixes.graph.types import is_ranked
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime import sessions


def _first_unknown(model: ModelProto) -> NodeProto | None:
    known = {name for name, value in walk.value_infos(model.graph).items() if is_ranked(value.type)}
    for node in model.graph.node:
        if any(name and name not in known and is_needed(node, name) for name in node.output[:]):
            return node
    return None


def _is_refused(model: ModelProto, run: Run) -> bool:
    """Whether onnxruntime refuses the model for more than the want of a library or a kernel."""
    error = sessions.load_error(run.weights.stage(model))
    if error is None or sessions.unregistered_node(model, error) is not None:
        return False
    return "No Op registered" not in str(error) and "NOT_IMPLEMENTED" not in str(error)


def _verify(model: ModelProto, run: Run) -> ModelProto:
    before, after = verify.stubbed(run.source), verify.stubbed(model)
    structure = verify.structure_fault(after)
    if structure and not verify.structure_fault(before):
        raise OrtQuantError(
            f"Preprocessing made {run.label} invalid, so nothing was written: {structure} "
            "Try skip_optimization or skip_symbolic_shape, and report this."
        )
    if fault := structure or verify.type_fault(after):
        # onnx's checker is stricter than onnxruntime, which runs some models that it rejects.
        if _is_refused(model, run):
            raise OrtQuantError(f"{run.label} fails verification, so nothing was written: {fault} Mend that node.")
        run.notes.append(f"The model fails onnx's verification, though a runtime may accept it: {fault}")
    if not run.options["skip_symbolic_shape"] and (node := _first_unknown(model)) is not None:
        run.notes.append(f"The shape or type from the {walk.describe(node)} is unknown; what follows may stay float.")
    return model


def _probe() -> bool:
    source = probing.model("g (float[2] x, int64[2] i) => (float[2] y) { y = Add(x, i) }")
    return not probing.complains(
        lambda: probing.preprocessed(source, skip_optimization=True, skip_symbolic_shape=True), "Add"
    )


VERIFICATION = Fix(
    name="verification",
    kind=Kind.DIAGNOSIS,
    fault="A model with wrong types or an invalid node is passed on in silence.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(AFTER, _verify),),
)
