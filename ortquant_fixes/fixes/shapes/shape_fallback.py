"""Infer the outputs of a node whose shape rule crashes, is missing or leaves something out.

Several sources are asked in turn, from onnx's own inference down to a guess. Each fills in only what is still unknown.
A size that none of them knows becomes a new symbol.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from onnx import NodeProto, TensorProto, TypeProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import shape_loop, shape_merging
from ortquant_fixes.fixes.hosts.shape_view import View, method
from ortquant_fixes.fixes.shapes import second_opinions
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_key, inline_functions, local_functions
from ortquant_fixes.graph.types import dims_of, is_ranked, is_typed
from ortquant_fixes.patching.fix import Fix, Patch, Step

Opinion = dict[str, TypeProto]  # What one source says of a node's outputs.


def _by_inlining(view: View, node: NodeProto) -> Opinion:
    if called_key(node) not in local_functions(view.inference.out_mp_):
        return {}
    model = second_opinions.lone_model(view, node)
    inline_functions(model)
    model = shape_loop.infer_what_is_known(shape_loop.subgraph_class(view.inference), model)
    outer = {size for name in walk.reads(node) for size in view.dims(name) or ()}
    for dim in (dim for value in model.graph.output for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param and dim.dim_param not in outer:  # Every call would give the same label.
            dim.Clear()
    return {value.name: value.type for value in model.graph.output}


def _by_spec(view: View, node: NodeProto) -> Opinion:
    if not node.domain.startswith("ai.onnx") and node.domain:
        return {}
    dims = second_opinions.known_dims(view, node)
    opinion = {}
    for index, name in enumerate(node.output[:]):
        same_as = second_opinions.like_input(node, index)
        opinion[name] = view.type(same_as) if same_as else helper.make_tensor_type_proto(TensorProto.UNDEFINED, dims)
    return opinion


def _as_declared(view: View, _node: NodeProto) -> Opinion:
    return view.shared.declared


def _by_guess(view: View, node: NodeProto) -> Opinion:
    if not view.inference.guess_output_rank_:
        return {}
    first = walk.operand(node, 0)
    dims = view.dims(first)
    guess = helper.make_tensor_type_proto(view.type(first).tensor_type.elem_type, dims and [None] * len(dims))
    return dict.fromkeys(node.output, guess)


# The first two may also know single sizes, so they are always asked. The others are asked for a missing rank.
_SOURCES: tuple[Callable[[View, NodeProto], Opinion], ...] = (
    second_opinions.by_onnx,
    _by_spec,
    _by_inlining,
    second_opinions.by_session,
    _as_declared,
    _by_guess,
)


def _adopt(kind: TypeProto, opinion: TypeProto) -> None:
    """Copy into `kind` those parts of another source's type that are still unknown in it."""
    if not is_typed(kind) and is_typed(opinion) and not opinion.HasField("tensor_type"):
        kind.CopyFrom(opinion)
    if not opinion.HasField("tensor_type") or kind.WhichOneof("value") not in (None, "tensor_type"):
        return
    if element := kind.tensor_type.elem_type or opinion.tensor_type.elem_type:
        kind.tensor_type.elem_type = element
    ours, theirs = dims_of(kind), dims_of(opinion)
    if theirs is None or (ours is not None and len(ours) != len(theirs)):
        return
    theirs = [None if isinstance(size, int) and size < 0 else size for size in theirs]
    merged = theirs if ours is None else [b if a is None else a for a, b in zip(ours, theirs, strict=True)]
    kind.CopyFrom(helper.make_tensor_type_proto(kind.tensor_type.elem_type, merged))


def _outputs(node: NodeProto) -> Iterator[tuple[int, str]]:
    return ((index, name) for index, name in enumerate(node.output[:]) if name and shape_loop.is_needed(node, name))


def _complete(view: View, node: NodeProto, has_rule: bool) -> None:
    def all_ranked() -> bool:
        return all(is_ranked(view.type(name)) for _, name in _outputs(node))

    if all_ranked():
        vague = [(index, name) for index, name in _outputs(node) if shape_merging.unknown_axes(view, name)]
        if not vague:
            return
        if not has_rule and not view.shared.repaired:
            # Upstream carries on here with a new symbol for every axis: vague, but true.
            for index, name in vague:
                view.set_dims(name, [view.fresh(node, index, axis) for axis, _ in enumerate(view.dims(name) or ())])
            return
    view.shared.repaired = True
    for source in _SOURCES:
        opinion = source(view, node)
        for _, name in _outputs(node):
            if name in opinion:
                _adopt(view.type(name), opinion[name])
        if source is not second_opinions.by_onnx and all_ranked():
            break
    for index, name in _outputs(node):
        if dims := view.dims(name):
            for axis in shape_merging.unknown_axes(view, name):
                size = shape_merging.broadcast_size(view, node, axis, len(dims))
                dims[axis] = view.fresh(node, index, axis) if size is None else size
            view.set_dims(name, dims)


def _broadcast_quietly(proceed: Any, inference: Any, shape1: list[Any], shape2: list[Any]) -> list[Any]:
    """Broadcast two shapes as upstream does, but without its warning for an unknown size, which is filled in later."""
    if inference.auto_merge_:
        return list(proceed(inference, shape1, shape2))

    def broadcast(first: Any, second: Any) -> Any:
        if first in (1, second):
            return second
        return first if second == 1 else inference._merge_symbols([first, second])

    pairs = reversed(list(zip_longest(shape1[::-1], shape2[::-1], fillvalue=1)))
    return [broadcast(first, second) for first, second in pairs]


def _probe() -> bool:
    text = "g (float[N, 4] x) => (float[N, 1] y) <int64[1] axes = {1}> { t = ReduceL2(x, axes)  y = Add(t, t) }"
    return probing.inferred(probing.model(text, opset=18))["t"] != ["N", 1]


SHAPE_FALLBACK = Fix(
    name="shape-fallback",
    fault="Shape inference crashes or gives up at an operator whose rule fails or is missing, or when it broadcasts "
    "two symbolic sizes.",
    releases=">=1.16",
    probe=_probe,
    cure=(
        Step(shape_loop.COMPLETE, _complete),
        Patch(method("_broadcast_shapes", "shape1 shape2"), _broadcast_quietly, replaces=True),
    ),
    report="microsoft/onnxruntime#24028",
)
