"""Run a quantized model on samples, and collect its losses against the float model."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.bounds import Losses
from ortquant_fixes.measure.conforming import Sample
from ortquant_fixes.measure.metrics import AGREEMENT, Metric
from ortquant_fixes.measure.own_metric import Observation
from ortquant_fixes.measure.running import Loaded
from ortquant_fixes.measure.samples import Samples
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.runtime.reference import Reference
from ortquant_fixes.runtime.running import Runner, settings

_MOST_CACHED_BYTES = 2**30
_SAMPLES_DESPITE_DEADLINE = 30


@dataclass
class Evaluation:
    samples: int = 0
    losses: list[Losses] = field(default_factory=list)  # By the target's metric, for each output and part.
    agreement: dict[str, dict[str, float | None]] = field(default_factory=dict)
    noise: dict[int, float] = field(default_factory=dict)  # A smooth measure of harm, by the sample's index.
    resized: dict[str, int] = field(default_factory=dict)  # In how many samples an output's shape is not float's.

    @property
    def loss(self) -> float:
        """The worst output decides."""
        return max((each.mean for each in self.losses), default=math.inf)

    @property
    def bound(self) -> float:
        """Each output must pass by its own bound, so the risk of a false pass does not grow with their number."""
        return max((each.bound for each in self.losses), default=math.inf)


def _losses(rows: Sequence[tuple[float, float]], metric: Metric) -> Losses:
    loss, weight = np.array(rows, np.float64).T
    return Losses(loss, weight, metric.are_counts)


class Judge:
    """The float model, and what to hold other models to."""

    def __init__(
        self, original: Loaded, weights: Weights, target: Target | None, outputs: Sequence[str] | None, threads: int
    ) -> None:
        self.target, self.threads = target, threads
        self.reference = Reference(original.model, weights, outputs, original.label, threads)
        self.pairing, self.original = self.reference.pairing, self.reference.runner
        if self.reference.maps:  # Their nodes must not be timed.
            self.original = Runner(original.path, original.label, settings(threads=threads))
        if target and target.metric.judges_answers:
            self.reference.ignores_shifts = True
            if outputs:  # The user knows better than our guess.
                self.pairing.embeddings.clear()
        self.own = target.own if target else None
        # A metric of the user's sees every output, unless they chose some.
        self.fetched = self.original.names if self.own and not outputs else self.pairing.names
        self.own_needs_all = False
        self._cache: dict[object, dict[str, Any]] = {}
        self._cached_bytes = 0

    def expected(self, sample: Sample, key: object = None) -> dict[str, Any]:
        """The float outputs. Under a `key` they are kept for the next candidate, while there is room."""
        if key in self._cache:
            return self._cache[key]
        found = self.reference.run(sample.feed, self.fetched, sample.name)
        self.pairing.require_finite(sample.feed, found, sample.name)
        if key is not None and self._cached_bytes < _MOST_CACHED_BYTES:
            self._cache[key] = found
            self._cached_bytes += sum(getattr(value, "nbytes", 0) for value in found.values())
        return found

    def require_finite(self, samples: Samples) -> None:
        """Refuse, before the work, samples that the float model fails on."""
        for index in progress(samples.indexes, "Checking samples"):
            self.expected(samples.load(index))

    def require_judgeable(self, samples: Samples) -> None:
        """Refuse, before the work, a target that fits no output."""
        if self.target is None or self.own:
            return
        for sample in map(samples.load, samples.indexes):
            expected = self.expected(sample)
            pairs = self.reference.pairs(sample.feed, expected, expected, sample.label)
            if any(pair and self.target.metric.loss(pair) for pair in pairs.values()):
                return
        raise OrtQuantError(
            f"No output of the model can be judged by {self.target.name}, which needs an output with "
            f"{self.target.metric.needs}. Choose another target, or name an output with --outputs."
        )

    def probe_own_metric(self, samples: Samples) -> None:
        """Find out whether the user's metric takes only these very samples."""
        if self.own and not self.own.extras:
            flawless = []
            for sample in map(samples.load, samples.indexes):
                expected = self.expected(sample)
                flawless.append(self._observed(sample, expected, expected))
            self.own_needs_all = self.own.needs_all(flawless)

    def _observed(self, sample: Sample, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> Observation:
        first, second = ({name: side[name] for name in self.fetched} for side in (expected, actual))
        return Observation(first, second, sample if self.own and self.own.extras else sample._replace(feed={}))

    def evaluate(self, runner: Runner, samples: Samples, final: bool, deadline: float = math.inf) -> Evaluation:
        """The `final` evaluation has every metric. Others have only the target's, and keep the float outputs."""
        metrics = dict(AGREEMENT) if final else {}
        if self.target and not self.own:
            metrics[self.target.name] = self.target.metric
        rows: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
        result, resized, seen = Evaluation(), Counter[str](), []
        for index in progress(samples.indexes, "Judging"):
            if result.samples >= _SAMPLES_DESPITE_DEADLINE and time.monotonic() > deadline and not self.own_needs_all:
                break
            sample = samples.load(index)
            expected = self.expected(sample, None if final else index)
            actual = runner.run(sample.feed, self.fetched, sample.name)
            pairs = self.reference.pairs(sample.feed, expected, actual, sample.label)
            result.samples += 1
            if not final:
                result.noise[index] = self.reference.noise(pairs)
            resized.update(key for key, pair in pairs.items() if pair is None)
            for key, pair in pairs.items():
                for metric in metrics.values():
                    if pair and (loss := metric.loss(pair)) and any(loss):
                        rows[key][metric.name].append(loss)
            if self.own:
                seen.append(self._observed(sample, expected, actual))
        result.resized = dict(resized)
        for key in dict.fromkeys([*rows, *resized]):
            scores = {n: m.score(_losses(rows[key][n], m).mean) for n, m in metrics.items() if rows[key][n]}
            result.agreement[key] = {name: scores.get(name) if key not in resized else None for name in metrics}
        if self.own and not self.own_needs_all:
            result.losses = [self.own.losses(seen)]
        elif self.own and final:
            result.losses = [Losses(np.array([1 - self.own(seen)]), np.ones(1))]
        elif self.target and not self.own and not resized:
            found = (by_metric[self.target.name] for by_metric in rows.values())
            result.losses = [_losses(each, self.target.metric) for each in found if each]
        return result
