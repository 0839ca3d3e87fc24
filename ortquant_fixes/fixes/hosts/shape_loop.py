"""The main loop of symbolic shape inference. It replaces upstream's, which stops at the first thing it does not know.

A "rule" is upstream's method for one operator, such as `_infer_Reshape`.

For each node:

1. `SKIP_RULE` steps say whether upstream's rule would state something false. If none does, that rule runs.
2. `CORRECT` steps compare the rule's result with another source, and drop what is false.
3. `COMPLETE` steps fill in what is missing, also after a rule that crashed.
4. `VALUES` steps track the contents of small tensors.

`REUSE` steps wrap all of that, and may answer for a node by themselves. A rule that a subclass or a patcher has
supplied always runs, and what it says stands.
"""

from __future__ import annotations

import logging
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes.hosts import shape_merging
from ortquant_fixes.fixes.hosts.shape_view import View, method
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import densify_initializers
from ortquant_fixes.graph.edit import copy_of, remove_where
from ortquant_fixes.graph.order import require_wired, sweeps
from ortquant_fixes.graph.types import dims_of, is_typed
from ortquant_fixes.graph.weights import is_external
from ortquant_fixes.patching.fix import Host, Patch, Stage
from ortquant_fixes.patching.foreign import is_foreign, is_foreign_error, is_upstream, mark_as_foreign
from ortquant_fixes.patching.selection import run_steps, steps
from ortquant_fixes.storage.loading import require_within_limits


class IncompleteInferenceError(OrtQuantError):
    """Raised when a tensor's type cannot be inferred. `model` holds all that could be."""

    model: ModelProto


def _name_input_dims(inference: Any) -> None:
    """Give each dimension of the graph's inputs that has no fixed size a sympy symbol."""
    inference.input_symbols_ = set()
    for value in inference.out_mp_.graph.input:
        kind = value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
        for axis, size in enumerate(dims_of(kind) or ()):
            if isinstance(size, str):
                inference.input_symbols_.add(size)
            elif size is None or size < 0:  # Some exporters write -1 for "any".
                kind.tensor_type.shape.dim[axis].dim_param = str(inference._new_symbolic_dim(value.name, axis))
    symbols = inference.symbolic_dims_
    symbols.update({name: sympy.Symbol(name, integer=True, positive=True) for name in inference.input_symbols_})
    for name in inference.input_symbols_:
        symbols[name] = symbols.get(inference.suggested_merge_.get(name), symbols[name])


def _empty_model(like: ModelProto) -> ModelProto:
    return ModelProto(ir_version=like.ir_version, opset_import=like.opset_import, functions=like.functions)


def _rule(inference: Any, node: NodeProto) -> Callable[[NodeProto], None] | None:
    if node.op_type == "ATen" and node.domain == "org.pytorch.aten":
        return inference.aten_op_dispatcher_.get(walk.attribute(node, "operator", b"").decode())  # type: ignore[no-any-return]
    return inference.dispatcher_.get(node.op_type)  # type: ignore[no-any-return]


def has_foreign_rule(inference: Any, node: NodeProto) -> bool:
    rule = _rule(inference, node)
    return rule is not None and is_foreign(rule)


def forget_outputs(view: View, node: NodeProto) -> None:
    """Drop the types and values of a node's outputs, so that the `COMPLETE` steps infer them anew."""
    view.shared.repaired = True
    for name in filter(None, node.output[:]):
        view.type(name).Clear()
        view.inference.sympy_data_.pop(name, None)


def _run_foreign_rule(rule: Callable[[NodeProto], None], node: NodeProto) -> None:
    """Run a rule from a subclass or a patch. Its errors propagate, unless they arose in upstream's rule under it."""
    try:
        rule(node)
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not any(is_upstream(frame) and frame.f_code.co_name.startswith("_infer_") for frame in frames):
            mark_as_foreign(error)
        raise


def _run_upstream_rule(view: View, node: NodeProto) -> None:
    inference, infos = view.inference, view.inference.out_mp_.graph.value_info
    count = len(infos)
    backup = copy_of(node) if walk.subgraphs(node) else None
    try:
        if has_foreign_rule(inference, node) or not any(skips(view, node) for skips in steps(SKIP_RULE)):
            inference._onnx_infer_single_node(node)
            for name in node.output[:]:
                view.drop_invented_sizes(node, view.type(name))
            by_onnx = [copy_of(view.type(name)) for name in node.output[:]]
            if (rule := _rule(inference, node)) and is_foreign(rule):
                _run_foreign_rule(rule, node)
            elif rule:
                rule(node)
                run_steps(CORRECT, view, node, by_onnx)
            return
    except Exception as error:
        if is_foreign_error(error) or not steps(COMPLETE):
            raise
        if backup is not None:  # Half-annotated subgraphs may be wrong.
            node.CopyFrom(backup)
    del infos[count:]
    inference.known_vi_.update({name: infos.add(name=name) for name in node.output[:] if name})
    forget_outputs(view, node)


def _annotate(view: View, node: NodeProto) -> bool:
    """Infer the outputs of one node. Return False if the pass over the graph must start again."""
    _run_upstream_rule(view, node)
    if view.inference.auto_merge_ and shape_merging.merge_and_restart(view, node):
        return False
    run_steps(COMPLETE, view, node, _rule(view.inference, node) is not None)
    run_steps(VALUES, view, node)
    return True


def _log_node(view: View, node: NodeProto) -> None:
    """Log a node's inferred types to upstream's logger, where callers who pass `verbose` expect them."""
    log, inference = logging.getLogger(_upstream_module(view.inference).__name__), view.inference
    if inference.verbose_ > 2:
        log.debug("%s: %s", node.op_type, node.name)
        for index, name in enumerate(node.input):
            log.debug("  Input %s: %s%s", index, name, " (initializer)" if name in inference.initializers_ else "")
    for name in filter(None, node.output):
        kind = view.type(name)
        if not is_typed(kind):
            log.debug("The type of %s, from the %s, is unknown", name, walk.describe(node))
        elif inference.verbose_ > 2:
            log.debug("  %s: %s %s", name, view.dims(name), TensorProto.DataType.Name(kind.tensor_type.elem_type))


def _infer_graph(_proceed: Any, inference: Any, start_sympy_data: dict[str, Any] | None = None) -> bool:
    view, graph = View(inference), inference.out_mp_.graph
    inference.sympy_data_ = start_sympy_data or {}
    graph.ClearField("value_info")
    inference._apply_suggested_merge(graph_input_only=True)
    _name_input_dims(inference)
    inference.tmp_mp_ = _empty_model(inference.out_mp_)
    complete = True
    annotate: Annotate = partial(_annotate, view)
    for wrap in steps(REUSE):
        annotate = wrap(view, annotate)
    for node in (node for sweep in sweeps(graph.node) for node in sweep):
        if not annotate(node):
            inference.run_ = True
            return False
        if inference.verbose_:
            _log_node(view, node)
        if not all(is_typed(view.type(name)) for name in node.output[:] if name and is_needed(node, name)):
            view.shared.untyped.append(copy_of(node))
            complete = False
    inference.run_ = False
    return complete


def is_needed(node: NodeProto, name: str) -> bool:
    """Return whether an output must get a type. Upstream gives none to SkipLayerNormalization's mean and variance."""
    return not (node.op_type.startswith("Skip") and node.domain == "com.microsoft" and name in node.output[1:3])


def _upstream_module(inference: Any) -> Any:
    return sys.modules[
        next(kind for kind in reversed(type(inference).__mro__) if hasattr(kind, "_infer_impl")).__module__
    ]


def subgraph_class(inference: Any) -> Any:
    """Return upstream's own class for subgraphs, as a subclass may have a constructor with other parameters."""
    return _upstream_module(inference).SymbolicShapeInference


def _infer_subgraph(
    _proceed: Any,
    inference: Any,
    node: NodeProto,
    subgraph: GraphProto,
    use_node_input: bool = True,
    inc_subgraph_id: bool = True,
) -> Any:
    """Infer a subgraph. Unlike upstream, this passes in only those outer tensors that the subgraph reads."""
    captured = walk.graph_captures(subgraph)
    model = _empty_model(inference.out_mp_)
    model.graph.node.extend(subgraph.node)
    model.graph.input.extend([*subgraph.input, *(inference.known_vi_[name] for name in captured)])
    model.graph.output.extend(ValueInfoProto(name=value.name) for value in subgraph.output)
    outer = [inference.initializers_[name] for name in captured if name in inference.initializers_]
    model.graph.initializer.extend([*outer, *subgraph.initializer])

    settings = (inference.int_max_, inference.auto_merge_, inference.guess_output_rank_, inference.verbose_)
    inner = subgraph_class(inference)(*settings, prefix=f"{inference.prefix_}_{inference.subgraph_id_}")
    if inc_subgraph_id:
        inference.subgraph_id_ += 1
    inner._ortquant_shared = View(inference).shared
    inner._preprocess(model)
    inner.suggested_merge_ = dict(inference.suggested_merge_)
    while inner.run_:
        inner._infer_impl({name: inference.sympy_data_[name] for name in captured if name in inference.sympy_data_})
    result = inner.out_mp_.graph
    replaced = {
        "input": result.input[: len(subgraph.input)] if use_node_input else subgraph.input[:],
        "output": [inner.known_vi_.get(value.name, value) for value in result.output],
        "value_info": result.value_info,
        "node": result.node,
    }
    for name, items in replaced.items():
        subgraph.ClearField(name)
        getattr(subgraph, name).extend(items)
    for value in subgraph.output:
        for size in dims_of(value.type) or ():
            if size in inner.symbolic_dims_:
                inference.symbolic_dims_.setdefault(size, inner.symbolic_dims_[size])
    return inner


def infer(
    inference_class: Any,
    in_mp: ModelProto,
    int_max: int = 2**31 - 1,
    auto_merge: bool = False,
    guess_output_rank: bool = False,
    verbose: int = 0,
) -> ModelProto:
    """Return an annotated copy. Unlike upstream, this saves nothing in the working directory when it fails."""
    require_within_limits(in_mp)
    require_wired(in_mp.graph)
    if any(graph.sparse_initializer for graph in walk.graphs(in_mp.graph)):
        in_mp = copy_of(in_mp)
        densify_initializers(in_mp.graph)
    inference = inference_class(int_max, auto_merge, guess_output_rank, verbose)
    inference._preprocess(in_mp)
    model: ModelProto = inference.out_mp_
    # Upstream's rules ask for the default opset, which a model of only custom or ML operators does not import.
    borrowed_opset = walk.default_opset(model) is None
    if borrowed_opset:
        model.opset_import.append(helper.make_opsetid("", 1))
    shared = View(inference).shared
    while inference.run_:
        shared.untyped.clear()
        complete = inference._infer_impl()
    inference._update_output_from_vi()
    if borrowed_opset:
        del model.opset_import[-1]
    if not complete:
        for graph in walk.graphs(model.graph):
            remove_where(graph.value_info, lambda value: not is_typed(value.type))
        culprit = f"the {walk.describe(shared.untyped[0])}" if shared.untyped else "a tensor"
        error = IncompleteInferenceError(
            f"Incomplete symbolic shape inference: the type and rank of {culprit} are "
            "unknown. Declare them in the model, register the operator's library, or pass guess_output_rank=True."
        )
        error.model = model
        raise error
    return model


def infer_what_is_known(inference_class: Any, model: ModelProto) -> ModelProto:
    """Return an annotated copy like `infer`, but without an error for tensors whose type stays unknown."""
    try:
        return infer(inference_class, model)
    except IncompleteInferenceError as error:
        return error.model


def _infer_shapes(
    proceed: Any,
    in_mp: ModelProto,
    int_max: int = 2**31 - 1,
    auto_merge: bool = False,
    guess_output_rank: bool = False,
    verbose: int = 0,
) -> ModelProto:
    # A static method is not told its class, and onnxruntime.transformers has a second copy of it.
    inference_class = sys.modules[proceed.__module__].SymbolicShapeInference
    return infer(inference_class, in_mp, int_max, auto_merge, guess_output_rank, verbose)


def _value_unless_set_aside(proceed: Any, inference: Any, node: NodeProto, idx: int) -> Any:
    tensor = inference.initializers_.get(walk.operand(node, idx))
    return None if tensor is not None and is_external(tensor) else proceed(inference, node, idx)


def _observe(view: View, node: NodeProto, *_: Any) -> Callable[[Any], list[str]]:
    """Return a function that names the node for the debug log if a step changed upstream's result for it."""

    def known() -> list[object]:
        return [(str(view.type(name)), str(view.inference.sympy_data_.get(name))) for name in node.output]

    before = known()
    return lambda skips: [walk.describe(node)] if skips or (view.shared.repaired and known() != before) else []


# Lets upstream's rules work on a model whose large weights are on disk.
LIGHT_MODELS = Host("light models", (Patch(method("_try_get_value", "node idx"), _value_unless_set_aside),))
SHAPE_LOOP = Host(
    "shape loop",
    (
        Patch(
            method("infer_shapes", "in_mp int_max auto_merge guess_output_rank verbose"), _infer_shapes, replaces=True
        ),
        Patch(method("_infer_impl", "start_sympy_data"), _infer_graph, replaces=True),
        Patch(
            method("_onnx_infer_subgraph", "node subgraph use_node_input inc_subgraph_id"),
            _infer_subgraph,
            replaces=True,
        ),
    ),
)
Annotate = Callable[[NodeProto], bool]  # Returns False when the pass must start again.
SKIP_RULE = Stage[Callable[[View, NodeProto], bool]]("shapes: skip the rule", SHAPE_LOOP, observer=_observe)
# Also gets the types that onnx found for the node's outputs before the rule ran.
CORRECT = Stage[Callable[[View, NodeProto, list[TypeProto]], None]]("shapes: correct", SHAPE_LOOP, observer=_observe)
# Also gets whether upstream has a rule for the node.
COMPLETE = Stage[Callable[[View, NodeProto, bool], None]]("shapes: fill", SHAPE_LOOP, LIGHT_MODELS, observer=_observe)
VALUES = Stage[Callable[[View, NodeProto], None]]("shapes: values", SHAPE_LOOP, observer=_observe)
REUSE = Stage[Callable[[View, Annotate], Annotate]]("shapes: reuse", SHAPE_LOOP)
