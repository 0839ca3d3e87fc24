"""Run and time models in optimized sessions, as their users do."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.fixes.hosts import sessions
from ortquant_fixes.measure.conforming import Feed
from ortquant_fixes.measure.metrics import Outputs
from ortquant_fixes.measure.progress import progress
from ortquant_fixes.measure.samples import Samples

_TIMED_SAMPLES, _LEAST_PAIRS, _MOST_PAIRS, _TIMING_SECONDS = 4, 8, 2000, 1.5


class Runner:
    def __init__(self, path: Path, label: str, threads: int = 1, level: Any = sessions.ALL) -> None:
        settings, self.label = sessions.options(level), label
        settings.intra_op_num_threads = threads
        try:
            self.session = sessions.open_session(path, settings)
        except Exception as error:  # onnxruntime's errors share no base class.
            advice = " Name its library with --custom-ops-library." if "is not a registered" in str(error) else ""
            raise OrtQuantError(f"onnxruntime cannot load {label}: {one_line(error)}{advice}") from error
        self.names = [output.name for output in self.session.get_outputs()]

    def run(self, feed: Feed) -> dict[str, Any]:
        try:
            return dict(zip(self.names, self.session.run(None, feed), strict=True))
        except Exception as error:
            raise OrtQuantError(f"A sample makes {self.label} fail: {one_line(error)} Check the data.") from error

    def outputs(self, samples: Iterable[Feed]) -> Outputs:
        # Copied, as in some releases an output can share the memory of an input.
        return [copy.deepcopy(self.run(feed)) for feed in progress(samples, "Running")]


def _seconds(runner: Runner, feed: Feed) -> float:
    start = time.perf_counter()
    runner.session.run(None, feed)
    return time.perf_counter() - start


def speedup(original: Runner, candidate: Runner, samples: Samples) -> float:
    """The median over pairs of runs, so that a busy moment on the machine hits both models alike."""
    feeds: Sequence[Feed] = list(samples.spread(_TIMED_SAMPLES))
    candidate.run(feeds[0])
    ratios: list[float] = []
    end = time.perf_counter() + _TIMING_SECONDS
    while len(ratios) < _LEAST_PAIRS or (time.perf_counter() < end and len(ratios) < _MOST_PAIRS):
        feed = feeds[len(ratios) % len(feeds)]
        ratios.append(_seconds(original, feed) / _seconds(candidate, feed))
    return statistics.median(ratios)
