"""What the first of the two passes of histogram calibration learns about a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.patching.fix import Stage


class TensorSummary:
    """What the first pass learns about one tensor."""

    def __init__(self, calibrator: Any) -> None:
        self.absolute = calibrator.method == "percentile" and calibrator.symmetric
        self.extremes: NDArray[Any] | None = None  # The lowest value, the highest, and the one nearest to zero.
        self.dtype: Any = np.float32
        self.saw_nan = False

    def add(self, values: NDArray[Any]) -> None:
        self.dtype, values = values.dtype, values.ravel()
        if values.size and np.isnan(low := values.min()):
            self.saw_nan, values = True, values[~np.isnan(values)]
            low = values.min() if values.size else low
        if not values.size:
            return
        high = nearest = values.max()
        if self.absolute:
            self.add_magnitudes(magnitudes := np.abs(values))
            nearest = np.copysign(magnitudes.min(), high if high >= magnitudes.min() else low)
        if self.extremes is not None:
            low, high = min(low, self.extremes[0]), max(high, self.extremes[1])
            nearest = min(nearest, self.extremes[2], key=abs)
        self.extremes = np.array([low, high, nearest], self.dtype)

    def add_magnitudes(self, magnitudes: NDArray[Any]) -> None:
        """For subclasses."""

    def counts(self, edges: NDArray[Any]) -> NDArray[Any] | None:
        """Counts that lead to the same range as the true ones, if the first pass is enough to tell."""
        return None

    def count(self, values: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
        return np.histogram(np.abs(values) if self.absolute else values, edges)[0]


# Gets the calibrator. Returns a kind of first pass that can save the second, or None.
FIRST_PASS = Stage[Callable[[Any], type[TensorSummary] | None]]("histograms: first pass")
