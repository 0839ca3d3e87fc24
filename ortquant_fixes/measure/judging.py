"""Run a quantized model on samples, and collect its losses against the float model."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortquant_fixes.errors import OrtQuantError, listing
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.bounds import Losses
from ortquant_fixes.measure.conforming import Sample
from ortquant_fixes.measure.labels import LabelCheck
from ortquant_fixes.measure.metrics import AGREEMENT, METRICS, Loss, Metric
from ortquant_fixes.measure.own_metric import Observation
from ortquant_fixes.measure.running import Loaded
from ortquant_fixes.measure.samples import Samples
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.measure.tasks.detections import Detections
from ortquant_fixes.measure.tasks.reading import Evidence, Reading, Settings, are_probabilities
from ortquant_fixes.runtime.output_error import RUINOUS_NOISE, Pair
from ortquant_fixes.runtime.pairing import as_array
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.runtime.reference import Reference
from ortquant_fixes.runtime.running import Runner, settings

_MOST_CACHED_BYTES = 2**30
_SAMPLES_DESPITE_DEADLINE = 30
_STUDIED_SAMPLES, _MOST_STUDIED_BYTES = 16, 2**26
# What the target's metric does not fit is held to the first of these that does: to the loss at which it is ruined.
_RUINOUS = {"sqnr": RUINOUS_NOISE, "top1": 0.25}


@dataclass
class Evaluation:
    samples: int = 0
    losses: list[Losses] = field(default_factory=list)  # By the target's metric, for each output and part.
    agreement: dict[str, dict[str, float | None]] = field(default_factory=dict)
    noise: dict[int, float] = field(default_factory=dict)  # A smooth measure of harm, by the sample's index.
    resized: dict[str, int] = field(default_factory=dict)  # In how many samples an output's shape is not float's.
    guarded: list[str] = field(default_factory=list)  # The outputs that were only checked for ruin.
    ruined: dict[str, str] = field(default_factory=dict)  # Those that are, each with its figure.

    @property
    def loss(self) -> float:
        """The worst output decides."""
        return max((each.mean for each in self.losses), default=math.inf)

    @property
    def bound(self) -> float:
        """Each output must pass by its own bound, so the risk of a false pass does not grow with their number."""
        return max((each.bound for each in self.losses), default=math.inf)


class _Tally:
    """The samples' losses, by output or part and by metric."""

    def __init__(self, are_small: set[str]) -> None:
        self.rows: dict[str, dict[str, list[tuple[Any, Any]]]] = defaultdict(lambda: defaultdict(list))
        self._are_small = are_small

    def add(self, key: str, name: str, loss: Loss) -> None:
        if loss and (np.any(loss[0]) or np.any(loss[1])):
            self.rows[key][name].append(loss)

    def losses(self, key: str, metric: Metric) -> Losses | None:
        rows = self.rows.get(key, {}).get(metric.name)
        return metric.losses(rows, evens_out=key not in self._are_small) if rows else None

    def score(self, key: str, metric: Metric) -> float | None:
        losses = self.losses(key, metric)
        return None if losses is None else metric.score(losses.mean)

    def ruin(self, key: str) -> str | None:
        for name, limit in _RUINOUS.items():
            if (losses := self.losses(key, METRICS[name])) is not None:
                return None if losses.mean <= limit else f"{name} {METRICS[name].score(losses.mean):.3g}"
        return None


def _is_map(shape: tuple[int, ...]) -> bool:
    return len(shape) > 3 and shape[2] > 1 and sum(size > 1 for size in shape[1:]) > 1


def _judged(tally: _Tally, metric: Metric, checks: Mapping[str, LabelCheck]) -> dict[str, Losses]:
    """The losses of the outputs that the metric fits, and for which the labels are meant."""
    found = {key: losses for key in tally.rows if (losses := tally.losses(key, metric)) is not None}
    unfit = [key for key in found if key in checks and checks[key].fails]
    if unfit and len(unfit) == len(found):
        accuracies = listing([f"{checks[key].accuracy:.0%} for {key!r}" for key in unfit])
        raise OrtQuantError(
            f"The labels do not fit the float model, whose accuracy on them is {accuracies}, so no drop can show. "
            "Check that they count from 0, in the model's order of classes, or use the target top1."
        )
    return {key: losses for key, losses in found.items() if key not in unfit}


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
        self.reference.ignores_shifts = bool(target and target.metric.judges_answers)
        if outputs and target and (target.metric.judges_answers or target.metric.reading):
            self.pairing.embeddings.clear()  # The user knows better than our guess.
        self.own = target.own if target else None
        # A metric of the user's sees every output, unless they chose some.
        self.fetched = self.original.names if self.own and not outputs else self.reference.names
        self.own_needs_all = False
        self.readings: Sequence[Reading] = ()
        self.assumptions: list[str] = []
        self._task: Metric | None = None  # The metric of the readings.
        self._answerless: set[str] = set()  # Boxes and maps.
        self._are_small: set[str] = set()  # Such as probabilities, whose large rows are those that matter.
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

    def _study(self, samples: Samples) -> None:
        """Learn from float's outputs how to read them."""
        feeds, found, size = [], defaultdict(list), 0
        values: dict[str, list[Any]] = defaultdict(list)
        for sample in map(samples.load, samples.spread(_STUDIED_SAMPLES).indexes):
            expected = self.expected(sample)
            feeds.append(sample.feed)
            for name in self.pairing.names:
                found[name].append(as_array(expected[name]))
                size += found[name][-1].nbytes
            for key, pair in self.reference.pairs(sample.feed, expected, expected).items():
                if pair and pair.is_float:
                    values[key].append(pair.expected)
            if size > _MOST_STUDIED_BYTES:
                break
        self._are_small = {key for key, arrays in values.items() if are_probabilities(map(np.abs, arrays))}
        self.pairing.thresholds = {key: 0.5 for key in self._are_small if are_probabilities(values[key])}
        evidence, target = Evidence(self.pairing, feeds, found), self.target
        if target and target.metric.reading:
            self._task, self.readings = target.metric, target.metric.reading.find(evidence, target.settings)
        elif not (target and target.settings):
            self._task = METRICS["detections"]
            self.readings = [each for each in Detections.find(evidence, Settings()) if each.is_unmistakable]
        self.assumptions = [each.assumed for each in self.readings]
        self._answerless = {name for each in self.readings for name in each.outputs}
        if target and "axis" in target.metric.settings and not target.metric.reading:
            self._study_answers(evidence, target.settings, list(values))
        else:
            self._answerless |= {name for name in found if _is_map(evidence.example(name).shape)}

    def _study_answers(self, evidence: Evidence, settings: Settings, keys: list[str]) -> None:
        if "threshold" in settings:
            self.pairing.thresholds = dict.fromkeys(keys, settings.number("threshold", 0))
        if "axis" in settings:
            settings.index("axis", max(evidence.example(name).ndim for name in evidence.outputs), None)
            self.pairing.set_class_axis(int(settings["axis"]))
        for name in (name for name in keys if name in evidence.outputs and name not in self._answerless):
            axis = evidence.class_axis(name, Settings())
            if axis is None and name in self.pairing.thresholds:
                threshold = self.pairing.thresholds[name]
                self.assumptions.append(f"Each number of {name!r} is read as yes or no, with threshold={threshold:g}.")
            elif axis is not None and axis < evidence.example(name).ndim - 1:
                self.assumptions.append(f"The classes of {name!r} are read with axis={axis}.")

    def require_judgeable(self, samples: Samples) -> None:
        """Find out how to read the outputs, and refuse, before the work, a target that fits none."""
        self._study(samples)
        if self.target is None or self.own:
            return
        metric = self.target.metric
        for sample in map(samples.load, samples.indexes if self.readings or not metric.reading else ()):
            expected, tally = self.expected(sample), _Tally(set())
            pairs = self.reference.pairs(sample.feed, expected, expected, sample.label)
            self._add_losses(tally, [metric], pairs, expected, expected)
            if tally.rows:
                return
        is_detector = self.readings and not metric.reading
        advice = "For a detector use detections=0.9" if is_detector else "Choose another target"
        raise OrtQuantError(
            " ".join(
                [
                    f"No output can be judged by {metric.name}, which needs one with {metric.needs}.",
                    *(self.assumptions if metric.reading else ()),
                    f"{advice}, or name an output with --outputs.",
                ]
            )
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

    def _output_of(self, key: str) -> str:
        return next((name for name in self.pairing.parts if key.startswith(f"{name}[")), key)

    def _add_losses(
        self, tally: _Tally, metrics: Sequence[Metric], pairs: Mapping[str, Pair | None], expected: Any, actual: Any
    ) -> None:
        for key, pair in pairs.items():
            for metric in metrics:
                if pair and not (metric.are_counts and pair.is_float and self._output_of(key) in self._answerless):
                    tally.add(key, metric.name, metric.loss(pair))
        if self._task and self._task in metrics:
            for reading in self.readings:
                sides = ({name: as_array(side[name]) for name in reading.outputs} for side in (expected, actual))
                tally.add(reading.name, self._task.name, reading.loss(*sides))

    def evaluate(self, runner: Runner, samples: Samples, final: bool, deadline: float = math.inf) -> Evaluation:
        """The `final` evaluation has every metric. Others have only the target's, and keep the float outputs.

        In those, a model with a ruined output has no losses, and so can meet no target.
        """
        wanted = self.target.metric if self.target and not self.own else None
        shown = [*AGREEMENT.values(), self._task if self.readings else None] if final else []
        metrics = list(dict.fromkeys(filter(None, [*shown, wanted])))
        tally, guards = _Tally(self._are_small), _Tally(self._are_small)
        result, resized, seen, checks = Evaluation(), Counter[str](), [], defaultdict[str, LabelCheck](LabelCheck)
        for index in progress(samples.indexes, "Judging"):
            if result.samples >= _SAMPLES_DESPITE_DEADLINE and time.monotonic() > deadline and not self.own_needs_all:
                break
            sample = samples.load(index)
            expected = self.expected(sample, None if final else index)
            actual = runner.run(sample.feed, self.fetched, sample.name)
            pairs = self.reference.pairs(sample.feed, expected, actual, sample.label)
            state = self.pairing.state_pairs(expected, actual)
            result.samples += 1
            if not final:
                result.noise[index] = self.reference.noise(pairs, state)
            resized.update(key for key, pair in pairs.items() if pair is None)
            self._add_losses(tally, metrics, pairs, expected, actual)
            for key, pair in (state if self.own else pairs | state).items():
                if pair:
                    name = "sqnr" if pair.is_float else "top1"
                    guards.add(key, name, METRICS[name].loss(pair))
                    if wanted is METRICS["accuracy_drop"]:
                        checks[key].add(pair)
            if self.own:
                seen.append(self._observed(sample, expected, actual))
        read = {name for each in self.readings if wanted is self._task or not self.target for name in each.outputs}
        result.resized = {key: count for key, count in resized.items() if key not in read}
        for key in dict.fromkeys([*tally.rows, *result.resized]):
            fitting = [each for each in metrics if not each.reading or each.name in tally.rows.get(key, ())]
            hidden = [
                each for each in fitting if not each.reading and (key in resized or (each.are_counts and key in read))
            ]
            result.agreement[key] = {each.name: None if each in hidden else tally.score(key, each) for each in fitting}
        judged = _judged(tally, wanted, checks) if wanted else {}
        result.guarded = [key for key in guards.rows if key not in judged and self._output_of(key) not in read]
        result.ruined = {key: figure for key in result.guarded if (figure := guards.ruin(key))}
        if result.ruined and not final:
            return result
        if self.own and not self.own_needs_all:
            result.losses = [self.own.losses(seen)]
        elif self.own and final:
            result.losses = [Losses(np.array([1 - self.own(seen)]), np.ones(1))]
        elif not result.resized:
            result.losses = list(judged.values())
        return result
