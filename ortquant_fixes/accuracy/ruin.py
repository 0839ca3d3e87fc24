"""Tell on a few samples whether a changed model still does its job.

A result is ruined when its error is about as large as what tells one input from another. The signal-to-noise ratio
alone does not show that, as a large mean flatters it. With the mean taken from the signal, it is harsh on logits and on
sharp probabilities. So an output's clarity is the average of the two, in dB, and a model's is that of its worst output.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from ortquant_fixes.accuracy.error import decibels
from ortquant_fixes.accuracy.outputs import joined_parts, part_numbers, with_part_maps
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.decisions import telling_tensors
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.exposing import expose
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.running import Feed, Runner

RUINED_DB = 12.0  # The error is a quarter of the signal.
GOOD_DB = 18.0  # It is half of that.
_MASK = -1e4  # Logits this low, and a hundred times as large as all others, are switched off on purpose.
_MOST_VALUES = 2**20  # Of one output for one sample. A larger one is thinned out, to bound the memory.


class Clarity(NamedTuple):
    db: float
    where: str  # The worst output, or why there is none.

    @property
    def noise(self) -> float:
        """As a share of the signal. The shares of independent errors add up."""
        return float(10 ** (-self.db / 10))


class _Expected(NamedTuple):
    """What the float model gives for one sample, in an output or in a part of one."""

    output: str
    shape: tuple[int, ...]
    places: NDArray[Any] | slice
    values: NDArray[Any]


def open_runner(model: ModelProto, weights: Weights, label: str, level: Any) -> Runner:
    return Runner(weights.stage(weights.set_aside(model)), label, sessions.for_few_runs(level))


def _telling_places(values: NDArray[Any], part: NDArray[np.bool_] | None) -> NDArray[Any] | slice:
    keep = np.isfinite(values) if part is None else part & np.isfinite(values)
    masked = keep & (values <= _MASK)
    if masked.any() and np.abs(values[keep & ~masked]).max(initial=0) * 100.0 < -float(values[masked].max()):
        keep &= ~masked
    step = int(keep.sum()) // _MOST_VALUES + 1
    return slice(None, None, step) if keep.all() else np.flatnonzero(keep)[::step]


class Sample(NamedTuple):
    feed: Feed
    outputs: dict[str, Any]  # The float model's, as far as they are known already.


class Yardstick:
    """The float model's results on some samples. It runs without optimizations, which have faults of their own."""

    def __init__(self, model: ModelProto, weights: Weights, samples: Sequence[Sample]) -> None:
        self.weights, self.samples = weights, samples
        outputs, self.deciding = telling_tensors(model.graph)
        self._names = list(dict.fromkeys([*outputs, *self.deciding.values()]))
        self._parts = joined_parts(model.graph, outputs)
        self._model, self._maps = with_part_maps(model, self._parts)
        fit_ir_version(self._model)
        expose(self._model.graph, self._names)
        self._expected: list[dict[str, _Expected]] = []
        self._random: set[str] = set()

    @cached_property
    def _runner(self) -> Runner:
        return open_runner(self._model, self.weights, "the float model", sessions.NONE)

    def _split(self, sample: Sample) -> Iterator[tuple[str, _Expected]]:
        needed, numbers = [*self._names, *self._maps.values()], part_numbers(self._parts)
        results = sample.outputs if sample.outputs.keys() >= set(needed) else self._runner.run(sample.feed, needed)
        for name in self._names:
            values = np.ravel(results[name])
            parts = {f"{name!r}": None} | {
                f"the part {part!r} of {name!r}": np.ravel(results[self._maps[name]]) == numbers[part]
                for part in self._parts.get(name, ())
            }
            for key, part in parts.items():
                places = _telling_places(values, part)
                yield key, _Expected(name, np.shape(results[name]), places, values[places].astype(np.float32))

    def expected(self, count: int) -> list[dict[str, _Expected]]:
        self._expected += (dict(self._split(sample)) for sample in self.samples[len(self._expected) : count])
        return self._expected[:count]

    def fewest_values(self) -> int:
        """In any output or part, for one sample."""
        return min((each.values.size for each in self.expected(1)[0].values() if each.values.size), default=1)

    def ignore_random_outputs(self) -> None:
        """Those are the ones that differ between runs. Two are new, as seeded ones begin alike in each session."""
        first, second = (dict(self._split(Sample(self.samples[0].feed, {}))) for _ in range(2))
        self._random = {key for key in first if not np.array_equal(first[key].values, second[key].values)}

    def clarity(self, noises: Sequence[Mapping[str, float]]) -> Clarity:
        """From the energy of the noise in each output and part, for each of the first samples."""
        expected = self.expected(len(noises))
        values = {key: [each[key].values for each in expected] for key in noises[0] if key not in self._random}
        # An output that is the same for all samples tells no input from another. Unless all are: then the samples are.
        varying = [key for key, arrays in values.items() if not all(np.array_equal(a, arrays[0]) for a in arrays)]
        signals = {key: _signal(values[key]) for key in varying or values}
        found = (
            Clarity(decibels(signals[key], sum(each[key] for each in noises)), key) for key in signals if signals[key]
        )
        return min(found, default=Clarity(math.inf, "nothing"))


class Trial:
    """A changed model in a session. A `runner` of it, if there is one, saves opening another."""

    def __init__(self, yardstick: Yardstick, model: ModelProto, level: Any, runner: Runner | None = None) -> None:
        self.yardstick, self._renamed = yardstick, dict[str, str]()
        if yardstick.deciding:
            model, runner = copy_of(model), None
            producers = dataflow.producers(model.graph.node)
            for (output, slot), name in yardstick.deciding.items():
                if output in producers and (operand := walk.operand(producers[output], slot)):
                    self._renamed[name] = operand
            expose(model.graph, self._renamed.values())
        self._runner = runner or open_runner(model, yardstick.weights, "the result", level)

    def noises(self, start: int, stop: int, more_inputs: Feed | None = None) -> list[dict[str, float]]:
        """For `Yardstick.clarity`, on these samples."""
        found = []
        for expected, sample in zip(
            self.yardstick.expected(stop)[start:], self.yardstick.samples[start:], strict=False
        ):
            results = self._runner.run({**sample.feed, **(more_inputs or {})})
            actual = {key: results.get(self._renamed.get(each.output, each.output)) for key, each in expected.items()}
            # In the QOperator format an inner tensor may exist only as integers.
            floats = {key: array for key, array in actual.items() if array is not None and array.dtype.kind == "f"}
            found.append({key: _noise(expected[key], array) for key, array in floats.items()})
        return found


def _noise(expected: _Expected, actual: NDArray[Any]) -> float:
    if actual.shape != expected.shape:
        return math.inf
    with np.errstate(all="ignore"):
        return float(np.square(actual.ravel()[expected.places] - expected.values, dtype=np.float64).sum())


def _signal(arrays: Sequence[NDArray[Any]]) -> float:
    """The geometric mean of the energies with and without the mean."""
    count = sum(each.size for each in arrays)
    energy = sum(float(np.square(each, dtype=np.float64).sum()) for each in arrays)
    varied = energy - sum(float(each.sum(dtype=np.float64)) for each in arrays) ** 2 / max(count, 1)
    return math.sqrt(energy * varied) if varied > energy * 1e-12 else energy
