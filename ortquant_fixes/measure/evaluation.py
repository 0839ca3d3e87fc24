"""Run a quantized model on samples, and collect its losses against the float model."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortquant_fixes.accuracy.error import decibels
from ortquant_fixes.accuracy.reference import Outputs, Reference
from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.bounds import LEAST_SAMPLES, Losses
from ortquant_fixes.measure.metrics import AGREEMENT
from ortquant_fixes.measure.output_layout import LAYOUT_SAMPLES, OutputLayout, infer_layout
from ortquant_fixes.measure.tally import Tally
from ortquant_fixes.measure.targets import Observation, Target
from ortquant_fixes.measure.timing import Loaded
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.runtime.server import Settings
from ortquant_fixes.runtime.sessions import ALL, Runner
from ortquant_fixes.samples.inputs import Sample
from ortquant_fixes.samples.sources import Samples

_MOST_CACHED_BYTES = 2**29
_NEXT_STEP = " in the next step"


@dataclass
class Evaluation:
    samples: int = 0
    losses: list[Losses] = field(default_factory=list)  # By the target's metric, for each output and part.
    agreement: dict[str, dict[str, float | None]] = field(default_factory=dict)
    noise: dict[int, float] = field(default_factory=dict)  # A smooth measure of harm, by the sample's index.
    resized: dict[str, int] = field(default_factory=dict)  # In how many samples an output's shape is not float's.
    guarded: list[str] = field(default_factory=list)  # The outputs that were only checked for ruin.
    ruined: dict[str, str] = field(default_factory=dict)  # Those that are, each with its figure.
    # The ruined outputs that the target judges. The target decides, as a user may ask for little, but they are named.
    ruined_anyway: dict[str, str] = field(default_factory=dict)
    has_no_bound: bool = False  # Whether the user's metric can only score all samples at once.

    @property
    def loss(self) -> float:
        """Return the mean loss of the worst output."""
        return max((each.mean for each in self.losses), default=math.inf)

    @property
    def bound(self) -> float:
        """Return the worst output's bound. As each must pass, more outputs do not raise the risk of a false pass."""
        return max((each.bound for each in self.losses), default=math.inf)


class Evaluator:
    """Scores quantized models against one float model, by the target's metric and for ruin."""

    def __init__(
        self,
        reference: Reference,
        target: Target | None,
        outputs: Sequence[str] | None,
        threads: int = 1,
        original: Runner | None = None,
    ) -> None:
        self.target, self.threads, self.reference = target, threads, reference
        self.pairing, self.original = reference.pairing, original or reference.runner
        self.reference.ignores_shifts = bool(target and target.metric.judges_answers)
        if outputs and target and (target.metric.judges_answers or target.metric.reading):
            self.pairing.embeddings.clear()  # The user knows better than our guess.
        self.own = target.own if target else None
        # A metric of the user's sees every output, unless they chose some.
        self.fetched = self.original.names if self.own and not outputs else self.reference.names
        self.own_needs_all = False
        self.layout = OutputLayout()
        self._cache: dict[object, dict[str, Any]] = {}
        self._cached_bytes = 0

    @classmethod
    def of(
        cls, original: Loaded, weights: Weights, target: Target | None, outputs: Sequence[str] | None, threads: int
    ) -> Evaluator:
        """Open the float model."""
        settings = Settings(ALL, threads)
        reference = Reference(original.model, weights, outputs, original.label, settings)
        # The nodes that tell the parts of a joined output apart must not be timed.
        timed = Runner(original.path, original.label, settings) if reference.maps else None
        return cls(reference, target, outputs, threads, timed)

    def expected(self, sample: Sample, key: object = None) -> dict[str, Any]:
        """Return the float outputs. With a `key` they are cached for the next candidate, while there is room."""
        if key in self._cache:
            return self._cache[key]
        found = self.reference.run(sample.feed, self.fetched, sample.name)
        self.pairing.require_finite(sample.feed, found, sample.name)
        if key is not None and self._cached_bytes < _MOST_CACHED_BYTES:
            self._cache[key] = found
            self._cached_bytes += sum(getattr(value, "nbytes", 0) for value in found.values())
        return found

    def require_finite(self, samples: Samples, seconds: float = math.inf) -> float:
        """Refuse samples that the float model fails on, for at most `seconds`. Return the time that one run takes."""
        start, count = time.monotonic(), 0
        for index in progress(samples.indexes, "Checking samples"):
            self.expected(samples.load(index))
            count += 1
            if count > 1 and time.monotonic() > start + seconds:
                break
        return max(time.monotonic() - start, 1e-9) / count

    def require_judgeable(self, samples: Samples) -> None:
        """Find out how to read the outputs, and refuse, before the work, a target that fits none."""
        examined = map(samples.load, samples.spread(LAYOUT_SAMPLES).indexes)
        self.layout = infer_layout(self.reference, ((each.feed, self.expected(each)) for each in examined), self.target)
        if self.target is None or self.own:
            return
        metric, readings = self.target.metric, self.layout.readings
        tally = Tally(self.layout, [metric])
        for sample in map(samples.load, samples.indexes if readings or not metric.reading else ()):
            expected = self.expected(sample)
            tally.add(self.reference.pairs(sample.feed, expected, expected, sample.label), expected, expected)
            if tally.fits(metric):
                return
        assumed = "".join(f" {each}" for each in self.layout.assumptions if metric.reading)
        advice = "For a detector use detections=0.9" if readings and not metric.reading else "Choose another target"
        raise OrtQuantError(
            f"No output can be judged by {metric.name}, which needs one with {metric.needs}.{assumed} "
            f"{advice}, or name an output with --outputs."
        )

    def probe_own_metric(self, samples: Samples) -> None:
        """Find out whether the user's metric works only on exactly these samples, in this order."""
        if self.own and not self.own.extras:
            flawless = []
            for sample in map(samples.load, samples.indexes):
                expected = self.expected(sample)
                flawless.append(self._observed(sample, expected, expected))
            self.own_needs_all = self.own.needs_all(flawless)

    def _observed(self, sample: Sample, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> Observation:
        first, second = ({name: side[name] for name in self.fetched} for side in (expected, actual))
        return Observation(first, second, sample if self.own and self.own.extras else sample._replace(feed={}))

    def _add_next_step(self, tally: Tally, runner: Runner, sample: Sample, first: Outputs, second: Outputs) -> None:
        """Run the sample again from each model's own state, because a state's error shows only in the next step."""
        feeds = [self.pairing.fed_back(sample.feed, side) for side in (first, second)]
        if feeds[0] and feeds[1]:
            source = f"{sample.name}, with its state fed back,"
            expected = self.reference.run(feeds[0], self.pairing.names, source)
            actual = runner.run(feeds[1], self.pairing.names, source)
            tally.add(self.reference.pairs(feeds[0], expected, actual), expected, actual, _NEXT_STEP)

    def evaluate(self, runner: Runner, samples: Samples, final: bool, deadline: float = math.inf) -> Evaluation:
        """Run a model on the samples, and return its losses.

        The `final` evaluation has every metric. The others have only the target's, and give a model with a ruined
        output no losses, so that it cannot be chosen.
        """
        wanted, state_names = self.target.metric if self.target and not self.own else None, self.pairing.state
        shown = [*AGREEMENT.values(), self.layout.task] if final else []
        tally = Tally(self.layout, list(dict.fromkeys(filter(None, [*shown, wanted]))))
        result, seen = Evaluation(has_no_bound=self.own_needs_all), []
        for index in progress(samples.indexes, "Judging"):
            if result.samples >= LEAST_SAMPLES and time.monotonic() > deadline and not self.own_needs_all:
                break
            sample = samples.load(index)
            expected = self.expected(sample, (final, index))
            actual = runner.run(sample.feed, self.fetched, sample.name)
            pairs = self.reference.pairs(sample.feed, expected, actual, sample.label)
            state = self.pairing.state_pairs(expected, actual)
            result.samples += 1
            if not final:
                result.noise[index] = self.reference.noise(pairs, state)
            tally.add(pairs, expected, actual)
            for name, pair in state.items():
                tally.add_pair(name, pair, ())
            if self.own:
                seen.append(self._observed(sample, expected, actual))
            else:
                self._add_next_step(tally, runner, sample, expected, actual)
        result.resized, result.agreement = dict(tally.resized), tally.agreement(state_names)
        judged = tally.judged(wanted, state_names) if wanted else {}
        damages = tally.damages()
        result.guarded = [key for key in damages if key in state_names or not (self.own or key in judged)]
        is_pooled = wanted and not (wanted.are_counts or wanted.judges_answers)
        for key, damage in damages.items():
            is_hidden = self.target and is_pooled and tally.hides(damage, self.target.allowed_loss)
            if is_hidden:
                result.ruined[key] = f"an SQNR of {decibels(1, damage.noise):.1f} dB, which large values hide"
            elif damage.is_ruined:
                (result.ruined if key in result.guarded else result.ruined_anyway)[key] = damage.figure
        if result.ruined and not final:
            return result
        if self.own and not self.own_needs_all:
            result.losses = [self.own.losses(seen)]
        elif self.own and final:
            result.losses = [Losses(np.array([1 - self.own(seen)]), np.ones(1))]
        elif not result.resized:
            result.losses = list(judged.values())
        return result
