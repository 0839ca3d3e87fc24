"""Choose the levels of a block: the step between them, and the one that stands for zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortquant_fixes.graph.dataflow import Array
from ortquant_fixes.passes.blocks.formats import Format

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
    """The step and zero point of each column that give the least squared error, with the rows weighted."""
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
