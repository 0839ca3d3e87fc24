"""Run a model whose weights are on disk, and fetch the inputs of its layers, also from inside If branches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.dataflow import Array, Dataflow
from ortquant_fixes.graph.edit import copy_of, set_attribute
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.conforming import Sample
from ortquant_fixes.measure.samples import Samples
from ortquant_fixes.passes.layers import Layer, computing_type, find_groups
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.progress import progress

Place = tuple[int, int]  # A position in `find_groups`, and one in that group's `places`.
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")


def each_sample(samples: Samples, what: str) -> Iterator[Sample]:
    return map(samples.load, progress(samples.indexes, what))


def _expose_input(layer: Layer, names: Names) -> str:
    """Make it an output of the main graph, which is empty when the layer's branch is not taken."""
    scope, name, data_type = layer.node.scope, layer.node.proto.input[0], computing_type(layer.node)
    while scope.owner:
        for branch in scope.owner.branches:
            result = names.fresh("exposed")
            if branch is scope:
                branch.graph.node.append(helper.make_node("Identity", [name], [result]))
            else:
                empty = helper.make_tensor(result, data_type, [0], [])
                branch.graph.node.append(helper.make_node("Constant", [], [result], value=empty))
            branch.graph.output.append(helper.make_tensor_value_info(result, data_type, None))
        name = names.fresh("exposed")
        scope.owner.proto.output.append(name)
        scope = scope.owner.scope
    if all(output.name != name for output in scope.graph.output):
        scope.graph.output.append(helper.make_tensor_value_info(name, data_type, None))
    return name


class Session:
    """`watched` holds positions in `find_groups`."""

    def __init__(self, model: ModelProto, weights: Weights, watched: Sequence[int] = ()) -> None:
        self._outputs = [output.name for output in model.graph.output]
        model = copy_of(model)
        # With seeds, two models that draw random numbers can be compared.
        for seed, node in enumerate(node for node in walk.nodes(model.graph) if walk.is_op(node, *_RANDOM)):
            set_attribute(node, "seed", float(seed))
        self._watched = list(self._expose(model, watched)) if watched else []
        self._fetched = list(dict.fromkeys([*self._outputs, *(name for _, name, _ in self._watched)]))
        settings = sessions.options(sessions.ALL)
        settings.enable_mem_pattern = False  # Its one block would come on top of the memory of the first run.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # numpy works between the runs.
        try:
            self._session = sessions.open_session(weights.stage(model), settings)
        except OSError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class.
            unknown = sessions.unregistered_node(model, error)
            reason = one_line(error) if unknown is None else sessions.library_advice(unknown)
            raise OrtQuantError(f"The model must run on the samples, but it does not load: {reason}") from error

    @staticmethod
    def _expose(model: ModelProto, watched: Sequence[int]) -> Iterator[tuple[Place, str, int]]:
        groups, names = find_groups(Dataflow(model)), Names.of_values(model.graph)
        for index in watched:
            for position, (layer, *_) in enumerate(groups[index].places):
                yield (index, position), _expose_input(layer, names), layer.channel_axis

    def run(self, sample: Sample) -> tuple[list[Any], Iterator[tuple[Place, Array]]]:
        """The model's outputs, and for each watched activation that ran, its place and a column per channel."""
        try:
            results = dict(zip(self._fetched, self._session.run(self._fetched, sample.feed), strict=True))
        except Exception as error:
            raise OrtQuantError(f"{sample.name} makes the model fail: {one_line(error)} Check the data.") from error
        activations = (
            (place, _as_rows(results[name], axis)) for place, name, axis in self._watched if results[name].size
        )
        return [results[name] for name in self._outputs], activations


def _as_rows(array: Array, axis: int) -> Array:
    return array.swapaxes(axis, -1).reshape(-1, array.shape[axis]).astype(np.float32, copy=False)
