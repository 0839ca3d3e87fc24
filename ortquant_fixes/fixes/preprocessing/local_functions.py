"""Inline model-local functions, so that the operators inside them get types and are quantized like any others."""

from __future__ import annotations

from dataclasses import replace

from onnx import ModelProto, NodeProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.pipeline import AFTER, RESCUE, Run, transform
from ortquant_fixes.fixes.hosts.request import Request, static_op_types
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.functions import called_key, called_nodes, inline_functions, local_functions
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.types import is_typed
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime import sessions

# The domain of onnxruntime-extensions: a library for it is known to exist.
_EXTENSIONS = "ai.onnx.contrib"


def _needs_inlining(model: ModelProto) -> bool:
    inner = list(called_nodes(model))
    op_types = static_op_types() if inner else set()
    return any(node.op_type in op_types or node.domain not in walk.DEFAULT_DOMAINS for node in inner)


def _inline_for_optimizer(model: ModelProto, _run: Run) -> bool:
    if not any(True for _ in called_nodes(model)):
        return False
    inline_functions(model)
    return True


def _require_library(model: ModelProto, run: Run) -> bool:
    """Refuse a model whose optimization failed because a custom operator library is missing.

    That is certain for an operator of onnxruntime-extensions, or one inside a function. Any other unknown operator may
    belong to an execution provider that is not installed here, and only gets a warning.
    """
    node = sessions.unregistered_node(model, run.optimizer_error) if run.optimizer_error else None
    wrapped = {called_key(inner) for inner in called_nodes(run.source)}
    if node is not None and (node.domain == _EXTENSIONS or called_key(node) in wrapped):
        raise OrtQuantError(f"{run.label} cannot be optimized. {sessions.library_advice(node)}")
    return False


def _inline_what_is_left(model: ModelProto, run: Run) -> ModelProto:
    """Inline the functions that the optimizer left. It runs first, so that its nodes get upstream's names."""
    if _needs_inlining(model):
        inline_functions(model)
        return transform(model, run)
    typed = {name for name, value in walk.value_infos(model.graph).items() if is_typed(value.type)}
    custom = {called_key(node) for node in called_nodes(run.source) if node.domain not in walk.DEFAULT_DOMAINS}
    if any(called_key(node) in custom and not typed.issuperset(node.output) for node in model.graph.node):
        return transform(model, replace(run, options={**run.options, "skip_optimization": True}))
    return model


def _nodes_of_call(producers: dict[str, NodeProto], call: NodeProto) -> list[NodeProto]:
    """Return the nodes that an inlined function call became, which are those between its inputs and its outputs."""
    found, pending, seen = [], list(call.output), set(call.input)
    while pending:
        name = pending.pop()
        if name not in seen and name in producers:
            found.append(producers[name])
            seen.update(producers[name].output)
            pending += walk.reads(producers[name])
    return found


def _inline_for_quantizer(model: ModelProto, request: Request) -> bool:
    inner = list(called_nodes(model))
    if not any(request.covers_type(node.op_type) or node.domain not in walk.DEFAULT_DOMAINS for node in inner):
        return False
    functions = local_functions(model)
    listed = [copy_of(n) for n in walk.nodes(model.graph) if called_key(n) in functions and request.lists(n.name)]
    inline_functions(model)
    names = Names.of_nodes(model.graph)
    producers = dataflow.producers(walk.nodes(model.graph))
    for call in listed:  # Listing a call in the options selects all nodes of its body.
        for node in _nodes_of_call(producers, call):
            node.name = node.name or names.fresh(f"{call.name}_{node.op_type}")
            request.alias(call.name, [node.name])
    return True


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { c = MatMul(a, b) }"""
    return probing.lacks(probing.preprocessed(probing.model(text, w=(4, 4)), skip_optimization=True), "MatMul")


LOCAL_FUNCTIONS = Fix(
    name="local-functions",
    fault="Operators inside local functions stay float without a warning, and a function that wraps a custom operator "
    "gets no type.",
    releases=">=1.16",
    probe=_probe,
    cure=(
        Step(RESCUE, _inline_for_optimizer),
        Step(RESCUE, _require_library),
        Step(AFTER, _inline_what_is_left),
        Step(REWRITE, _inline_for_quantizer),
    ),
)
