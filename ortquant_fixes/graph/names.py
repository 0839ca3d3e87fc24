"""Fresh names, renaming across scopes, and temporary names for nodes that have none."""

from __future__ import annotations

import re
from collections import ChainMap, Counter
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import count

from onnx import GraphProto, NodeProto

from ortquant_fixes.graph import walk


class Names:
    """Hands out names that are not taken yet."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)
        self._counters: dict[str, Iterator[int]] = {}

    @classmethod
    def of_values(cls, graph: GraphProto) -> Names:
        """Start from every tensor name in the graph and its subgraphs, also those that only an annotation mentions."""
        names = cls(())
        for scope in walk.graphs(graph):
            names.taken |= walk.defined_names(scope)
            names.taken.update(value.name for value in scope.value_info)
        return names

    @classmethod
    def of_nodes(cls, graph: GraphProto) -> Names:
        return cls(node.name for node in walk.nodes(graph))

    def fresh(self, wanted: str, separator: str = "_") -> str:
        name = wanted
        while name in self.taken:
            name = f"{wanted}{separator}{next(self._counters.setdefault(wanted, count(1)))}"
        self.taken.add(name)
        return name


def _rename_own(graph: GraphProto, rename: Callable[[str], str]) -> None:
    for group in (graph.input, graph.output, graph.value_info, graph.initializer):
        for item in group:
            item.name = rename(item.name)
    for sparse in graph.sparse_initializer:
        sparse.values.name = rename(sparse.values.name)
    for node in graph.node:
        for names in (node.input, node.output):
            for index, name in enumerate(names[:]):
                if name:
                    names[index] = rename(name)


def rename_values(graph: GraphProto, rename: Callable[[str], str]) -> None:
    """Apply `rename` to every tensor name in the graph and its subgraphs."""
    for scope in walk.graphs(graph):
        _rename_own(scope, rename)


def rename_by_scope(graph: GraphProto, choose: Callable[[GraphProto, Container[str]], dict[str, str]]) -> None:
    """Rename the tensors that each graph defines, and their uses in its subgraphs.

    `choose` gets a graph and the new names of the graphs around it, and returns that graph's new names by the old ones.
    """

    def visit(scope: GraphProto, outer: ChainMap[str, str], around: ChainMap[str, None]) -> None:
        own = choose(scope, around)
        _rename_own(scope, lambda name: own.get(name) or outer.get(name, name))
        if inner := [subgraph for node in scope.node for subgraph in walk.subgraphs(node)]:
            inside = outer.new_child(own), around.new_child(dict.fromkeys(own.values()))
            for subgraph in inner:
                visit(subgraph, *inside)

    visit(graph, ChainMap(), ChainMap())


def separate_node_names(graph: GraphProto, across_graphs: bool = False) -> dict[str, list[str]]:
    """Rename nodes that repeat a name within one graph, which onnxruntime refuses. Return the new names by old."""
    names, renamed = Names.of_nodes(graph), dict[str, list[str]]()
    seen: set[str] = set()
    for scope in walk.graphs(graph):
        if not across_graphs:
            seen.clear()
        for node in scope.node:
            if node.name in seen:
                fresh = names.fresh(node.name)
                renamed.setdefault(node.name, []).append(fresh)
                node.name = fresh
            elif node.name:
                seen.add(node.name)
    return renamed


def separate_scopes(graph: GraphProto) -> dict[str, str]:
    """Rename tensors so that no two graphs define the same name. Return the old names by the new ones.

    An optimizer may leave the annotation of a tensor that it removed. If another graph has a tensor of that name, the
    stale annotation gets a name that no tensor has. Unlike deleting it, that can be undone, which keeps the bytes.
    """
    if not any(map(walk.subgraphs, graph.node)):
        return {}
    names, seen, old_names = Names.of_values(graph), set[str](), {}
    defined_anywhere = {name for scope in walk.graphs(graph) for name in walk.defined_names(scope)}

    def choose(scope: GraphProto, _around: Container[str]) -> dict[str, str]:
        defined = sorted(walk.defined_names(scope))
        renamed = {name: names.fresh(name) if name in seen else name for name in defined}
        seen.update(defined)
        if stale := defined_anywhere.intersection(value.name for value in scope.value_info).difference(defined):
            renamed |= {name: names.fresh(f"{name}_stale") for name in sorted(stale - walk.read_names(scope))}
        old_names.update({new: old for old, new in renamed.items() if new != old})
        return renamed

    rename_by_scope(graph, choose)
    return old_names


class Nicknames:
    """Gives temporary unique names to nodes that have no name, or share one."""

    def __init__(self, graph: GraphProto) -> None:
        self._counts = Counter(node.name for node in walk.nodes(graph))
        self._stem = Names(name.partition("#")[0] for name in self._counts if "#" in name).fresh("unnamed")
        self._old_names: list[str] = []

    def is_shared(self, node: NodeProto) -> bool:
        return self._counts[node.name] > 1

    def give(self, node: NodeProto) -> str:
        """Return a name that only this node has, renaming the node if needed."""
        if not node.name or self.is_shared(node):
            self._old_names.append(node.name)
            node.name = f"{self._stem}#{len(self._old_names) - 1}#"
        return str(node.name)

    def take_back(self, graph: GraphProto) -> None:
        """Restore the original names, also in the nodes that a tool has since named after a renamed one."""
        for node in walk.nodes(graph) if self._old_names else ():
            if found := re.fullmatch(rf"{self._stem}#(\d+)#(.*)", node.name, re.DOTALL):
                if old := self._old_names[int(found[1])]:
                    node.name = old + found[2]
                else:
                    node.ClearField("name")
