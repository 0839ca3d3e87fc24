"""Round a weight row by row, and let the rows that are not yet rounded compensate for each error.

The method is that of GPTQ (Frantar et al., 2022), in the form that needs no inverse (LDLQ; Chee et al., 2023).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ortquant_fixes.graph.dataflow import Array
from ortquant_fixes.passes.blocks.formats import Blocks, Format
from ortquant_fixes.passes.blocks.hessians import Products
from ortquant_fixes.runtime.blas import one_thread_if_small

_COLUMNS_AT_ONCE, _ROWS_AT_ONCE = 4096, 32
_LEAST_DAMPING, _DAMPING_PER_CHANNEL = 0.01, 0.25


@dataclass(frozen=True)
class Compensation:
    """The order in which rows are rounded, and how errors are passed on.

    Before the i-th row of `order` is rounded, it gets `feedback[i, :i]` times the errors of the earlier rows.
    `importance` weights each row's error when a block's clipping is chosen.
    """

    importance: Array
    order: Array
    feedback: Array

    @classmethod
    def of(cls, products: Products) -> Compensation:
        """Factorize the damped Hessian. The fewer rows the samples gave per channel, the more it is damped."""
        energy = products.sums.diagonal()
        order = np.argsort(-energy, kind="stable")
        damping = _LEAST_DAMPING + _DAMPING_PER_CHANNEL * len(energy) / products.rows
        # The median gives a channel that is zero in the samples some importance, so that it is not clipped freely.
        importance = energy + damping * (energy + np.median(energy[energy > 0]))
        damped = products.sums[np.ix_(order[::-1], order[::-1])]
        np.fill_diagonal(damped, importance[order[::-1]])
        with one_thread_if_small(len(damped) ** 3 / 24):  # Of a sixth of the cube, only a part runs in parallel.
            factor = np.linalg.cholesky(damped)[::-1, ::-1]
        return cls(importance / importance.max(), order, np.ascontiguousarray((factor / factor.diagonal()).T))


def _compensated_levels(weight: Array, steps: Array, zero_points: Array, form: Format, plan: Compensation) -> Array:
    levels, errors = np.empty(weight.shape, np.uint8), np.empty_like(weight)
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        batch = slice(start, start + _ROWS_AT_ONCE)
        targets = weight[plan.order[batch]] + plan.feedback[batch, :start] @ errors[:start]
        for turn, (row, target) in enumerate(zip(plan.order[batch].tolist(), targets, strict=True), start):
            step, zero_point = steps[row // form.block_size], zero_points[row // form.block_size]
            target += plan.feedback[turn, start:turn] @ errors[start:turn]
            levels[row] = level = nearest_levels(target, step, zero_point, form)
            errors[turn] = weight[row] - (level - zero_point) * step
    return levels


@one_thread_if_small()
def _rounded_columns(weight: Array, form: Format, dtype: np.dtype[Any], plan: Compensation | None) -> Blocks:
    importance = plan.importance if plan else np.ones(len(weight), np.float32)
    blocks = [slice(start, start + form.block_size) for start in range(0, len(weight), form.block_size)]
    grids = [best_grid(weight[rows], importance[rows], form, dtype) for rows in blocks]
    steps, zero_points = np.stack(grids, axis=1)
    if plan:
        levels = _compensated_levels(weight, steps, zero_points, form, plan)
    else:
        parts = (nearest_levels(weight[rows], *grid, form) for rows, grid in zip(blocks, grids, strict=True))
        levels = np.concatenate([part.astype(np.uint8) for part in parts])
    return form.packed(levels, steps.astype(dtype), zero_points)


@np.errstate(over="ignore")  # Passing an error on to a block of zeros gives an infinite level, which is clipped.
def rounded(weight: Array, form: Format, dtype: np.dtype[Any], products: Products | None) -> Blocks:
    """Quantize a weight that has a row per input channel. The scales get the type `dtype`.

    Without `products`, each value is rounded to the nearest level.
    """
    plan = Compensation.of(products) if products else None
    parts = [
        _rounded_columns(
            np.ascontiguousarray(weight[:, start : start + _COLUMNS_AT_ONCE], np.float32), form, dtype, plan
        )
        for start in range(0, weight.shape[1], _COLUMNS_AT_ONCE)
    ]
    return Blocks.joined(parts, axis=0)


# The shares of a block's range that its levels may span. Clipping the extremes leaves finer steps for the rest.
_SPANS = {4: (1.0, 1.04, 0.96, 0.92, 0.88, 0.84, 0.8), 8: (1.0,)}
_LEAST_STEP = 1e-30  # Its inverse is still a float32.


def nearest_levels(values: Array, steps: Array, zero_points: Array, form: Format) -> Array:
    levels: Array = np.rint(values / steps)
    levels += zero_points
    np.maximum(levels, 0, out=levels)  # Faster than np.clip on short rows.
    return np.minimum(levels, form.top_level, out=levels)


def _grid(low: Array, high: Array, span: float, form: Format, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    zero, top = form.default_zero_point, form.top_level
    steps = (high - low) / top if form.has_zero_points else np.maximum(-low / zero, high / (top - zero))
    least = max(_LEAST_STEP, float(np.nextafter(dtype.type(0), dtype.type(1))))
    steps = np.maximum(steps * span, least).astype(dtype).astype(np.float32)  # As the kernel will see them.
    if not form.has_zero_points:
        return steps, np.full_like(steps, zero)
    return steps, np.rint(top / 2 - (low + high) / 2 / steps).clip(0, top)


def best_grid(block: Array, importance: Array, form: Format, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return each column's scale and zero point with the least squared error, weighting the rows by `importance`."""
    # A zero point is one of the levels, so the range holds zero even if the values have one sign.
    low, high = block.min(axis=0, initial=0), block.max(axis=0, initial=0)
    grids = np.array([_grid(low, high, span, form, dtype) for span in _SPANS[form.bits]])
    if len(grids) == 1:
        return grids[0, 0], grids[0, 1]
    errors = [
        importance @ np.square((nearest_levels(block, grid[0], grid[1], form) - grid[1]) * grid[0] - block)
        for grid in grids
    ]
    steps, zero_points = np.take_along_axis(grids, np.argmin(errors, axis=0)[None, None], axis=0)[0]
    return steps, zero_points
