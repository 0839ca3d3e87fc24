"""Even out the channels of the tensors that layers read, so that 8 bits serve all of them. Float results stay."""

from __future__ import annotations

import os
from collections.abc import Container
from dataclasses import dataclass
from functools import reduce
from statistics import median
from typing import Any

from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError, listing, warn
from ortquant_fixes.graph.dataflow import Dataflow, Value
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.passes.activations import Session, each_sample
from ortquant_fixes.passes.equalization.equivalence import Reference, sound_subset, tolerance_for
from ortquant_fixes.passes.equalization.folding import find_fold
from ortquant_fixes.passes.equalization.scale_choice import Choice, Costs, choose
from ortquant_fixes.passes.equalization.simulation import Trial, WeightSample
from ortquant_fixes.passes.equalization.statistics import Moments, Statistics
from ortquant_fixes.passes.equalization.transforms import rewritten
from ortquant_fixes.passes.files import opened
from ortquant_fixes.passes.layers import Group, find_groups
from ortquant_fixes.passes.zero_rows import fragile_values
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.samples.inputs import Sample
from ortquant_fixes.samples.sources import Samples
from ortquant_fixes.storage.loading import ModelSource


@dataclass(frozen=True)
class Equalization:
    """What `equalize` did. Tensors that share their weights count as one.

    `gain_db` is the median, over the changed tensors, of how much less their layers err when quantized.
    `undone` names the tensors whose rewrite changed the float results, and was taken back.
    """

    examined: int
    changed: int = 0
    added_nodes: int = 0
    gain_db: float = 0.0
    undone: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        if not self.examined:
            return "Equalized nothing: no MatMul, Gemm or Conv with a constant float weight lends itself to it."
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


def _observe(session: Session, samples: Samples, statistics: dict[int, list[Statistics]], reference: Reference) -> None:
    def observe(sample: Sample) -> None:  # A function, so that one sample's tensors go before the next come.
        outputs, activations = session.run(sample)
        reference.add(outputs)
        for (index, position), rows in activations:
            statistics[index][position].add(rows)

    for sample in each_sample(samples, "Collecting statistics"):
        observe(sample)


def _best_transform(group: Group, places: list[Statistics], fragile: set[Value]) -> Choice | None:
    layers = group.distinct_layers
    weights = [WeightSample.of(layer, len(layers)) for layer in layers]
    parts = [(each.held_out, each.moments) for each in places if each.moments]
    held_out = [sample for part, _ in parts for sample in part]
    whole = Trial(weights, held_out, reduce(Moments.merged, (moments for _, moments in parts)))
    trials = [Trial(weights, *part) for part in parts] if len(parts) > 1 else []
    return choose(whole, layers[0].is_conv, Costs.in_group(group, fragile), trials)


def _choose_all(groups: list[Group], statistics: dict[int, list[Statistics]], fragile: set[Value]) -> dict[int, Choice]:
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
            f"Not equalized, as one sample cannot both suggest a scale and test it: {listing(untested)}. Give samples "
            "that differ, such as 64, and some for each branch that shares their weights."
        )
    return choices


def equalized(
    model: ModelProto, samples: Samples, weights: Weights, only: Container[str] | None = None
) -> tuple[ModelProto, Equalization]:
    """Return the equalized model and a report. `only` names, by their outputs, the layers whose inputs may change.

    `model` has its large weights in `weights`, the current store. It is not edited, and may be what comes back.
    """
    flow = Dataflow(model)
    groups = find_groups(flow)
    watched = [index for index, group in enumerate(groups) if _is_eligible(group, only)]
    if not watched:
        return model, Equalization(0)
    reference = Reference(tolerance_for(model))
    statistics = {index: [Statistics() for _ in groups[index].places] for index in watched}
    _observe(Session(model, weights, watched), samples, statistics, reference)
    choices = _choose_all(groups, statistics, fragile_values(flow))
    if not choices:
        return model, Equalization(len(watched))

    def rewrite(indexes: list[int]) -> tuple[ModelProto, int]:
        return rewritten(model, {index: choices[index].transform for index in indexes}, weights)

    def keeps_results(candidate: ModelProto) -> bool:
        try:
            session = Session(candidate, weights)
            return reference.matches(session.run(sample)[0] for sample in each_sample(samples, "Checking the results"))
        except OrtQuantError:  # The original did load and run.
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
