"""Open the model and the samples of a pass, and run the model to fetch the activations that its layers read."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from ortquant_fixes.accuracy.decisions import RANDOM
from ortquant_fixes.errors import warn
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.dataflow import Array, Dataflow
from ortquant_fixes.graph.edit import copy_of, set_attribute
from ortquant_fixes.graph.exposing import expose, lift
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import Weights, scratch
from ortquant_fixes.passes.layer_groups import computing_type, find_groups
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.runtime.sessions import Runner
from ortquant_fixes.samples.inputs import Inputs, Sample
from ortquant_fixes.samples.sources import Samples, read_samples
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import ModelSource, load
from ortquant_fixes.storage.overwrites import refuse_overwrites

Place = tuple[int, int]  # A position in `find_groups`, and one in that group's `places`.


def each_sample(samples: Samples, what: str) -> Iterator[Sample]:
    """Yield the samples one at a time, and show the progress under the title `what`."""
    return map(samples.load, progress(samples.indexes, what))


def _lifted_inputs(model: ModelProto, watched: Sequence[int]) -> Iterator[tuple[Place, str, int]]:
    """Make the watched activations available in the main graph. Yield each one's place, name and channel axis."""
    groups, names = find_groups(Dataflow(model)), Names.of_values(model.graph)
    for index in watched:
        for position, (layer, *_) in enumerate(groups[index].places):
            name = lift(layer.node.scope, layer.node.proto.input[0], computing_type(layer.node), names)
            yield (index, position), name, layer.channel_axis


class ActivationSession:
    """A session that also returns the inputs of some layers, even from inside If branches.

    `watched` holds the positions of those layers' groups in the result of `find_groups`.
    """

    def __init__(self, model: ModelProto, weights: Weights, watched: Sequence[int] = ()) -> None:
        self._outputs = [output.name for output in model.graph.output]
        model = copy_of(model)
        # With seeds, two models that draw random numbers can be compared.
        for seed, node in enumerate(node for node in walk.nodes(model.graph) if walk.is_op(node, *RANDOM)):
            set_attribute(node, "seed", float(seed))
        self._watched = list(_lifted_inputs(model, watched)) if watched else []
        expose(model.graph, (name for _, name, _ in self._watched))
        self._runner = Runner(weights.stage(model), "the model", sessions.for_few_runs(sessions.ALL), model)

    def run(self, sample: Sample) -> tuple[list[Any], Iterator[tuple[Place, Array]]]:
        """Return the model's outputs, and each watched activation that was computed, with a column per channel."""
        results = self._runner.run(sample.feed, source=sample.name)
        activations = (
            (place, _as_rows(results[name], axis)) for place, name, axis in self._watched if results[name].size
        )
        return [results[name] for name in self._outputs], activations


def _as_rows(array: Array, axis: int) -> Array:
    return array.swapaxes(axis, -1).reshape(-1, array.shape[axis]).astype(np.float32, copy=False)


@dataclass(frozen=True)
class PassFiles:
    """What a pass from file to file works on. `model` has its large weights on disk, in `weights`."""

    model: ModelProto
    samples: Samples
    weights: Weights
    source: Path | None
    output: Path

    def save(self, result: ModelProto, external_data: bool, attributes: bool = False) -> None:
        """Write the result. With `attributes`, the tensors in attributes go to the external data file too."""
        external = saving.External(attributes=attributes) if external_data else None
        saving.save(result, self.output, self.weights, external, self.source)


@contextmanager
def opened(
    source: ModelSource, output: str | os.PathLike[str], data: Any, needs_samples: bool = True
) -> Iterator[PassFiles]:
    """Load the model and the samples, after refusing an output path that would overwrite either.

    Without `needs_samples`, `data` may be None. What had to be adapted in the samples is told when the block ends.
    """
    path = None if isinstance(source, ModelProto) else Path(source)
    refuse_overwrites([path] if path else [], [data], output=Path(output))
    with scratch() as weights:
        model = weights.set_aside(load(source, weights))
        inputs = Inputs(model)
        samples = read_samples(data, inputs, weights.folder) if needs_samples or data is not None else Samples({})
        yield PassFiles(model, samples, weights, path, Path(output))
    for notice in inputs.notices:
        warn(notice)
