"""The search for the threshold with the least KL divergence, with numpy in place of loops over bins."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _coarsened(window: NDArray[Any], occupied: NDArray[Any], levels: int) -> NDArray[Any]:
    """The window as `levels` levels can hold it: each level's mass, spread over its occupied bins."""
    width = window.size // levels
    covered = width * levels
    mass = window[:covered].reshape(levels, width).sum(axis=1)
    mass[-1] += window[covered:].sum()
    bins = occupied[:covered].reshape(levels, width).sum(axis=1)
    result = np.zeros(window.size, np.int64)
    result[:covered] = np.divide(mass, bins, out=np.zeros(levels), where=bins > 0).repeat(width)
    return result


def _threshold(proceed: Any, collector: Any, histogram: Any, num_quantized_bins: int) -> Any:
    counts, edges, lowest, highest = histogram[:4]
    if counts.size < num_quantized_bins:
        return proceed(collector, histogram, num_quantized_bins)
    module, middle = probing.upstream("quantization.calibrate"), counts.size // 2
    windows = [
        (middle - half, min(middle + half + 1, counts.size)) for half in range(num_quantized_bins // 2, middle + 1)
    ]
    divergences = np.full(len(windows), np.inf)
    for index, (start, end) in enumerate(windows):
        clipped = counts[start:end].copy()
        clipped[0] += counts[:start].sum()
        clipped[-1] += counts[end:].sum()
        coarse = _coarsened(counts[start:end], clipped != 0, num_quantized_bins)
        p, q = module.smooth_distribution(clipped), module.smooth_distribution(coarse)
        if p is not None and q is not None:
            divergences[index] = edges.dtype.type(module.entropy(p, q))
    start, end = windows[int(divergences.argmin())]
    return lowest if edges[start] < lowest else edges[start], highest if edges[end] > highest else edges[end]


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    method = probing.upstream().CalibrationMethod.Entropy
    return probing.calls(lambda: probing.static(source, calibrate_method=method), "sum") > 256


FIX = Fix(
    name="entropy-search",
    kind=Kind.SPEED,
    fault="Entropy calibration sums bins in Python, for each candidate of each tensor.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        Patch(
            seams.seam("calibrate", "HistogramCollector.get_entropy_threshold", "histogram num_quantized_bins"),
            _threshold,
            replaces=True,
        ),
    ),
)
