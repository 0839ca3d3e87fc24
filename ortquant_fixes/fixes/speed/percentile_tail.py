"""A high percentile of magnitudes depends only on the largest ones, so one pass that keeps those is exact."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.first_pass import FIRST_PASS, TensorSummary
from ortquant_fixes.fixes.hosts.job import JOB, job_of
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.patching.fix import Fix, Kind, Step

# At the default percentile this serves 400 million values a tensor. Past that the second pass runs.
_KEPT = 4096


class _TailSummary(TensorSummary):
    def __init__(self, calibrator: Any) -> None:
        super().__init__(calibrator)
        self.share_above = 1 - calibrator.percentile / 100
        self.total, self.cutoff = 0, -1.0
        self.largest: NDArray[Any] = np.empty(0, np.float16)

    def add_magnitudes(self, magnitudes: NDArray[Any]) -> None:
        self.total += magnitudes.size
        self.largest = np.concatenate([self.largest, magnitudes[magnitudes > self.cutoff]])
        if self.largest.size > 2 * _KEPT:
            self.largest = np.partition(self.largest, -_KEPT)[-_KEPT:].copy()
            self.cutoff = self.largest[0]

    def counts(self, edges: NDArray[Any]) -> NDArray[Any] | None:
        above = self.total * self.share_above
        # On a whole number, rounding in upstream's cumulative sum decides, and that takes every bin.
        is_tie = abs(above - round(above)) < self.total * 1e-12
        if self.largest.size < self.total and (is_tie or above + 2 > _KEPT):
            return None
        counts = self.count(self.largest, edges)
        counts[0] += self.total - self.largest.size
        return counts


def _choose(calibrator: Any) -> type[TensorSummary] | None:
    job = job_of(calibrator)
    return _TailSummary if job and job.ranges_only and TensorSummary(calibrator).absolute else None


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))

    def calibrate(count: int) -> None:
        probing.static(source, probing.samples(source, count), calibrate_method=method)

    # Work per sample, such as a second run, or a histogram of everything at once.
    method = probing.upstream().CalibrationMethod.Percentile
    more_histograms = probing.calls(lambda: calibrate(4), "histogram") > probing.calls(
        lambda: calibrate(2), "histogram"
    )
    return more_histograms or probing.calls(lambda: calibrate(2), "collect") > 0


FIX = Fix(
    name="percentile-tail",
    kind=Kind.SPEED,
    fault="Percentile calibration sorts every value into a histogram, of which only the end matters.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        JOB,
        Step(FIRST_PASS, _choose),
    ),
    relies_on=(seams.CALIBRATION,),
    needs=("histogram-samples",),
)
