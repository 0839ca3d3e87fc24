"""Entropy calibration's search for a range, with numpy calls where upstream loops over the bins in Python.

Each candidate range is a window of the histogram, centred on zero. The search compares the distribution of the values
when clipped to that window with their distribution when quantized, and picks the least KL divergence.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.first_pass import FIRST_PASS, TensorSummary
from ortquant_fixes.fixes.hosts.job import JOB, job_of
from ortquant_fixes.fixes.speed.percentile_tail import counts_every_value
from ortquant_fixes.patching.fix import Fix, Kind, Patch, Step


def _quantized_counts(window: NDArray[Any], occupied: NDArray[Any], levels: int) -> NDArray[Any]:
    """Return the counts of a window after quantization to that many levels.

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


# entropy-one-pass: Entropy calibration in one pass over the samples, where its search has a single candidate. The
# search tries each window of the histogram that is at least `num_quantized_bins` wide. By default the histogram has
# just that many bins, so the whole of it is the only window, and the counts cannot change the result. With more bins
# (`CalibNumBins`) they matter, and the second pass runs.


class _AnyCountsWillDo(TensorSummary):
    def equivalent_counts(self, edges: NDArray[Any]) -> NDArray[Any]:
        return np.ones(edges.size - 1, np.intp)


def _choose_summary(calibrator: Any) -> type[TensorSummary] | None:
    job = job_of(calibrator)
    has_one_candidate = calibrator.method == "entropy" and calibrator.num_bins == calibrator.num_quantized_bins
    return _AnyCountsWillDo if job and job.ranges_only and has_one_candidate else None


def _probe_one_pass() -> bool:
    return counts_every_value(seams.upstream().CalibrationMethod.Entropy)


ENTROPY_ONE_PASS = Fix(
    name="entropy-one-pass",
    kind=Kind.SPEED,
    fault="With its default bins, Entropy calibration counts every value for a search that has one candidate.",
    probe=_probe_one_pass,
    cure=(
        JOB,
        Step(FIRST_PASS, _choose_summary),
    ),
    relies_on=(seams.CALIBRATION,),
    needs=("histogram-samples",),
)
