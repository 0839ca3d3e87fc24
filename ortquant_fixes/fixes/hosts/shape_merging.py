"""Infer the size of a result whose operands have different symbols at one axis, as in adding shapes [N] and [M].

Either symbol may be 1 at run time, so the result gets a new symbol. With `auto_merge` the user asks us to take the two
for equal instead. They are then merged into one, and inference starts again.
"""

from __future__ import annotations

from contextlib import suppress

import sympy
from onnx import NodeProto

from ortquant_fixes.fixes.hosts.shape_view import View
from ortquant_fixes.graph.types import Dim

_MATMULS = {"MatMul", "MatMulInteger", "MatMulInteger16"}
# The two sets of operators at which upstream's auto_merge equates symbols: always, and when a size is missing.
ALWAYS_MERGED = {"Add", "Sub", "Mul", "Div", "Where", "Sum", *_MATMULS}
_MERGED = {
    *ALWAYS_MERGED,
    "Concat",
    "Expand",
    "Equal",
    "Less",
    "Greater",
    "LessOrEqual",
    "GreaterOrEqual",
    "Min",
    "Max",
}
_BROADCASTING = (_MERGED - {"Concat"}) | {"And", "Or", "Xor", "Pow", "Mod", "Mean", "PRelu", "BitShift"}
# A size made of more symbols counts as one, or a chain of broadcasts would take quadratic time and memory.
_MOST_PARTS = 64


def unknown_axes(view: View, name: str) -> list[int]:
    """Return the axes of a tensor that have neither a number nor a symbol as their size."""
    return [axis for axis, size in enumerate(view.dims(name) or ()) if size is None]


def _operand_sizes(view: View, node: NodeProto, axis: int, rank: int) -> list[Dim] | None:
    """Return the operands' sizes at one axis of the result, or None for an unknown rank or a MatMul's last two axes."""
    shapes = [view.dims(name) for name in node.input]
    if node.op_type == "Expand":
        target = view.value(node.input[1])
        shapes[1] = None if target is None else [view.label(size) for size in target.flat]
    if node.op_type in _MATMULS and (axis >= rank - 2 or any(len(shape or ()) < 2 for shape in shapes[:2])):
        return None
    if any(shape is None for shape in shapes):
        return None
    return [shape[axis - rank] for shape in shapes if shape is not None and len(shape) >= rank - axis]


def broadcast_size(view: View, node: NodeProto, axis: int, rank: int) -> Dim:
    """Return the size of a broadcast's result at one axis, or None. The same operands always give the same symbol."""
    sizes = _operand_sizes(view, node, axis, rank) if node.op_type in _BROADCASTING else None
    if not sizes or None in sizes:
        return None
    candidates = [size for size in dict.fromkeys(sizes) if size != 1 and not _is_capped_other(view, size, sizes)]
    fixed = [size for size in candidates if isinstance(size, int)]
    if fixed or not candidates:
        return fixed[0] if fixed else 1
    parts = frozenset().union(*(view.broadcasts.get(size, {size}) for size in candidates))
    if len(parts) == 1:
        return candidates[0]
    if parts not in view.broadcast_results:
        view.broadcast_results[parts] = view.fresh(node, 0, axis)
        if len(parts) <= _MOST_PARTS:
            view.broadcasts[view.broadcast_results[parts]] = parts
    return view.broadcast_results[parts]


def _is_capped_other(view: View, size: Dim, sizes: list[Dim]) -> bool:
    """Return whether `size` is Min(number, n) for another operand's size n, as after slicing a position table.

    The two broadcast only when they are equal, so the result has size n.
    """
    expression = view.inference.symbolic_dims_.get(size)
    if not isinstance(expression, sympy.Min) or len(expression.args) != 2:
        return False
    cap, other = sorted(expression.args, key=lambda part: not part.is_number)
    return bool(cap.is_number and cap > 1 and str(other) in sizes)


def merge_and_restart(view: View, node: NodeProto) -> bool:
    """Record the merges that `auto_merge` asks for. Return whether inference must start again with them."""
    if node.op_type not in _MERGED:
        return False
    inference, rank = view.inference, len(view.dims(node.output[0]) or ())
    with suppress(AssertionError, KeyError):  # Upstream's way to say that these sizes cannot be merged.
        if node.op_type in ALWAYS_MERGED:
            for axis in range(rank):
                sizes = _operand_sizes(view, node, axis, rank) or []
                if len(sizes) > 1:
                    inference._check_merged_dims(sizes, allow_broadcast=True)
        missing = unknown_axes(view, node.output[0])
        for sizes in filter(None, (_operand_sizes(view, node, axis, rank) for axis in missing)):
            inference._add_suggested_merge(sizes)
        attempt = (inference.prefix_, node.output[0], frozenset(inference.suggested_merge_.items()))
        if missing and attempt not in view.shared.restarts:
            view.shared.restarts.add(attempt)
            return True
    return False
