"""Tell on a few samples whether a changed model still does its job.

A result is ruined when its error is about as large as what tells one input from another. The signal-to-noise ratio
alone does not show that, as a large mean flatters it. With the mean taken from the signal, it is harsh on logits and on
sharp probabilities. So an output's clarity is the average of the two, in dB, and a model's is that of its worst output.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.decisions import telling_tensors
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.exposing import expose
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.output_error import decibels
from ortquant_fixes.runtime.outputs import joined_parts, part_numbers, with_part_maps
from ortquant_fixes.runtime.running import Feed, Runner, settings

RUINED_DB = 12.0  # The error is a quarter of the signal.
GOOD_DB = 18.0  # It is half of that.
_MASK = -1e4  # Logits this low, and a hundred times as large as all others, are switched off on purpose.
_MOST_VALUES = 2**20  # Of one output for one sample. A larger one is thinned out, to bound the memory.
Outputs = Mapping[str, Any]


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
    options = settings(level, threads=0, config={"session.intra_op.allow_spinning": "0"})
    options.enable_mem_pattern = False  # It pays off only over many runs.
    return Runner(weights.stage(weights.set_aside(model)), label, options)


def _telling_places(values: NDArray[Any], part: NDArray[np.bool_] | None) -> NDArray[Any] | slice:
    keep = np.isfinite(values) if part is None else part & np.isfinite(values)
    masked = keep & (values <= _MASK)
    if masked.any() and np.abs(values[keep & ~masked]).max(initial=0) * 100.0 < -float(values[masked].max()):
        keep &= ~masked
    step = int(keep.sum()) // _MOST_VALUES + 1
    return slice(None, None, step) if keep.all() else np.flatnonzero(keep)[::step]


class Yardstick:
    """The float model's results on some feeds. It runs without optimizations, which have faults of their own."""

    def __init__(self, model: ModelProto, weights: Weights, feeds: Sequence[Feed]) -> None:
        self.weights, self.feeds = weights, feeds
        outputs, self._deciding = telling_tensors(model.graph)
        self._names = list(dict.fromkeys([*outputs, *self._deciding.values()]))
        self._parts = joined_parts(model.graph, outputs)
        model, self._maps = with_part_maps(model, self._parts)
        fit_ir_version(model)
        expose(model.graph, self._names)
        self._runner = open_runner(model, weights, "the float model", sessions.NONE)
        self._expected: list[dict[str, _Expected]] = []
        self._ignored: set[str] = set()

    @property
    def needs_inner_tensors(self) -> bool:
        return bool(self._deciding)

    def _split(self, results: Outputs) -> Iterator[tuple[str, _Expected]]:
        numbers = part_numbers(self._parts)
        for name in self._names:
            values = np.ravel(results[name])
            parts = {f"{name!r}": None} | {
                f"the part {part!r} of {name!r}": np.ravel(results[self._maps[name]]) == numbers[part]
                for part in self._parts.get(name, ())
            }
            for key, part in parts.items():
                places = _telling_places(values, part)
                yield key, _Expected(name, np.shape(results[name]), places, values[places].astype(np.float32))

    def _run_float(self, index: int) -> dict[str, _Expected]:
        return dict(self._split(self._runner.run(self.feeds[index], [*self._names, *self._maps.values()])))

    def expected(self, count: int) -> list[dict[str, _Expected]]:
        self._expected += map(self._run_float, range(len(self._expected), min(count, len(self.feeds))))
        return self._expected[:count]

    def fewest_values(self) -> int:
        """In any output or part, for one sample."""
        return min((each.values.size for each in self.expected(1)[0].values() if each.values.size), default=1)

    def ignore_random_outputs(self) -> None:
        first, again = self.expected(1)[0], self._run_float(0)
        for key, each in first.items():
            if each.values.shape != again[key].values.shape or not np.allclose(each.values, again[key].values, 1e-3):
                self._ignored.add(key)

    def open(self, model: ModelProto, level: Any) -> tuple[Runner, dict[str, str]]:
        """A session of a changed model, and the names under which it returns the inner tensors that are judged."""
        model, renamed = copy_of(model), {}
        producers = dataflow.producers(model.graph.node)
        for (output, slot), name in self._deciding.items():
            if output in producers and (operand := walk.operand(producers[output], slot)):
                renamed[name] = operand
        expose(model.graph, renamed.values())
        return open_runner(model, self.weights, "the result", level), renamed

    def clarity(
        self, runner: Runner, renamed: Mapping[str, str], count: int, more_inputs: Feed | None = None
    ) -> Clarity:
        """Of a changed model as `open` gives it, on the first `count` feeds."""
        expected, noises = self.expected(count), dict[str, float]()
        for wanted, feed in zip(expected, self.feeds, strict=False):
            results = runner.run({**feed, **(more_inputs or {})})
            for key, each in wanted.items():
                actual = results.get(renamed.get(each.output, each.output))
                # In the QOperator format an inner tensor may exist only as integers.
                if key not in self._ignored and actual is not None and actual.dtype.kind == "f":
                    noises[key] = noises.get(key, 0) + _noise(each, actual)
        values = {key: [wanted[key].values for wanted in expected] for key in noises}
        # An output that is the same for all samples tells no input from another. Unless all are: then the samples are.
        varying = [key for key in noises if not all(np.array_equal(each, values[key][0]) for each in values[key])]
        found = [
            Clarity(decibels(signal, noises[key]), key) for key in varying or noises if (signal := _signal(values[key]))
        ]
        return min(found, default=Clarity(math.inf, "nothing"))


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
