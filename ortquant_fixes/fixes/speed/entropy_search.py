"""Entropy calibration's search for a range, with numpy calls where upstream loops over the bins in Python.

Each candidate range is a window of the histogram, centred on zero. The search compares the distribution of the values
when clipped to that window with their distribution when quantized, and picks the least KL divergence.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _quantized_counts(window: NDArray[Any], occupied: NDArray[Any], levels: int) -> NDArray[Any]:
    """The counts of a window after quantization to that many levels.

    Each level merges neighbouring bins, which all get the level's total divided by its number of occupied bins.
    """
    width = window.size // levels
    covered = width * levels
    totals = window[:covered].reshape(levels, width).sum(axis=1)
    totals[-1] += window[covered:].sum()
    occupied_bins = occupied[:covered].reshape(levels, width).sum(axis=1)
    means = np.divide(totals, occupied_bins, out=np.zeros(levels), where=occupied_bins > 0)
    result = np.zeros(window.size, np.int64)
    result[:covered] = means.repeat(width)
    return result


def _threshold(proceed: Any, collector: Any, histogram: Any, num_quantized_bins: int) -> Any:
    counts, edges, lowest, highest = histogram[:4]
    if counts.size < num_quantized_bins:
        return proceed(collector, histogram, num_quantized_bins)
    module = seams.upstream("quantization.calibrate")
    middle = counts.size // 2
    windows = [
        (middle - half, min(middle + half + 1, counts.size)) for half in range(num_quantized_bins // 2, middle + 1)
    ]
    divergences = np.full(len(windows), np.inf)
    for index, (start, end) in enumerate(windows):
        clipped = counts[start:end].copy()
        clipped[0] += counts[:start].sum()
        clipped[-1] += counts[end:].sum()
        quantized = _quantized_counts(counts[start:end], clipped != 0, num_quantized_bins)
        p, q = module.smooth_distribution(clipped), module.smooth_distribution(quantized)
        if p is not None and q is not None:
            divergences[index] = edges.dtype.type(module.entropy(p, q))
    start, end = windows[int(divergences.argmin())]
    return max(edges[start], lowest), min(edges[end], highest)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    method = seams.upstream().CalibrationMethod.Entropy
    return probing.calls(lambda: probing.static(source, calibrate_method=method), "sum") > 256


ENTROPY_SEARCH = Fix(
    name="entropy-search",
    kind=Kind.SPEED,
    fault="Entropy calibration sums bins in Python, for each candidate of each tensor.",
    probe=_probe,
    cure=(
        Patch(
            seams.seam("calibrate", "HistogramCollector.get_entropy_threshold", "histogram num_quantized_bins"),
            _threshold,
            replaces=True,
        ),
    ),
)
