"""What the first pass of histogram calibration learns about a tensor.

Histogram calibration runs the samples twice: first to find each tensor's extremes, which fix the bin edges, and then to
count the values. A speed fix can learn more in the first pass, with a subclass of `TensorSummary`, and so save the
second.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes.hosts.binning import histogram
from ortquant_fixes.patching.fix import Stage


class TensorSummary:
    """The extremes of one tensor, over all samples so far."""

    def __init__(self, calibrator: Any) -> None:
        # Symmetric Percentile calibration counts absolute values. All other methods count the values as they are.
        self.absolute: bool = calibrator.method == "percentile" and calibrator.symmetric
        # The lowest value, the highest, and the one nearest to zero, at which a histogram of absolute values starts.
        # None while there has been nothing but empty tensors and NaN.
        self.extremes: NDArray[Any] | None = None
        self.dtype: Any = np.float32
        self.saw_nan = False

    def add(self, values: NDArray[Any]) -> None:
        """Take in the tensor's values for one sample."""
        self.dtype = values.dtype
        if not values.size:
            return
        values = values.ravel()
        low = values.min()
        if np.isnan(low):
            self.saw_nan = True
            self.add(values[~np.isnan(values)])
            return
        high = values.max()
        nearest_zero = high
        if self.absolute and low >= 0:
            nearest_zero = low
        elif self.absolute:
            values = np.abs(values)
            smallest = values.min()
            # The sign must keep it between the other two extremes.
            nearest_zero = smallest if smallest <= high else -smallest
        self.observe(values)
        if self.extremes is not None:
            low, high = min(low, self.extremes[0]), max(high, self.extremes[1])
            nearest_zero = min(nearest_zero, self.extremes[2], key=abs)
        self.extremes = np.array([low, high, nearest_zero], self.dtype)

    def count(self, values: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
        """How many of the values upstream would count in each bin."""
        return histogram(np.abs(values) if self.absolute else values, edges)

    def observe(self, values: NDArray[Any]) -> None:
        """For subclasses: one sample's values as the histogram would count them, flat and without NaN."""

    def equivalent_counts(self, edges: NDArray[Any]) -> NDArray[Any] | None:
        """For subclasses: counts from which upstream computes the same range as from the true ones.

        None means that the first pass cannot tell, and the second has to run.
        """
        return None


# Gets the calibrator. Returns a subclass of TensorSummary that can save it the second pass, or None.
FIRST_PASS = Stage[Callable[[Any], type[TensorSummary] | None]]("histograms: first pass")
