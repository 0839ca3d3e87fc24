"""Which tensors to raise first, and which nodes that takes."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from onnx import ModelProto, NodeProto

from ortquant_fixes.graph import walk
from ortquant_fixes.measure.tracing import Trace, with_nested
from ortquant_fixes.search.program import node_name
from ortquant_fixes.search.recipes import Precision, Recipe

# These hand their input's scale on, or are merged into their producer: a tensor's fate is shared across them.
_TRANSPARENT = {"Relu", "Clip", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "MaxPool", "Slice", "Split"}


@dataclass(frozen=True)
class Culprit:
    """A source of error. `remedies` holds, for each step that can help, the nodes or tensors to put on it."""

    harm: float
    remedies: Mapping[Precision, frozenset[tuple[str, Precision]]]


class _Wiring:
    def __init__(self, model: ModelProto, trace: Trace) -> None:
        self.producers = trace.producers
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in trace.graph.node:
            for name in node.input:
                self.readers[name].append(node)
        scopes = walk.graphs(model.graph)
        self.weights = {t.name: math.prod(t.dims) for scope in scopes for t in scope.initializer if len(t.dims) > 1}
        self.users: dict[str, list[NodeProto]] = defaultdict(list)
        for node in walk.nodes(model.graph):
            for name in self.weights.keys() & node.input:
                self.users[name].append(node)

    def around(self, tensor: str) -> tuple[set[str], list[NodeProto]]:
        """The tensors that share its scale, and their nodes: it stays float only when all of those do."""
        tensors, nodes, pending = set[str](), [], [tensor]
        while pending:
            if (name := pending.pop()) not in tensors:
                tensors.add(name)
                for node in filter(None, [self.producers.get(name), *self.readers[name]]):
                    nodes.append(node)
                    if node.op_type in _TRANSPARENT:
                        pending += [node.input[0], *node.output]
        return tensors, nodes

    def sharing_weights(self, nodes: list[NodeProto]) -> list[NodeProto]:
        """With the nodes that use the same weights, as the other branch of a merged decoder does."""
        return [*nodes, *(user for node in nodes for name in node.input for user in self.users.get(name, ()))]

    def weight_count(self, nodes: list[NodeProto]) -> int:
        return sum(self.weights.get(name, 0) for name in {name for node in nodes for name in node.input})


def _on(step: Precision, names: Iterable[str]) -> frozenset[tuple[str, Precision]]:
    return frozenset((name, step) for name in names)


def _size_exponent(recipe: Recipe, node: NodeProto) -> float:
    """Where speed is the objective, the power to which the size of its weights makes a node dear to raise."""
    if recipe.is_static:
        return 0  # A Conv's time goes mostly with its input's size.
    # A MatMul's time goes with the size of its weight. A lookup's does not, but a float table can double the file.
    return 0.5 if node.op_type == "Gather" else 1


def culprits(recipe: Recipe, model: ModelProto, trace: Trace, size_matters: bool) -> list[Culprit]:
    """The most harm for the least cost comes first. `model` is the float one, and `trace` has run."""
    wiring, found = _Wiring(model, trace), []
    for name, harm in trace.harm.items():
        if name in trace.encodings:
            tensors, nodes = wiring.around(name)
        else:
            tensors, nodes = set(), with_nested(wiring.producers[name])
        nodes = wiring.sharing_weights(nodes)
        in_float = _on(Precision.FLOAT, map(node_name, nodes))
        remedies = {Precision.FLOAT: in_float}
        if tensors:
            remedies[Precision.BITS_16] = _on(Precision.BITS_16, tensors & trace.encodings.keys())
        in_blocks = _on(Precision.BLOCKS_8, map(node_name, nodes))
        remedies[Precision.BLOCKS_8] = in_blocks if nodes[0].op_type in ("MatMul", "Gemm") else in_float
        size = wiring.weight_count(nodes)
        found.append((Culprit(harm, remedies), size, 1 if size_matters else _size_exponent(recipe, nodes[0])))
    usual = statistics.median([size for _, size, exponent in found if size and exponent == 1] or [1])

    def harm_for_cost(entry: tuple[Culprit, int, float]) -> float:
        culprit, size, exponent = entry
        return float(culprit.harm / ((size or usual) / usual) ** exponent)

    return [culprit for culprit, _, _ in sorted(found, key=harm_for_cost, reverse=True)]
