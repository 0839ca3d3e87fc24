"""Shift and scale the outlier channels of the layers' inputs, and check that the float results stay the same."""

from __future__ import annotations

import functools
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from statistics import median
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, listing, warn
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.dataflow import Array, Dataflow, Value
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.passes.equalization.scale_choice import ChosenTransform, Costs, Simulation, WeightSample, choose
from ortquant_fixes.passes.equalization.statistics import Moments, Statistics
from ortquant_fixes.passes.equalization.transforms import find_fold, rewritten
from ortquant_fixes.passes.layer_groups import Group, find_groups
from ortquant_fixes.passes.model_and_samples import ActivationSession, each_sample, opened
from ortquant_fixes.passes.zero_rows import fragile_values
from ortquant_fixes.runtime.blas import one_thread_if_small
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.samples.inputs import Sample
from ortquant_fixes.samples.sources import Samples
from ortquant_fixes.storage.loading import ModelSource

_CHECKED_IN_A_REPAIR = 2


@dataclass(frozen=True)
class Equalization:
    """A report of what `equalize` did. Tensors that share their weights count as one.

    `gain_db` is the median, over the changed tensors, of the fall in their layers' quantization error. `undone` names
    the tensors whose rewrite changed the float results, and was taken back.
    """

    examined: int
    changed: int = 0
    added_nodes: int = 0
    gain_db: float = 0.0
    undone: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        if not self.examined:
            return "Equalized nothing: no MatMul, Gemm or Conv with a constant float weight can be equalized."
        if not self.changed:
            return f"Equalized 0 of {self.examined} tensors: none showed a gain on the samples."
        return (
            f"Equalized {self.changed} of {self.examined} tensors, adding {self.added_nodes} nodes: on held-out "
            f"samples the rounding error of their layers falls by a median of {self.gain_db:.1f} dB."
        )


def _name(group: Group) -> str:
    return group.activations[0].value.name


def _is_eligible(group: Group, only: Container[str] | None) -> bool:
    if only is not None and not any(layer.node.outputs[0].name in only for layer in group.layers):
        return False
    # The input of a Conv is scaled only by folding: between integer Convs, an added node would come too late.
    return not group.layers[0].is_conv or all(map(find_fold, group.activations))


def _observe(
    session: ActivationSession, samples: Samples, statistics: dict[int, list[Statistics]], reference: ExpectedOutputs
) -> None:
    def observe(sample: Sample) -> None:  # A function, so that one sample's tensors go before the next come.
        outputs, activations = session.run(sample)
        reference.add(outputs)
        for (index, position), rows in activations:
            statistics[index][position].add(rows)

    for sample in each_sample(samples, "Collecting statistics"):
        observe(sample)


def _best_transform(group: Group, places: list[Statistics], fragile: set[Value]) -> ChosenTransform | None:
    layers = group.distinct_layers
    weights = [WeightSample.of(layer, len(layers)) for layer in layers]
    parts = [(each.held_out, each.moments) for each in places if each.moments]
    held_out = [sample for part, _ in parts for sample in part]
    whole = Simulation(weights, held_out, reduce(Moments.merged, (moments for _, moments in parts)))
    simulations = [Simulation(weights, *part) for part in parts] if len(parts) > 1 else []
    return choose(whole, layers[0].is_conv, Costs.in_group(group, fragile), simulations)


def _choose_all(
    groups: list[Group], statistics: dict[int, list[Statistics]], fragile: set[Value]
) -> dict[int, ChosenTransform]:
    choices, broken, untested = {}, [], []
    for index, places in progress(list(statistics.items()), "Trying shifts and scales"):
        if not all(each.is_finite for each in places):
            broken.append(repr(_name(groups[index])))
        elif all(each.held_out for each in places):
            if choice := _best_transform(groups[index], places, fragile):
                choices[index] = choice
        elif any(each.moments for each in places):
            untested.append(repr(_name(groups[index])))
    if broken:
        warn(f"Not equalized, as the samples give them NaN or infinite values: {listing(broken)}. Check the data.")
    if untested:
        warn(
            f"Not equalized, as one sample is too few to choose a scale and to test it: {listing(untested)}. Give "
            "samples that differ, such as 64, and some for each branch that shares their weights."
        )
    return choices


@one_thread_if_small()
def equalized(
    model: ModelProto, samples: Samples, weights: Weights, only: Container[str] | None = None
) -> tuple[ModelProto, Equalization]:
    """Return the equalized model and a report.

    A repair passes `only`, which names by their outputs the layers whose inputs may change. It measures its result
    against the float model anyway, so the rewrite is then checked on a few samples instead of all.

    `model` has its large weights in `weights`, the current store. It is not edited, and may be what comes back.
    """
    flow = Dataflow(model)
    groups = find_groups(flow)
    watched = [index for index, group in enumerate(groups) if _is_eligible(group, only)]
    if not watched:
        return model, Equalization(0)
    reference = ExpectedOutputs(tolerance_for(model))
    statistics = {index: [Statistics() for _ in groups[index].places] for index in watched}
    _observe(ActivationSession(model, weights, watched), samples, statistics, reference)
    choices = _choose_all(groups, statistics, fragile_values(flow))
    if not choices:
        return model, Equalization(len(watched))

    checked = samples if only is None else samples.take(samples.indexes[:_CHECKED_IN_A_REPAIR])

    def rewrite(indexes: list[int]) -> tuple[ModelProto, int]:
        return rewritten(model, {index: choices[index].transform for index in indexes}, weights)

    def keeps_results(candidate: ModelProto) -> bool:
        try:
            session = ActivationSession(candidate, weights)
            return reference.matches(session.run(sample)[0] for sample in each_sample(checked, "Checking the results"))
        except OrtQuantError:  # The original loads and runs, so the rewrite is the cause.
            return False

    kept = list(choices)
    result, added_nodes = rewrite(kept)
    if not keeps_results(result):
        if not keeps_results(model):
            warn("Nothing was equalized: the model's own results differ from run to run, so no change can be checked.")
            return model, Equalization(len(watched))
        kept = sound_subset(kept, lambda indexes: keeps_results(rewrite(indexes)[0]))
        result, added_nodes = rewrite(kept)
    undone = tuple(_name(groups[index]) for index in sorted(choices.keys() - set(kept)))
    if undone:
        names = listing([repr(name) for name in undone])
        warn(f"Equalizing {names} changed the float results beyond rounding, and was undone.")
    gain_db = median(choices[index].gain_db for index in kept) if kept else 0.0
    return result, Equalization(len(watched), len(kept), added_nodes, gain_db, undone)


def equalize(
    source: ModelSource, output: str | os.PathLike[str], data: Any, *, external_data: bool = False
) -> Equalization:
    """Write a float model with the same inputs, outputs and results, which quantizes more accurately.

    `source` is a path or a ModelProto, best after `quant_pre_process`. `data` is what `quantize_to_target` takes.
    """
    with opened(source, output, data) as files:
        result, report = equalized(files.model, files.samples, files.weights)
        files.save(result, external_data)
    return report


# The relative error of an output that counts as rounding.
_FLOAT32_TOLERANCE, _FLOAT16_TOLERANCE = 2e-4, 1e-2
_MOST_VALUES = 4096
# Rounding can tip a near tie, as in an ArgMax.
_MOST_CHANGED_INTEGERS = 0.01


def tolerance_for(model: ModelProto) -> float:
    """Return the relative error that counts as rounding. It is larger if any part of the model is in float16."""
    types = {tensor.data_type for tensor, _ in walk.tensors(model)}
    types.update(walk.attribute(node, "to") for node in walk.nodes(model.graph) if walk.is_op(node, "Cast"))
    return _FLOAT16_TOLERANCE if TensorProto.FLOAT16 in types else _FLOAT32_TOLERANCE


@functools.lru_cache(maxsize=16)
def _positions(size: int) -> Array:
    return np.random.default_rng(0).integers(size, size=_MOST_VALUES)


def _excerpt(output: Any) -> Array:
    """Return a bounded selection of an output's values, as numbers. It may be a sequence, a map, text or None."""
    if output is None:
        return np.zeros(0)
    if isinstance(output, Mapping):
        output = np.array(list(output.values()))
    elif isinstance(output, list):
        output = np.concatenate([_excerpt(item) for item in output]) if output else np.zeros(0)
    values: Array = output.ravel()
    if values.size > _MOST_VALUES:
        values = values[_positions(values.size)]
    if values.dtype.kind in "OU":
        return np.array([zlib.crc32(str(text).encode()) for text in values], np.int64)
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64)


def _energy(values: Array) -> float:
    return float(np.square(values[np.isfinite(values)], dtype=np.float64).sum())


class ExpectedOutputs:
    """Excerpts of the original's outputs, in a file so that memory does not grow with the samples.

    The file has no name, so nothing of the user's data is left if the process is killed.
    """

    def __init__(self, tolerance: float) -> None:
        self._file, self.tolerance = tempfile.TemporaryFile(), tolerance  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = 0
        self._energies: dict[int, float] = {}

    def add(self, outputs: Sequence[Any]) -> None:
        self._count += 1
        for index, excerpt in enumerate(map(_excerpt, outputs)):
            np.save(self._file, excerpt)
            self._energies[index] = self._energies.get(index, 0) + _energy(excerpt)

    def matches(self, results: Iterable[Sequence[Any]]) -> bool:
        """Return whether the outputs in `results`, for the same samples in the same order, equal the stored ones."""
        self._file.seek(0)
        return all(
            self._is_close(index, np.load(self._file), _excerpt(output))
            for outputs in results
            for index, output in enumerate(outputs)
        )

    def _is_close(self, index: int, expected: Array, actual: Array) -> bool:
        if expected.shape != actual.shape:
            return False
        if expected.dtype.kind != "f":
            return bool(np.count_nonzero(expected != actual) <= _MOST_CHANGED_INTEGERS * expected.size)
        finite = np.isfinite(expected)
        if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
            return False
        # An output that happens to be near 0 on one sample is judged by its usual size.
        energy = max(_energy(expected), self._energies[index] / self._count)
        return bool(np.square(expected[finite] - actual[finite]).sum() <= self.tolerance**2 * energy)


def sound_subset(rewrites: list[int], is_sound: Callable[[list[int]], bool], kept: Sequence[int] = ()) -> list[int]:
    """Return those of `rewrites` that keep the results when added to `kept`. The others are found by bisection.

    All of `rewrites` together must be known to change the results.
    """
    if len(rewrites) == 1:
        return []
    found: list[int] = []
    for half in (rewrites[: len(rewrites) // 2], rewrites[len(rewrites) // 2 :]):
        base = [*kept, *found]
        found += half if is_sound([*base, *half]) else sound_subset(half, is_sound, base)
    return found
