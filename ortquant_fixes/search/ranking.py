"""Rank the nodes by sensitivity for mixed precision: those that cause the most noise per weight come first."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping

from onnx import ModelProto, NodeProto

from ortquant_fixes.accuracy.sensitivity import Rounding, most_sensitive_first, roundings
from ortquant_fixes.accuracy.tracing import ScaleGroup, Trace, scale_groups, with_nested
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.qdq import heavy_nodes
from ortquant_fixes.search.recipes import DENSE, Precision, Recipe
from ortquant_fixes.search.steps import node_name


def layer_roundings(recipe: Recipe, original: ModelProto, quantized: ModelProto) -> dict[str, Rounding]:
    """Return how a static recipe rounds each layer with weights, by the layer's output."""
    stored = {tensor.name for tensor in walk.initializers(original.graph)}
    in_float = {node.name for node in heavy_nodes(quantized.graph)[1] if node.name}
    layers = (node for node in walk.nodes(original.graph) if walk.is_op(node, *DENSE) and node.input[1] in stored)
    of_weights = Rounding(64 if recipe.reduce_range else 127, recipe.per_channel)
    return roundings(original, quantized, (node for node in layers if node.name not in in_float), of_weights)


def harms_of_layers(model: ModelProto, by_weight: Mapping[str, float]) -> dict[ScaleGroup, float]:
    readers = dataflow.readers(walk.nodes(model.graph))
    return {ScaleGroup(set(), [read.node for read in readers[name]]): harm for name, harm in by_weight.items()}


def harms_of_tensors(trace: Trace) -> dict[ScaleGroup, float]:
    """Sum a finished trace's harms over the tensors that share a scale, as those can only stay float together."""
    around = scale_groups(trace.graph, (name for name in trace.harm if name in trace.encodings))
    harms = defaultdict[ScaleGroup, float](float)
    for name, harm in trace.harm.items():
        group = around[name] if name in trace.encodings else ScaleGroup(set(), with_nested(trace.producers[name]))
        harms[group] += harm
    for group in harms:
        group.tensors &= trace.encodings.keys()
    return harms


class Ranking:
    """The groups of nodes of the float `model`, ordered by their sensitivity when `recipe` quantizes them."""

    def __init__(self, recipe: Recipe, model: ModelProto, harms: Mapping[ScaleGroup, float]) -> None:
        self._recipe, self._nodes = recipe, list(walk.nodes(model.graph))
        self._sizes = {t.name: math.prod(t.dims) for t in walk.initializers(model.graph) if len(t.dims) > 1}
        sizes = {group: sum(map(self._sizes.__getitem__, self._weights(group.nodes))) for group in harms}
        usual = statistics.median([size for size in sizes.values() if size] or [1])
        self._groups = most_sensitive_first(harms, lambda group: sizes[group] or usual)
        # A layer that alone ruins everything may have no finite harm.
        self.harms = [min(harms[group], 1e6) if harms[group] >= 0 else 1e6 for group in self._groups]

    def _weights(self, nodes: list[NodeProto]) -> set[str]:
        return {name for node in nodes for name in node.input if name in self._sizes}

    def raising(self, count: int, step: Precision) -> Recipe:
        """Return the recipe with its `count` most sensitive groups at that precision, or in float if they lack it."""
        groups = self._groups[:count]
        if step is Precision.BITS_16:
            return self._recipe.raising((name, step) for group in groups for name in group.tensors)
        nodes = [node for group in groups for node in group.nodes]
        weights = self._weights(nodes)
        nodes += (node for node in self._nodes if not weights.isdisjoint(node.input))  # As in a merged decoder.

        def has_step(node: NodeProto) -> bool:
            return node.op_type in ("Gemm", "MatMul") if step is Precision.BLOCKS_8 else node.op_type != "Gather"

        return self._recipe.raising((node_name(node), step if has_step(node) else Precision.FLOAT) for node in nodes)
