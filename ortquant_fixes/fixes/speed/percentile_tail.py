"""Percentile calibration in one pass over the samples.

A percentile such as 99.999 depends only on how many values there are and on the few most extreme ones. The first pass
keeps those. Upstream then gets a histogram whose tails are true and whose other values all sit in one bin between
them, and finds the same range as in the true histogram. Where the tails are too long to keep, the second pass makes
such a histogram, and saves the work of binning the values between them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.first_pass import FIRST_PASS, TensorSummary, histogram
from ortquant_fixes.fixes.hosts.job import JOB, job_of
from ortquant_fixes.patching.fix import Fix, Kind, Step

# At the default percentile this is enough for 400 million values of a tensor. Beyond that, the second pass runs.
_TAIL_LENGTH = 4096


class _Tail:
    """The largest values seen so far or, with a `sign` of -1, the smallest."""

    def __init__(self, sign: int) -> None:
        self.sign = sign
        self.kept: NDArray[Any] = np.empty(0, np.float32)  # Times the sign, so that larger is always more extreme.
        self.cutoff = -np.inf

    def add(self, values: NDArray[Any]) -> None:
        beyond = values[values > self.cutoff] if self.sign > 0 else -values[values < -self.cutoff]
        self.kept = np.concatenate([self.kept, beyond])
        if self.kept.size > 2 * _TAIL_LENGTH:
            self.kept = np.partition(self.kept, -_TAIL_LENGTH)[-_TAIL_LENGTH:].copy()
            self.cutoff = float(self.kept[0])

    def most_extreme(self, count: int) -> NDArray[Any]:
        """Return up to `count` of the kept values, with the most extreme one first."""
        descending = np.sort(self.kept)[::-1][: min(count, _TAIL_LENGTH)]
        return descending if self.sign > 0 else -descending


class _TailCounter:
    """Counts values as `histogram` does, except that those known to lie between the two cuts all go into one bin."""

    def __init__(self, edges: NDArray[Any], tail_length: float, has_low_tail: bool) -> None:
        self.edges, self.tail_length, self.has_low_tail = edges, tail_length, has_low_tail
        self.counts = np.zeros(edges.size - 1, np.intp)

    def _bins_of_tail(self, counts: NDArray[Any]) -> int:
        """Return how many bins, from the start of `counts`, hold a whole tail already. More samples only lower that."""
        return int(np.searchsorted(np.cumsum(counts), self.tail_length)) + 1

    def count(self, values: NDArray[Any]) -> NDArray[Any]:
        start = self._bins_of_tail(self.counts) if self.has_low_tail else 0
        stop = self.counts.size - self._bins_of_tail(self.counts[::-1])
        if start < stop:
            # Slices, as numpy 1 would round a lone edge to the type of the values.
            is_between = (values >= self.edges[start : start + 1]) & (values < self.edges[stop : stop + 1])
            counts = histogram(values[~is_between], self.edges)
            counts[start] += np.count_nonzero(is_between)
        else:
            counts = histogram(values, self.edges)
        self.counts += counts
        return counts


class _TailSummary(TensorSummary):
    def __init__(self, calibrator: Any) -> None:
        super().__init__(calibrator)
        self.total = 0
        # Absolute values are clipped at the top alone. Signed values lose half of that share at each end.
        self.tails = [_Tail(1)] if self.absolute else [_Tail(1), _Tail(-1)]
        self.share_per_tail = (1 - calibrator.percentile / 100) / len(self.tails)
        self.second_pass: _TailCounter | None = None

    def observe(self, values: NDArray[Any]) -> None:
        self.total += values.size
        for tail in self.tails:
            tail.add(values)

    def equivalent_counts(self, edges: NDArray[Any]) -> NDArray[Any] | None:
        others, known = self.total, []
        for tail in self.tails:
            known.append(tail.most_extreme(others))
            others -= known[-1].size
        clipped = self.total * self.share_per_tail
        # If that is a whole number, the rounding in upstream's cumulative sum decides, and that depends on every bin.
        if others and abs(clipped - round(clipped)) < self.total * 1e-12:
            return None
        if others and clipped + 2 > _TAIL_LENGTH:
            self.second_pass = _TailCounter(edges, clipped + 2, has_low_tail=not self.absolute)
            return None
        counts = histogram(np.concatenate(known), edges)
        return counts + others * histogram(known[0][-1:], edges)  # They join the least extreme value of a tail.

    def count(self, values: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
        if self.second_pass is None:
            return super().count(values, edges)
        return self.second_pass.count((np.abs(values) if self.absolute else values).ravel())


def _choose(calibrator: Any) -> type[TensorSummary] | None:
    job = job_of(calibrator)
    return _TailSummary if job and job.ranges_only and calibrator.method == "percentile" else None


def counts_every_value(method: Any) -> bool:
    """Return whether calibration bins every value of every sample. The probes of the speed fixes use this."""
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))

    def calls(function: str, samples: int) -> int:
        feeds = probing.samples(source, samples)
        return probing.calls(lambda: probing.static(source, feeds, calibrate_method=method), function)

    return calls("histogram", samples=4) > calls("histogram", samples=2) or calls("collect", samples=2) > 0


def _probe() -> bool:
    return counts_every_value(seams.upstream().CalibrationMethod.Percentile)


PERCENTILE_TAIL = Fix(
    name="percentile-tail",
    kind=Kind.SPEED,
    fault="Percentile calibration sorts every value into a histogram, of which only the end matters.",
    probe=_probe,
    cure=(
        JOB,
        Step(FIRST_PASS, _choose),
    ),
    relies_on=(seams.CALIBRATION,),
    needs=("histogram-samples",),
)
