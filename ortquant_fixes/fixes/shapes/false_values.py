"""Correct the values of the small tensors that shapes are computed from, which upstream tracks with wrong arithmetic.

Upstream truncates floats to integers, floors a negative quotient, takes different symbols for unequal numbers and
flattens matrices. Each tracked value is computed again here, and replaces upstream's only if it differs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import shape_loop
from ortquant_fixes.fixes.hosts.shape_view import MOST_VALUES, View, is_number
from ortquant_fixes.fixes.shapes import slices
from ortquant_fixes.fixes.shapes.slices import same
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Step


class _UnknownError(Exception):
    """Raised when a value cannot be known before the model runs."""


def _exact(value: Any) -> Any:
    if isinstance(value, (bool, np.bool_)):
        return sympy.Integer(int(value))
    return sympy.Rational(float(value)) if isinstance(value, (float, np.floating)) else sympy.sympify(value)


def _equal(first: Any, second: Any) -> int:
    if (is_zero := (first - second).is_zero) is not None:
        return int(is_zero)
    # Exporters compare sizes with -1, and a size is never negative, whatever sympy can prove.
    if any(a.is_number and a < 0 and not b.is_nonpositive for a, b in ((first, second), (second, first))):
        return 0
    raise _UnknownError


def _where(condition: Any, first: Any, second: Any) -> Any:
    return second if _equal(condition, sympy.Integer(0)) else first


def _stored(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return the value that a tensor of this type would hold for an exact result."""
    if dtype.kind == "b":
        return not _equal(value, sympy.Integer(0))
    if dtype.kind == "f":
        return dtype.type(float(value)) if value.is_number else value
    if value.is_number:
        limits = np.iinfo(dtype)
        if not limits.min <= int(value) <= limits.max:
            raise _UnknownError
        return int(value)
    if value.is_integer:
        return value
    return sympy.ceiling(value) if value.is_negative else sympy.floor(value)  # Toward zero, as a cast rounds.


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Cast": operator.pos,
    "Div": operator.truediv,
    "Equal": _equal,
    "Floor": sympy.floor,
    "Max": sympy.Max,
    "Min": sympy.Min,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": _where,
}
_RESHAPING = {"Reshape", "Squeeze", "Unsqueeze", "Identity"}
_TRACKED = {*_ELEMENTWISE, *_RESHAPING, "Concat", "ConstantOfShape", "Gather", "ReduceProd", "Slice", "Transpose"}


def _rearranged(view: View, node: NodeProto, inputs: list[NDArray[Any]]) -> Any:
    data, axis = inputs[0], walk.attribute(node, "axis", 0)
    if node.op_type == "Concat":
        return np.concatenate(inputs, axis)
    if node.op_type == "Gather":
        return data.take(inputs[1].astype(int), axis)
    if node.op_type == "Transpose":
        return data.transpose(walk.attribute(node, "perm"))
    if node.op_type == "ConstantOfShape":
        return np.full(data.astype(int), numpy_helper.to_array(walk.attribute(node, "value")).item(), object)
    if node.op_type == "ReduceProd":
        return functools.reduce(operator.mul, data.flat, 1)  # A result of another size is rejected by the caller.
    if node.op_type == "Slice":
        for axis, *limits in slices.bounds(view, node) or ():
            data = data.take(list(slices.indices(data.shape[axis], *map(int, limits))), axis)
    return data


def _compute(view: View, node: NodeProto) -> list[Any] | None:
    """Return the values of a node's output as a flat list, or None if they cannot be known."""
    if node.op_type == "Shape":
        sizes = view.inference._get_sympy_shape(node, 0) if view.dims(node.input[0]) is not None else None
        return sizes and sizes[walk.attribute(node, "start", 0) : walk.attribute(node, "end")]
    inputs = []
    names = node.input[:1] if node.op_type in _RESHAPING else walk.reads(node)
    for name in names:
        value = view.value(name)
        if value is None:
            return None
        inputs.append(value)
    length = view.length(node.output[0])
    if length is None or length > MOST_VALUES:
        return None
    try:
        if node.op_type in _ELEMENTWISE:
            dtype = helper.tensor_dtype_to_np_dtype(view.type(node.output[0]).tensor_type.elem_type)
            rows = zip(*(part.flat for part in np.broadcast_arrays(*inputs)), strict=True)
            flat = [_stored(sympy.sympify(_ELEMENTWISE[node.op_type](*map(_exact, row))), dtype) for row in rows]
        else:
            flat = np.array(_rearranged(view, node, inputs), object).ravel().tolist()
    except (_UnknownError, TypeError, ValueError, IndexError, KeyError, AttributeError):
        return None  # A symbol where a number is needed, or not a number at all.
    return flat if len(flat) == length else None


def _agrees(tracked: Any, flat: list[Any]) -> bool:
    theirs = np.array(tracked, object).ravel().tolist()
    return len(theirs) == len(flat) and all(
        a == b or (not (is_number(a) and is_number(b)) and same(a, b)) for a, b in zip(theirs, flat, strict=True)
    )


def _track(view: View, node: NodeProto) -> None:
    if not walk.is_op(node, "Shape", *_TRACKED):
        return
    values, name = view.inference.sympy_data_, node.output[0]
    if name not in values and not view.shared.repaired:
        return  # Knowing more than upstream would refine its vague shapes, and change the bytes.
    if node.op_type == "Cast" and view.shared.repaired:
        values.pop(name, None)  # Upstream keeps the input's type, and a size of 4.0 or True would become a symbol.
    flat = _compute(view, node)
    if flat is None:
        values.pop(name, None)
    elif name not in values or not _agrees(values[name], flat):
        values[name] = flat[0] if view.dims(name) == [] else flat


def _probe() -> bool:
    text = """g (float[1, 1, 4, 4] x) => (float[A, B, C, D] y) <float[2] keep = {1, 1}, float[2] grow = {1.5, 1.5}> {
        scales = Concat<axis = 0>(keep, grow)  y = Resize(x, , scales) }"""
    return probing.inferred(probing.model(text))["y"] != [1, 1, 6, 6]


FALSE_VALUES = Fix(
    name="false-values",
    fault="Shape inference miscomputes the values that shapes depend on: it truncates floats, and takes different "
    "symbols as unequal.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(shape_loop.VALUES, _track),),
    needs=("shape-fallback",),
)
