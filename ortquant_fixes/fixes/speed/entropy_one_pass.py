"""Entropy calibration in one pass over the samples, where its search has a single candidate.

The search tries each window of the histogram that is at least `num_quantized_bins` wide. By default the histogram has
just that many bins, so the whole of it is the only window, and the counts cannot change the result. With more bins
(`CalibNumBins`) they matter, and the second pass runs.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.first_pass import FIRST_PASS, TensorSummary
from ortquant_fixes.fixes.hosts.job import JOB, job_of
from ortquant_fixes.fixes.speed.percentile_tail import counts_every_value
from ortquant_fixes.patching.fix import Fix, Kind, Step


class _AnyCountsWillDo(TensorSummary):
    def equivalent_counts(self, edges: NDArray[Any]) -> NDArray[Any]:
        return np.ones(edges.size - 1, np.intp)


def _choose(calibrator: Any) -> type[TensorSummary] | None:
    job = job_of(calibrator)
    has_one_candidate = calibrator.method == "entropy" and calibrator.num_bins == calibrator.num_quantized_bins
    return _AnyCountsWillDo if job and job.ranges_only and has_one_candidate else None


def _probe() -> bool:
    return counts_every_value(seams.upstream().CalibrationMethod.Entropy)


ENTROPY_ONE_PASS = Fix(
    name="entropy-one-pass",
    kind=Kind.SPEED,
    fault="With its default bins, Entropy calibration counts every value for a search that has one candidate.",
    probe=_probe,
    cure=(
        JOB,
        Step(FIRST_PASS, _choose),
    ),
    relies_on=(seams.CALIBRATION,),
    needs=("histogram-samples",),
)
