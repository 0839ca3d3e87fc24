"""Count values into evenly spaced bins, with exactly the result of `np.histogram(values, edges)`.

Given a list of edges, numpy sorts the values. That is slow unless numpy has a vectorized sort that suits the
processor. Here each value is rounded to the nearest edge by arithmetic, and one comparison with that edge then tells on
which side of it the value lies.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Values are counted in blocks, so that the temporary arrays are small and stay in the processor's cache.
_BLOCK = 2**16
# Below this many values, sorting them is quicker than checking the edges.
_FEW_VALUES = 512


def _nearest_edge(values: NDArray[Any], edges: NDArray[Any]) -> NDArray[np.intp]:
    """Each step here keeps the order of the values, however it rounds. `histogram` depends on that."""
    positions = values - edges[0]
    positions *= edges.dtype.type(edges.size - 1) / (edges[-1] - edges[0])
    np.rint(positions, out=positions)
    return positions.astype(np.intp)  # type: ignore[no-any-return]


def _are_evenly_spaced(edges: NDArray[Any]) -> bool:
    """Whether each edge is its own nearest edge. Rounding to float16, for one, can make neighbours equal."""
    with np.errstate(all="ignore"):
        return bool(np.array_equal(_nearest_edge(edges, edges), np.arange(edges.size)))


def histogram(values: NDArray[Any], edges: NDArray[Any]) -> NDArray[np.intp]:
    """As in numpy, a bin includes its left edge, the last bin also its right, and NaN is in no bin."""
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
