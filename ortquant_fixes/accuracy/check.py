"""Run a changed model and its float model on a few samples, and ask the judge how damaged the changed one is."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto

from ortquant_fixes.accuracy.decisions import comparable_tensors, pin
from ortquant_fixes.accuracy.error import Pair
from ortquant_fixes.accuracy.pairing import as_array
from ortquant_fixes.accuracy.reference import Reference
from ortquant_fixes.accuracy.ruin import GOOD, Damage, Judge, SampleError, damage_of
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.edit import copy_of, remove_where
from ortquant_fixes.graph.exposing import expose
from ortquant_fixes.graph.qdq import Encoding, activation_encodings
from ortquant_fixes.graph.weights import Weights, total_bytes
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.server import Limits
from ortquant_fixes.runtime.sessions import Feed, RunError, Runner
from ortquant_fixes.runtime.worker import WorkerError
from ortquant_fixes.samples.kept import CheckSample
from ortquant_fixes.samples.synthetic import made_up_samples

_MOST_OUTPUT_BYTES = 2**28  # Of the float outputs that are held for one group of samples.
_STEADY_ROWS = 8  # In a group with fewer, one near tie would decide.
_SECONDS_PER_RUN, _BYTES_PER_SECOND = 10, 2e7  # Of CPU time. A run may take a second more for each 20 MB of weights.
IS_CHECKED = ContextVar("ortquant_fixes.is_checked", default=True)


@contextmanager
def without_repair() -> Iterator[None]:
    """Return a context in which quantized models are not checked for ruin, and so not repaired."""
    token = IS_CHECKED.set(False)
    try:
        yield
    finally:
        IS_CHECKED.reset(token)


@dataclass(frozen=True)
class Effort:
    """How much to look at: at least this many samples in all, and this many rows and values in each output."""

    samples: int
    rows: int
    values: int


GLANCE, THOROUGH = Effort(3, 4, 256), Effort(8, 32, 1024)


def limits_for_made_up_inputs(model: ModelProto) -> Limits:
    """Return how long a run may take and how much memory, as a made-up input can ask for any amount of both."""
    size = total_bytes(model)
    return Limits(_SECONDS_PER_RUN + size / _BYTES_PER_SECOND, 2**31 + 2 * size)


def open_runner(model: ModelProto, weights: Weights, label: str, level: int) -> Runner:
    return Runner(weights.stage(weights.set_aside(model)), label, sessions.for_few_runs(level))


class Check:
    """The float model with its samples. It runs without optimizations, which have faults of their own.

    `model` has its large weights in `weights`. Changed models are opened at the optimization `level`. With `limits`,
    a run is ended when it passes them.
    """

    def __init__(
        self,
        model: ModelProto,
        weights: Weights,
        samples: Iterable[CheckSample] = (),
        level: int = sessions.ALL,
        limits: Limits | None = None,
    ) -> None:
        self.weights, self.samples, self.level, self.limits = weights, list(samples), level, limits
        self.comparable = comparable_tensors(model.graph)
        judged = dict.fromkeys([*self.comparable.outputs, *self.comparable.deciding.values()])
        self.is_possible = bool(judged)
        self._outputs = [value.name for value in model.graph.output]
        if list(judged) != self._outputs:
            model, infos = copy_of(model), walk.value_infos(model.graph)
            remove_where(model.graph.output, lambda _: True)
            model.graph.output.extend(infos.get(name, ValueInfoProto(name=name)) for name in judged)
        settings = sessions.for_few_runs(sessions.NONE)
        more = [*self.comparable.pinned, *self._outputs]
        self.reference = Reference(model, weights, settings=settings, limits=limits, also_exposed=more)
        self._needed = list(dict.fromkeys([*judged, *self.comparable.pinned]))
        # A branch that the data choose may be taken by any of the samples.
        fed = {value.name for value in model.graph.input}
        self._needs_all = any(walk.is_op(node, "If") and node.input[0] not in fed for node in model.graph.node)
        self.is_made_up = False
        self._looks: dict[Effort, list[tuple[Judge, list[CheckSample]]]] = {}

    def make_up_samples(self, graph: GraphProto) -> None:
        """Take made-up inputs for the float model's `graph` as the samples."""
        self.samples = list(made_up_samples(graph, self.reference.pairing.state_inputs, self.run_float))
        self.is_made_up = True

    def run_float(self, feed: Feed) -> dict[str, Any] | None:
        """Return all that the check needs of the float model, or None if that fails or gives no finite output."""
        try:
            outputs = self.reference.run(feed, list(dict.fromkeys([*self._needed, *self._outputs])))
        except RunError as error:
            if isinstance(error.__cause__, WorkerError):  # It crashed or hung, which costs too much to try again.
                raise
            return None
        judged = (as_array(outputs[name]) for name in self.reference.pairing.names)
        is_finite = all(np.isfinite(each.max()) for each in judged if each.size and each.dtype.kind == "f")
        return outputs if is_finite else None

    def _has_outputs(self, sample: CheckSample) -> bool:
        """Run the float model if need be. A sample that it fails on is dropped."""
        if not sample.outputs.keys() >= {*self._needed, *self.reference.maps.values()}:
            if (outputs := self.run_float(sample.feed)) is None:
                self.samples.remove(sample)
                return False
            sample.outputs = outputs
        return True

    def pairs(self, sample: CheckSample, actual: Mapping[str, Any]) -> dict[str, Pair | None]:
        state = self.reference.pairing.state_pairs(sample.outputs, actual)
        return {**self.reference.pairs(sample.feed, sample.outputs, actual), **state}

    def _enough(self, group: list[CheckSample], effort: Effort, least: int) -> tuple[Judge, list[CheckSample]]:
        chosen, pairs, size = [], [], 0
        rows, values = defaultdict[str, int](int), defaultdict[str, int](int)
        for sample in filter(self._has_outputs, group):
            chosen.append(sample)
            pairs.append(self.pairs(sample, sample.outputs))
            size += sum(getattr(value, "nbytes", 0) for value in sample.outputs.values())
            for name, pair in pairs[-1].items():
                if pair:
                    rows[name] += math.prod(pair.expected.shape[:-1])
                    values[name] += pair.expected.size
            is_enough = all(rows[name] >= effort.rows and values[name] >= effort.values for name in rows)
            if size > _MOST_OUTPUT_BYTES or (is_enough and len(chosen) >= least and not self._needs_all):
                break
        return Judge(pairs, self.is_made_up), chosen

    def look(self, effort: Effort) -> list[tuple[Judge, list[CheckSample]]]:
        """Return, for each group, the samples that this effort takes and the judge that has learnt from them."""
        if effort not in self._looks:
            groups = defaultdict[Hashable, list[CheckSample]](list)
            for sample in self.samples:
                groups[sample.group].append(sample)
            found = (self._enough(each, effort, math.ceil(effort.samples / len(groups))) for each in groups.values())
            self._looks[effort] = [(judge, chosen) for judge, chosen in found if chosen]
        return self._looks[effort]


class ChangedModel:
    """A changed model in a session. A `runner` that is open on it already saves opening another."""

    def __init__(self, check: Check, model: ModelProto, runner: Runner | None = None, level: int | None = None) -> None:
        self._check = check
        self._renamed: dict[str, str] = {}
        self._encodings: dict[str, Encoding] = {}
        self._pinned: dict[str, str] = {}
        if check.comparable.deciding or check.comparable.pinned:
            model, runner = check.weights.set_aside(model), None
            self._expose_deciding(model)
            self._pinned = pin(model.graph, check.comparable.pinned)
        self._runner = runner or open_runner(
            model, check.weights, "the result", check.level if level is None else level
        )

    def _expose_deciding(self, model: ModelProto) -> None:
        producers = dataflow.producers(model.graph.node)
        # In the QOperator format a node may read the integers of a tensor.
        self._encodings = {each.holder: each for each in activation_encodings(model.graph).values()}
        for (output, slot), name in self._check.comparable.deciding.items():
            if name not in self._check.comparable.outputs:
                self._renamed[name] = (output in producers and walk.operand(producers[output], slot)) or name
        expose(model.graph, self._renamed.values())

    def _outputs(self, sample: CheckSample, more_inputs: Feed) -> dict[str, Any]:
        pinned = {new: sample.outputs[name] for name, new in self._pinned.items()}
        names = {name: self._renamed.get(name, name) for name in self._check.reference.names}
        feed = {**sample.feed, **pinned, **more_inputs}
        results = self._runner.run(feed, list(dict.fromkeys(names.values())), limits=self._check.limits)
        for name in self._encodings.keys() & results.keys():
            _, scale, zero_point = self._encodings[name]
            results[name] = (results[name].astype(np.float32) - zero_point.astype(np.float32)) * scale
        return {name: results[its_name] for name, its_name in names.items()}

    def _damages(self, judge: Judge, samples: Sequence[CheckSample], more_inputs: Feed) -> Iterator[tuple[Damage, int]]:
        """Yield each output's damage, with the number of rows that show it."""
        errors, rows = defaultdict[str, list[SampleError]](list), defaultdict[str, int](int)
        for sample in samples:
            for name, pair in self._check.pairs(sample, self._outputs(sample, more_inputs)).items():
                if pair is None:
                    yield Damage(math.inf, name, "another shape"), _STEADY_ROWS
                else:
                    errors[name].append(judge.error(name, pair))
                    rows[name] += math.prod(pair.expected.shape[:-1])
        yield from ((damage_of(name, errors[name]), rows[name]) for name in errors)

    def damage(self, effort: Effort = THOROUGH) -> Damage:
        """Return the damage of the worst output in the worst group of samples."""
        look = self._check.look(effort)
        found = (self.damage_on(*group, is_one_of_many=len(look) > 1) for group in look)
        return max((each._replace(group=number) for number, each in enumerate(found)), default=Damage(0))

    def damage_on(
        self,
        judge: Judge,
        samples: Sequence[CheckSample],
        more_inputs: Feed | None = None,
        is_one_of_many: bool = False,
    ) -> Damage:
        """Return the damage of the worst output on these samples. A failure to run is infinite damage."""
        pairing, worst = self._check.reference.pairing, Damage(0)
        try:
            for damage, rows in self._damages(judge, samples, more_inputs or {}):
                if is_one_of_many:
                    damage = damage._replace(score=damage.score * max(min(rows / _STEADY_ROWS, 1), GOOD))
                # A cache's error shows in the answers of the later steps, unless the cache is ruined.
                if damage.is_ruined or not (pairing.has_cache and damage.output in pairing.state):
                    worst = max(worst, damage)
        except RunError as error:
            return Damage(math.inf, figure=str(error).removesuffix(" Check the data.").removesuffix("."))
        return worst
