"""Compare symbolic sizes by trying numbers, which is quick and decides what sympy cannot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import sympy

_SIZES = (1, 2, 3, 4, 7, 12, 61, 100_003)


def instances(expressions: Sequence[Any]) -> Iterator[list[Any]]:
    """The expressions as numbers, for small and large values of their symbols, equal and unequal."""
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
    return bool(first == second) or all(abs(a - b) < 1e-9 for a, b in instances([first, second]))
