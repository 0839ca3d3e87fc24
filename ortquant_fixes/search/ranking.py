"""Which tensors to raise first, and which nodes that takes."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnx import ModelProto, NodeProto

from ortquant_fixes.graph import walk
from ortquant_fixes.runtime.tracing import Trace, scale_groups, with_nested
from ortquant_fixes.search.recipes import Precision, Recipe
from ortquant_fixes.search.steps import node_name

Raised = frozenset[tuple[str, Precision]]


@dataclass(frozen=True)
class Culprit:
    """A source of error. `remedies` holds, for each step that can help, groups of nodes or tensors to put on it.

    Culprits share their groups, as an unrolled loop has thousands of culprits and one weight that all of them use.
    """

    harm: float
    remedies: Mapping[Precision, Sequence[Raised]]


@dataclass(eq=False)
class _Group:
    """Nodes that change their precision together."""

    nodes: list[NodeProto]
    weights: dict[str, int]  # The sizes of those that they read.
    tensors: Collection[str] = ()

    @cached_property
    def raised(self) -> dict[Precision, Raised]:
        names = [node_name(node) for node in self.nodes]
        steps = {Precision.FLOAT: names, Precision.BLOCKS_8: names, Precision.BITS_16: self.tensors}
        return {step: frozenset((name, step) for name in each) for step, each in steps.items()}


class _Wiring:
    def __init__(self, model: ModelProto) -> None:
        scopes = walk.graphs(model.graph)
        self._sizes = {t.name: math.prod(t.dims) for scope in scopes for t in scope.initializer if len(t.dims) > 1}
        users = defaultdict(list)
        for node in walk.nodes(model.graph):
            for name in filter(self._sizes.__contains__, node.input):
                users[name].append(node)
        self._users = {name: self._group(nodes) for name, nodes in users.items()}

    def _group(self, nodes: list[NodeProto], tensors: Collection[str] = ()) -> _Group:
        read = (name for node in nodes for name in node.input)
        return _Group(nodes, {name: self._sizes[name] for name in read if name in self._sizes}, tensors)

    def with_sharers(self, nodes: list[NodeProto], tensors: Collection[str] = ()) -> tuple[list[_Group], int]:
        """With the nodes that use the same weights, as a merged decoder's other branch does; and all their weights."""
        own = self._group(nodes, tensors)
        groups = [own, *(self._users[name] for name in own.weights)]
        return groups, sum({name: size for group in groups for name, size in group.weights.items()}.values())


def _size_exponent(recipe: Recipe, node: NodeProto) -> float:
    """Where speed is the objective, the power to which the size of its weights makes a node dear to raise."""
    if recipe.is_static:
        return 0  # A Conv's time goes mostly with its input's size.
    # A MatMul's time goes with the size of its weight. A lookup's does not, but a float table can double the file.
    return 0.5 if node.op_type == "Gather" else 1


def culprits(recipe: Recipe, model: ModelProto, trace: Trace, size_matters: bool) -> list[Culprit]:
    """The most harm for the least cost comes first. `model` is the float one, and `trace` has run."""
    wiring, found = _Wiring(model), []
    around = scale_groups(trace.graph, (name for name in trace.harm if name in trace.encodings))
    known = {
        each: wiring.with_sharers(each.nodes, [name for name in each.tensors if name in trace.encodings])
        for each in set(around.values())
    }
    for name, harm in trace.harm.items():
        producer, is_encoded = trace.producers.get(name), name in trace.encodings
        groups, size = known[around[name]] if is_encoded else wiring.with_sharers(with_nested(trace.producers[name]))
        node = producer or groups[0].nodes[0]
        remedies = {step: [group.raised[step] for group in groups] for step in Precision}
        if not is_encoded:
            del remedies[Precision.BITS_16]
        if node.op_type not in ("MatMul", "Gemm"):
            remedies[Precision.BLOCKS_8] = remedies[Precision.FLOAT]
        found.append((Culprit(harm, remedies), size, 1 if size_matters else _size_exponent(recipe, node)))
    usual = statistics.median([size for _, size, exponent in found if size and exponent == 1] or [1])

    def harm_for_cost(entry: tuple[Culprit, int, float]) -> float:
        culprit, size, exponent = entry
        return float(culprit.harm / ((size or usual) / usual) ** exponent)

    return [culprit for culprit, _, _ in sorted(found, key=harm_for_cost, reverse=True)]
