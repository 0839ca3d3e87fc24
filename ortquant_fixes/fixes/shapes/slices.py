"""The length of a Slice as onnxruntime computes it, and a numeric test of whether two symbolic sizes are equal."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
from onnx import NodeProto

from ortquant_fixes.fixes.hosts.shape_view import View, is_number
from ortquant_fixes.graph import walk

# --- Comparing symbolic sizes ---
# Two expressions are compared by substituting numbers for their symbols. That is quick, and it decides cases that sympy
# cannot.


_SIZES = (1, 2, 3, 4, 7, 12, 61, 100_003)


def instances(expressions: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield the expressions as numbers, for small and large values of their symbols, both equal and unequal."""
    parts = [sympy.sympify(expression) for expression in expressions]
    symbols = sorted(set().union(*(part.free_symbols for part in parts)), key=str)
    for stride in (0, 3) if len(symbols) > 1 else (0,):
        for start in range(len(_SIZES) if symbols else 1):
            sizes = {
                symbol: sympy.Integer(_SIZES[(start + stride * i) % len(_SIZES)]) for i, symbol in enumerate(symbols)
            }
            numbers = [part.xreplace(sizes) for part in parts]
            if all(number.is_finite for number in numbers):
                yield numbers


def same(first: Any, second: Any) -> bool:
    """Return whether two expressions are equal for all the values that `instances` tries."""
    return bool(first == second) or all(abs(a - b) < 1e-9 for a, b in instances([first, second]))


# --- The length of a Slice ---
# Upstream's length is tested against the one that onnxruntime would compute, and replaced if it is wrong.


_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def indices(size: int, start: int, end: int, step: int) -> range:
    """Return the positions that a Slice takes from an axis of this size."""
    start, stop = (index + size if index < 0 else index for index in (start, end))
    if step > 0:
        return range(max(start, 0), min(stop, size), step)
    stop = -1 if end in _OPEN_ENDS else max(stop, -1)
    return range(min(max(start, 0), size - 1), stop, step)


def bounds(view: View, node: NodeProto) -> list[tuple[Any, ...]] | None:
    """Return (axis, start, end, step) for each sliced axis, or None if unknown. Starts and ends may be symbolic."""
    if view.opset < 10:
        starts, ends, axes, steps = (walk.attribute(node, name) for name in ("starts", "ends", "axes", "steps"))
    else:
        names = [walk.operand(node, index) for index in (1, 2, 3, 4)]
        values = [view.value(name) if index < 2 else view.numbers(name) for index, name in enumerate(names)]
        if any(name and value is None for name, value in zip(names, values, strict=True)):
            return None
        starts, ends, axes, steps = (None if value is None else value.ravel().tolist() for value in values)
    return list(zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True))


@functools.lru_cache(maxsize=4096)
def _holds(claim: Any, size: Any, start: Any, end: Any, step: int) -> bool:
    """Return whether a claimed length is right for each of a few values of its symbols.

    A formula may go below zero where the slice is empty, as `n - 2` does. A number must always be right.
    """
    for claimed, *numbers in instances([claim, size, start, end]):
        length, first, last = map(int, numbers)
        if length < 0 or (first < 0 and not _is_negative(start)) or (last < 0 and not _is_negative(end)):
            continue  # These sizes of the symbols are too small for the model.
        true = len(indices(length, first, last, step))
        if claimed != true and (true or claimed > 0 or is_number(claim)):
            return False
    return True


def _is_negative(index: Any) -> bool:
    """Return whether an index counts from the end. A symbolic one is judged by the last values that are tried."""
    return bool(list(instances([index]))[-1][0] < 0)


def _formula(size: Any, start: Any, end: Any, step: int, most: int) -> Any:
    """Return a candidate expression for the length, which `_holds` must then confirm."""
    if is_number(size) and is_number(start) and is_number(end):
        return len(indices(int(size), int(start), int(end), step))
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def position(index: Any) -> Any:
        if is_number(index) and abs(index) >= most:
            return high if index > 0 else low
        return sympy.Max(index + size, low) if _is_negative(index) else sympy.Min(index, high)

    span = (position(end) - position(start)) * (1 if step > 0 else -1)
    return (span + abs(step) - 1) // abs(step)


def correct_lengths(view: View, node: NodeProto) -> None:
    """Replace each sliced axis's size that is wrong with the right expression, or with an unknown size."""
    dims, sliced = view.dims(node.output[0]), bounds(view, node)
    if dims is None or sliced is None:
        return
    sizes, symbols = view.inference._get_sympy_shape(node, 0), view.inference.symbolic_dims_
    for axis, start, end, step in sliced:
        claim = symbols.get(dims[axis], dims[axis])
        if isinstance(claim, str) or not _holds(claim, sizes[axis], start, end, step):
            formula = _formula(sizes[axis], start, end, step, view.inference.int_max_)
            dims[axis] = view.label(formula) if _holds(formula, sizes[axis], start, end, step) else None
            view.shared.repaired = True
            view.set_dims(node.output[0], dims)
