"""Sort nodes topologically, and check that a graph is connected. What subgraphs read from outside counts too."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence

from onnx import GraphProto, NodeProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes


def is_sorted(graph: GraphProto) -> bool:
    pending = {name for node in graph.node for name in node.output[:]}
    for node in graph.node:
        if not pending.isdisjoint(walk.reads(node)):
            return False
        pending.difference_update(node.output[:])
    return True


def sweeps(nodes: Sequence[NodeProto]) -> list[list[NodeProto]]:
    """Order the nodes as repeated sweeps over the list would, each taking the nodes whose inputs are ready.

    That is the order of onnxruntime's shape inference. Returns the nodes of each sweep; a sorted list needs only one.
    """
    producers = {name: index for index, node in enumerate(nodes) for name in node.output[:] if name}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = []
    for index, node in enumerate(nodes):
        sources = {producers[name] for name in walk.reads(node) if name in producers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready = [(0, index) for index, count in enumerate(waiting) if not count]
    result: list[list[NodeProto]] = []
    while ready:
        sweep, index = heapq.heappop(ready)
        if sweep == len(result):
            result.append([])
        result[sweep].append(nodes[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                was_passed = reader < index  # Then it has to wait for the next sweep.
                heapq.heappush(ready, (sweep + 1 if was_passed else sweep, reader))
    stuck = next((node for node, count in zip(nodes, waiting, strict=True) if count), None)
    if stuck is not None:
        raise OrtQuantError(f"The graph has a cycle, on which the {walk.describe(stuck)} depends. Export it again.")
    return result


def sort_nodes(graph: GraphProto) -> bool:
    """Sort each scope that is out of order, and leave the others alone. Return whether any was."""
    changed = False
    for scope in walk.graphs(graph):
        if not is_sorted(scope):
            set_nodes(scope, (node for sweep in sweeps(scope.node) for node in sweep))
            changed = True
    return changed


def require_wired(graph: GraphProto, outer: Sequence[Collection[str]] = ()) -> None:
    """Raise an error if a node or an output reads a tensor that nothing defines."""
    scopes = [walk.defined_names(graph), *outer]
    for node in graph.node:
        for name in node.input[:]:
            if name and name not in scopes[0] and not any(name in scope for scope in outer):
                raise OrtQuantError(f"The {walk.describe(node)} reads {name!r}, which nothing in the model gives.")
        for subgraph in walk.subgraphs(node):
            require_wired(subgraph, scopes)
    for value in graph.output:
        if not any(value.name in scope for scope in scopes):
            raise OrtQuantError(f"Nothing in the model gives its output {value.name!r}.")
