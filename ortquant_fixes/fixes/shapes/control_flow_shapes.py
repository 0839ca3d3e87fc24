"""Infer shapes across If, Loop and sequences.

Upstream takes the shape from one branch, from the first iterations or from one element, and states it for all. Here a
size or a rank is stated only if it holds for all of them.
"""

from __future__ import annotations

from typing import Any

from onnx import NodeProto, TensorProto, TypeProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.shape_view import View, method
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.types import dims_of, is_typed
from ortquant_fixes.patching.fix import Fix, Patch


def _element(kind: TypeProto) -> TypeProto:
    """Return the tensor type inside a sequence or an optional, or the type itself if it is neither."""
    inner = kind.WhichOneof("value")
    return _element(getattr(kind, inner).elem_type) if inner in ("sequence_type", "optional_type") else kind


def _rank(kind: TypeProto) -> int | None:
    dims = dims_of(_element(kind))
    return None if dims is None else len(dims)


def _drop_shape_unless_same_rank(result: TypeProto, first: TypeProto, second: TypeProto) -> None:
    if _rank(first) != _rank(second) and _rank(result) is not None:
        _element(result).tensor_type.ClearField("shape")


def _infer_if(proceed: Any, inference: Any, node: NodeProto) -> None:
    proceed(inference, node)
    first, second = walk.subgraphs(node)
    for name, a, b in zip(node.output, first.output, second.output, strict=True):
        _drop_shape_unless_same_rank(View(inference).type(name), a.type, b.type)


def _infer_sequence_insert(proceed: Any, inference: Any, node: NodeProto) -> None:
    proceed(inference, node)
    view = View(inference)
    sequence, tensor = map(view.type, node.input[:2])
    # A sequence without a shape is an empty one, unless it came in from outside or lost its shape on the way.
    is_empty = (
        _rank(sequence) is None
        and not view.shared.repaired
        and bool(inference.prefix_ or node.input[0] not in inference.graph_inputs_)
    )
    if not is_empty and _rank(sequence) != _rank(tensor):
        view.shared.repaired = True
        _drop_shape_unless_same_rank(view.type(node.output[0]), sequence, tensor)


def _widen(view: View, node: NodeProto, position: int, before: TypeProto, after: TypeProto) -> bool:
    """Loosen the type of a loop-carried value, `before`, until it also covers `after`, its type one iteration later.

    Return whether `before` changed.
    """
    old, new = dims_of(_element(before)), dims_of(_element(after))
    is_tensor = before.HasField("tensor_type")
    if old is None:
        if is_tensor or new is None or None not in new or view.shared.repaired:
            return False
        _element(before).CopyFrom(_element(after))  # An empty sequence, whose elements are now known.
        return True
    if new is None or len(old) != len(new):
        _element(before).tensor_type.ClearField("shape")
        return True
    wide = list(old)
    for axis in range(len(old)):
        if old[axis] != new[axis]:
            wide[axis] = view.fresh(node, position, axis) if is_tensor else None
    if wide != old:
        _element(before).CopyFrom(helper.make_tensor_type_proto(_element(before).tensor_type.elem_type, wide))
    return wide != old


def _infer_loop(_proceed: Any, inference: Any, node: NodeProto) -> None:
    view, body = View(inference), walk.attribute(node, "body")
    carried = len(node.input) - 2
    defaults = [helper.make_tensor_type_proto(element, []) for element in (TensorProto.INT64, TensorProto.BOOL)]
    for index, (value, name) in enumerate(zip(body.input, node.input, strict=True)):
        value.CopyFrom(helper.make_value_info(value.name, view.type(name) if name else defaults[index]))
    inference._onnx_infer_subgraph(node, body)
    # Infer the body again until no type changes. Each pass makes a size or a rank unknown for good, so this ends.
    while True:
        changed = [_widen(view, node, i + 1, body.input[i + 2].type, body.output[i + 1].type) for i in range(carried)]
        if not any(changed):
            break
        inference._onnx_infer_subgraph(node, body, inc_subgraph_id=False)

    iterations = view.fresh(node, 0, 0)
    for index, name in enumerate(node.output):
        kind = copy_of(body.output[index + 1].type)
        dims = dims_of(kind)
        if index >= carried and dims is not None:
            kind = helper.make_tensor_type_proto(kind.tensor_type.elem_type, [iterations, *dims])
        elif index < carried and (kind.HasField("tensor_type") or not is_typed(kind)):
            # After zero iterations the result is the initial value, so it takes the loosened input type. Where the
            # body's size is a formula of the input's symbol, such as `n + 1`, that label is kept, as upstream does.
            start = body.input[index + 2].type
            first = dims_of(start)
            if first is not None and dims is not None:
                first = [
                    b if isinstance(a, str) and isinstance(b, str) and a in b else a
                    for a, b in zip(first, dims, strict=True)
                ]
            kind = helper.make_tensor_type_proto(start.tensor_type.elem_type, first)
        view.type(name).CopyFrom(kind)


def _probe() -> bool:
    text = """g (bool c, float[2, 3] x, float[2] z) => (float[A] y) { t = If(c) <
        then_branch = a () => (float[2, 3] u) { u = Neg(x) }, else_branch = b () => (float[2] v) { v = Neg(z) }>
        y = Neg(z) }"""
    return probing.inferred(probing.model(text))["t"] is not None


CONTROL_FLOW_SHAPES = Fix(
    name="control-flow-shapes",
    fault="Shape inference gives an If the rank of one branch only, and a Loop the shapes of its first two iterations.",
    releases=">=1.16",
    probe=_probe,
    cure=(
        Patch(method("_infer_If"), _infer_if),
        Patch(method("_infer_Loop"), _infer_loop, replaces=True),
        Patch(method("_infer_SequenceInsert"), _infer_sequence_insert),
    ),
    needs=("shape-fallback",),
)
