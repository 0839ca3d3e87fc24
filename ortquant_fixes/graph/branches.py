"""Rewrite If nodes: move their constants out, inline the branch that is taken, or flatten both branches for a while."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.graph.edit import copy_of, remove_named, remove_where, set_nodes
from ortquant_fixes.graph.names import Names, rename_by_scope
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.graph.types import is_typed
from ortquant_fixes.graph.weights import byte_size

_MOST_INLINE_BYTES = 127  # A session moves the data of larger tensors out of the graph.


def _branch_constants(scope: GraphProto, outer: set[str]) -> list[tuple[GraphProto, set[str]]]:
    """Return each If branch that defines constants, with their names. `outer` are those of the main graph."""
    found = []
    for node in scope.node:
        for subgraph in walk.subgraphs(node):
            own = constant_names(subgraph, outer) - outer if walk.is_op(node, "If") else set()
            if own:
                found.append((subgraph, own))
            found += _branch_constants(subgraph, outer | own)
    return found


def has_branch_constants(graph: GraphProto) -> bool:
    return any(map(walk.subgraphs, graph.node)) and bool(_branch_constants(graph, constant_names(graph)))


def hoist_branch_constants(graph: GraphProto) -> None:
    """Move the initializers of If branches, and the nodes that depend on no input, to the main graph."""
    names, branches = Names.of_values(graph), _branch_constants(graph, constant_names(graph))
    moving = {id(branch): {name: names.fresh(name) for name in sorted(own - {""})} for branch, own in branches}

    def choose(scope: GraphProto, _around: Container[str]) -> dict[str, str]:
        return {name: name for name in walk.defined_names(scope)} | moving.get(id(scope), {})

    rename_by_scope(graph, choose)
    node_names = Names.of_nodes(graph)
    for branch, _ in reversed(branches):
        moved = set(moving[id(branch)].values())
        graph.initializer.extend(branch.initializer)
        branch.ClearField("initializer")
        for node in (copy_of(node) for node in branch.node if not moved.isdisjoint(node.output)):
            node.name = node_names.fresh(node.name or node.op_type)
            graph.node.append(node)
        remove_where(branch.node, lambda node, moved=moved: not moved.isdisjoint(node.output))  # type: ignore[misc]
        remove_named(branch.value_info, moved)
        for output in branch.output:
            if output.name in moved:
                # A branch must compute its outputs itself. The optimizer would fold an Identity into a constant of the
                # branch again, but it never folds a sequence. So the value goes into one and out again.
                source = output.name
                packed, first, output.name = names.fresh(source), names.fresh(source), names.fresh(source)
                graph.initializer.append(helper.make_tensor(first, TensorProto.INT64, [], [0]))
                branch.node.append(helper.make_node("SequenceConstruct", [source], [packed]))
                branch.node.append(helper.make_node("SequenceAt", [packed, first], [output.name]))
    sort_nodes(graph)


def hoist_large_initializers(graph: GraphProto) -> bool:
    """Move the branches' initializers that a session keeps outside the graph to the main one. Return whether any."""
    branches, names = list(walk.branches(graph)), Names.of_values(graph)
    moving = {}
    for branch in branches:
        large = {tensor.name for tensor in branch.initializer if byte_size(tensor) > _MOST_INLINE_BYTES}
        moving[id(branch)] = {name: names.fresh(name) for name in sorted(large - {v.name for v in branch.output})}
    if not any(moving.values()):
        return False
    rename_by_scope(graph, lambda scope, _: {n: n for n in walk.defined_names(scope)} | moving.get(id(scope), {}))
    for branch in branches:
        moved = set(moving[id(branch)].values())
        graph.initializer.extend(tensor for tensor in branch.initializer if tensor.name in moved)
        remove_named(branch.initializer, moved)
        remove_named(branch.value_info, moved)
    return True


def inline_branches(graph: GraphProto, conditions: Mapping[str, bool]) -> None:
    """Inline the main graph's If nodes whose condition is in `conditions`.

    An If stays as it is when its branch defines a name that the main graph has already.
    """
    taken, nodes = walk.defined_names(graph), list[NodeProto]()
    for node in graph.node:
        if not walk.is_op(node, "If") or node.input[0] not in conditions:
            nodes.append(node)
            continue
        branch = walk.attribute(node, "then_branch" if conditions[node.input[0]] else "else_branch")
        own = walk.defined_names(branch)
        links = [(value.name, name) for value, name in zip(branch.output, node.output, strict=True)]
        if (own & taken) - {inner for inner, outer in links if inner == outer}:
            nodes.append(node)
            continue
        taken |= own
        graph.initializer.extend(branch.initializer)
        nodes += branch.node
        nodes += [helper.make_node("Identity", [inner], [outer]) for inner, outer in links if inner != outer]
    set_nodes(graph, nodes)


_PLACEHOLDER = "FlattenedIf"
# The path from the main graph to a branch: at each level, the number of the If and that of its branch.
_Path = tuple[tuple[int, int], ...]


def _enclosing(scopes: Iterable[_Path]) -> _Path:
    """Return the innermost graph that contains all of these."""
    first, *others = scopes
    while any(other[: len(first)] != first for other in others):
        first = first[:-1]
    return first


def _number(placeholder: NodeProto) -> int:
    return int(placeholder.attribute[0].i)


class FlatGraph:
    """Moves the nodes of If branches into the main graph, until `restore` moves them back.

    While the graph is flat, a placeholder stands for each If, and reads the condition and the results of both branches.
    Such a graph must not be run, but a tool that knows nothing of subgraphs can edit it. All names must be unique.
    """

    def __init__(self, graph: GraphProto) -> None:
        self.graph = graph
        self._ifs: list[tuple[_Path, NodeProto]] = []  # Each with its branches emptied.
        self._homes: dict[str, _Path] = dict.fromkeys((tensor.name for tensor in graph.initializer), ())
        set_nodes(graph, self._lay_out(graph, ()))

    def _lay_out(self, graph: GraphProto, scope: _Path) -> list[NodeProto]:
        nodes = []
        for node in graph.node:
            self._homes.update(dict.fromkeys(filter(None, node.output), scope))
            if not walk.is_op(node, "If"):
                nodes.append(copy_of(node))
                continue
            number, results = len(self._ifs), list[str]()
            self._ifs.append((scope, node))
            for side, branch in enumerate(walk.subgraphs(node)):
                inside = (*scope, (number, side))
                nodes += self._lay_out(branch, inside)
                self._homes.update(dict.fromkeys((tensor.name for tensor in branch.initializer), inside))
                self.graph.initializer.extend(branch.initializer)
                self.graph.value_info.extend(
                    value for value in walk.value_infos(branch).values() if is_typed(value.type)
                )
                results += [value.name for value in branch.output]
                for part in ("node", "initializer", "value_info"):
                    branch.ClearField(part)
            self._ifs[number] = scope, copy_of(node)
            nodes.append(helper.make_node(_PLACEHOLDER, [node.input[0], *results], node.output, number=number))
        return nodes

    def restore(self) -> None:
        """Move each node back to its own graph, and each new one to the innermost graph of its readers."""
        sort_nodes(self.graph)
        self._names, self._node_names = Names.of_values(self.graph), Names.of_nodes(self.graph)
        # For each tensor, where it is read. The node and the input's position are given if the read can be rewired.
        self._reads: dict[str, list[tuple[_Path, NodeProto | None, int]]] = defaultdict(list)
        self._placed: dict[_Path, list[NodeProto]] = defaultdict(list)  # Last first.
        for value in self.graph.output:
            self._reads[value.name].append(((), None, 0))
        for node in reversed(list(map(copy_of, self.graph.node))):
            if node.op_type == "DequantizeLinear":
                self._copy_into_branches(node)
            if (scope := self._scope_of(node)) is not None:
                self._place(node, scope)
        self._initializers: dict[_Path, list[TensorProto]] = defaultdict(list)
        inputs = {value.name for value in self.graph.input}
        for tensor in self.graph.initializer:
            scopes = [scope for scope, _, _ in self._reads[tensor.name]] + self._home(tensor.name)
            self._initializers[_enclosing(scopes) if scopes and tensor.name not in inputs else ()].append(tensor)
        self._annotations = {value.name: copy_of(value) for value in self.graph.value_info}
        nodes = self._nodes_of(())
        staying = {tensor.name for tensor in self._initializers[()]}
        remove_where(self.graph.initializer, lambda tensor: tensor.name not in staying)
        set_nodes(self.graph, nodes)
        defined = walk.defined_names(self.graph)
        remove_where(self.graph.value_info, lambda value: value.name not in defined)

    def _home(self, name: str) -> list[_Path]:
        return [self._homes[name]] if name in self._homes else []

    def _scope_of(self, node: NodeProto) -> _Path | None:
        """Return the graph that a node belongs in, or None for a new node that nothing reads."""
        if node.op_type == _PLACEHOLDER:
            return self._ifs[_number(node)][0]
        scopes = [scope for name in node.output for scope, _, _ in self._reads[name]]
        scopes += [scope for name in node.output for scope in self._home(name)]
        if scopes and node.op_type == "QuantizeLinear":
            scopes += self._home(node.input[0])  # onnxruntime fuses it with its producer.
        return _enclosing(scopes) if scopes else None

    def _copy_into_branches(self, node: NodeProto) -> None:
        """Give each branch its own copy of a DequantizeLinear, as onnxruntime fuses it only within one graph."""
        reads = self._reads[node.output[0]]
        outermost = _enclosing([*(scope for scope, _, _ in reads), *self._home(node.output[0])]) if reads else ()
        copies: dict[_Path, NodeProto] = {}
        for scope, reader, position in reads:
            if reader is not None and scope != outermost:
                if scope not in copies:
                    copies[scope] = copy_of(node)
                    copies[scope].output[0] = self._names.fresh(node.output[0])
                    copies[scope].name = node.name and self._node_names.fresh(node.name)
                reader.input[position] = copies[scope].output[0]
        reads[:] = [read for read in reads if read[1] is None or read[0] == outermost]
        if copies and not reads:
            self._homes.pop(node.output[0], None)
        for scope, twin in copies.items():
            self._place(twin, scope)

    def _place(self, node: NodeProto, scope: _Path) -> None:
        self._placed[scope].append(node)
        for position, name in enumerate(node.input):
            inside = scope
            if node.op_type == _PLACEHOLDER and position:
                inside = (*scope, (_number(node), (position - 1) // len(node.output)))
            if name:
                self._reads[name].append((inside, node, position))
        for name in walk.captures(node):
            self._reads[name].append((scope, None, 0))

    def _nodes_of(self, scope: _Path) -> list[NodeProto]:
        return [self._if_for(node) if node.op_type == _PLACEHOLDER else node for node in reversed(self._placed[scope])]

    def _if_for(self, placeholder: NodeProto) -> NodeProto:
        number, count = _number(placeholder), len(placeholder.output)
        scope, node = self._ifs[number]
        node.input[0], node.output[:] = placeholder.input[0], placeholder.output
        for side, branch in enumerate(walk.subgraphs(node)):
            inside = (*scope, (number, side))
            branch.node.extend(self._nodes_of(inside))
            branch.initializer.extend(self._initializers[inside])
            unused = {name for inner in branch.node for name in inner.output}
            for output, name in zip(branch.output, placeholder.input[1 + side * count :], strict=False):
                output.name = name
                if name not in unused:  # Each result must come from a node of the branch itself.
                    output.name = self._names.fresh(name)
                    branch.node.append(helper.make_node("Identity", [name], [output.name]))
                unused.discard(name)
            branch.value_info.extend(self._annotations[name] for name in sorted(unused) if name in self._annotations)
        return node
