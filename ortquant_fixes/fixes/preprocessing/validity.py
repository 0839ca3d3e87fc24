"""Fixes that make a model acceptable to onnxruntime's tools, keep its interface, and verify the preprocessed result."""

from __future__ import annotations

from onnx import ModelProto, NodeProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.pipeline import AFTER, BEFORE, Run
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.fixes.hosts.shape_loop import is_needed
from ortquant_fixes.graph import verify, walk
from ortquant_fixes.graph.edit import copy_of, remove_where
from ortquant_fixes.graph.names import separate_node_names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.graph.types import is_ranked
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime import sessions

# --- repeated-node-names ---
# onnx allows several nodes to have the same name, but onnxruntime does not. Such nodes are renamed.


def _rename_repeated_nodes(model: ModelProto, request: Request) -> bool:
    for name, new_names in separate_node_names(model.graph).items():
        request.alias(name, new_names)
    return False


def _rename_before_optimizing(model: ModelProto, _run: Run) -> None:
    separate_node_names(model.graph)


def _probe_repeated_node_names() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, w)  y = MatMul(h, w) }", w=(4, 4))
    twins = copy_of(source)
    for node in twins.graph.node:
        node.name = "same"
    return probing.differs(source, probing.preprocessed(twins))


REPEATED_NODE_NAMES = Fix(
    name="repeated-node-names",
    fault="Two nodes with the same name make the optimizer and calibration fail.",
    releases=">=1.16",
    probe=_probe_repeated_node_names,
    cure=(
        Step(BEFORE, _rename_before_optimizing),
        Step(REWRITE, _rename_repeated_nodes),
    ),
)


# --- unsorted-nodes ---
# A session runs nodes in any order, but shape inference and the quantizer need them sorted topologically.


def _sort_topologically(model: ModelProto, _context: Run | Request) -> bool:
    return sort_nodes(model.graph)


def _probe_unsorted_nodes() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(h, w)  h = Tanh(x) }", w=(4, 4))
    return probing.differs(source, probing.preprocessed(source, skip_optimization=True))


UNSORTED_NODES = Fix(
    name="unsorted-nodes",
    fault="A model whose nodes are out of order comes out invalid, or partly float.",
    releases=">=1.16",
    probe=_probe_unsorted_nodes,
    cure=(
        Step(BEFORE, _sort_topologically),
        Step(REWRITE, _sort_topologically),
    ),
)


# --- model-inputs ---
# A preprocessed model must have the same inputs and outputs as the original, so changes to them are undone.


def _restore_interface(model: ModelProto, run: Run) -> ModelProto:
    graph, source = model.graph, run.source.graph
    required = {value.name for value in source.input} - {tensor.name for tensor in source.initializer}
    backed = {tensor.name for tensor in graph.initializer}
    # The optimizer leaves a folded initializer behind as an input, which callers would then have to feed.
    remove_where(graph.input, lambda value: value.name not in required and value.name not in backed)
    fit_ir_version(model)
    declared = {value.name: value for value in (*source.input, *source.output)}
    for value in (*graph.input, *graph.output):
        original = declared.get(value.name, value)
        if not is_ranked(value.type) and is_ranked(original.type):
            value.type.CopyFrom(original.type)
    for scope in walk.graphs(graph):  # The checker refuses an annotation without a type.
        remove_where(scope.value_info, lambda value: not value.HasField("type"))
    return model


def _probe_model_inputs() -> bool:
    text = "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { t = Transpose(w)  y = MatMul(x, t) }"
    source = probing.model(text, opset=11, ir_version=3, w=(4, 4))
    return probing.differs(source, probing.preprocessed(source))


MODEL_INPUTS = Fix(
    name="model-inputs",
    fault="An IR 3 model comes out of preprocessing invalid, or with new required inputs.",
    releases=">=1.16",
    probe=_probe_model_inputs,
    cure=(Step(AFTER, _restore_interface),),
)


# --- verification ---
# A preprocessed model is checked. An invalid one is an error, and an unknown shape or type gets a warning.


def _first_node_without_shape(model: ModelProto) -> NodeProto | None:
    known = {name for name, value in walk.value_infos(model.graph).items() if is_ranked(value.type)}
    for node in model.graph.node:
        if any(name and name not in known and is_needed(node, name) for name in node.output[:]):
            return node
    return None


def _is_refused(model: ModelProto, run: Run) -> bool:
    """Return whether onnxruntime fails to load the model for a reason other than a missing library or kernel."""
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
            raise OrtQuantError(f"{run.label} fails verification, so nothing was written: {fault} Correct that node.")
        run.notes.append(f"The model fails onnx's verification, though a runtime may accept it: {fault}")
    if not run.options["skip_symbolic_shape"] and (node := _first_node_without_shape(model)) is not None:
        run.notes.append(f"The shape or type from the {walk.describe(node)} is unknown; what follows may stay float.")
    return model


def _probe_verification() -> bool:
    source = probing.model("g (float[2] x, int64[2] i) => (float[2] y) { y = Add(x, i) }")
    return not probing.complains(
        lambda: probing.preprocessed(source, skip_optimization=True, skip_symbolic_shape=True), "Add"
    )


VERIFICATION = Fix(
    name="verification",
    kind=Kind.DIAGNOSIS,
    fault="Preprocessing writes a model with wrong types or an invalid node without a warning.",
    releases=">=1.16",
    probe=_probe_verification,
    cure=(Step(AFTER, _verify),),
)
