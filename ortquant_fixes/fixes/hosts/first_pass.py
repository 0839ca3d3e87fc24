"""The first pass of histogram calibration, and fast counting of values into bins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.patching.fix import Stage

# --- Counting values into bins ---
# `histogram` gives exactly the result of `np.histogram(values, edges)` for evenly spaced edges.
#
# Given a list of edges, numpy sorts the values. That is slow unless numpy has a vectorized sort that suits the
# processor. Here each value is rounded to the nearest edge by arithmetic, and one comparison with that edge then tells
# on which side of it the value lies.


# Values are counted in blocks, so that the temporary arrays are small and stay in the processor's cache.
_BLOCK = 2**16
# Below this many values, sorting them is quicker than checking the edges.
_FEW_VALUES = 512


def _nearest_edge(values: NDArray[Any], edges: NDArray[Any]) -> NDArray[np.intp]:
    """Return the index of each value's nearest edge. Every operation is monotonic, which `histogram` relies on."""
    positions = values - edges[0]
    positions *= edges.dtype.type(edges.size - 1) / (edges[-1] - edges[0])
    np.rint(positions, out=positions)
    return positions.astype(np.intp)  # type: ignore[no-any-return]


def _are_evenly_spaced(edges: NDArray[Any]) -> bool:
    """Return whether each edge is its own nearest edge. Rounding to float16 can make neighbouring edges equal."""
    with np.errstate(all="ignore"):
        return bool(np.array_equal(_nearest_edge(edges, edges), np.arange(edges.size)))


def histogram(values: NDArray[Any], edges: NDArray[Any]) -> NDArray[np.intp]:
    """Count the values in each bin. A bin includes its left edge, the last one also its right, and NaN is in none."""
    # This type holds both the values and the edges exactly. numpy's float16 arithmetic is slow.
    dtype = np.result_type(values.dtype, edges.dtype, np.float32)
    values, edges = values.ravel(), edges.astype(dtype)
    if values.size < _FEW_VALUES or not _are_evenly_spaced(edges):
        return np.histogram(values.astype(dtype, copy=False), edges)[0]
    counts = np.zeros(edges.size, np.intp)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK].astype(dtype, copy=False)
        if not edges[0] <= block.min() <= block.max() <= edges[-1]:
            block = block[(block >= edges[0]) & (block <= edges[-1])]
        # A value that rounds to edge i lies strictly between edges i - 1 and i + 1, as those round to themselves.
        bins = _nearest_edge(block, edges)
        bins -= block < edges.take(bins)
        counts += np.bincount(bins, minlength=edges.size)
    counts[-2] += counts[-1]  # The values that equal the last edge.
    return counts[:-1]


# --- What the first pass learns about a tensor ---
# Histogram calibration runs the samples twice: first to find each tensor's extremes, which fix the bin edges, and then
# to count the values. A speed fix can learn more in the first pass, with a subclass of `TensorSummary`, and so save the
# second.


class TensorSummary:
    """Tracks the extremes of one tensor over the samples so far."""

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
        """Return how many of the values upstream would count in each bin."""
        return histogram(np.abs(values) if self.absolute else values, edges)

    def observe(self, values: NDArray[Any]) -> None:
        """Let a subclass see one sample's values as the histogram would count them, flat and without NaN."""

    def equivalent_counts(self, edges: NDArray[Any]) -> NDArray[Any] | None:
        """Return counts that give the same range as the true ones, if a subclass can tell them from the first pass.

        None means that the second pass has to run.
        """
        return None


# Gets the calibrator. Returns a subclass of TensorSummary that can save it the second pass, or None.
FIRST_PASS = Stage[Callable[[Any], type[TensorSummary] | None]]("histograms: first pass")
