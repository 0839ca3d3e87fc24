"""Faster versions of `ONNXModel`'s lookups and edits, and the indexes behind them. `graph_indexes.py` installs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where


class NameIndex:
    """Finds the first item with a given name in a list. The list may grow meanwhile, but must not shrink."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items
        self.by_name: dict[str, Any] = {}
        self.seen = 0  # How many of the items are in `by_name`.

    def find(self, name: str) -> Any:
        if name not in self.by_name and self.seen < len(self.items):
            for item in self.items[self.seen :]:
                self.by_name.setdefault(item.name, item)
            self.seen = len(self.items)
        return self.by_name.get(name)


class Indexes:
    """What is known about one graph. Removing an initializer is slow in protobuf, so removals are collected first."""

    def __init__(self, graph: GraphProto, new_nodes: Sequence[NodeProto]) -> None:
        self.graph = graph
        self.initializers, self.new_nodes = NameIndex(graph.initializer), NameIndex(new_nodes)
        self.node_names = NameIndex(graph.node)
        self.inputs, self.outputs = ({value.name for value in group} for group in (graph.input, graph.output))
        self.removed: dict[int, TensorProto] = {}  # By `id`.
        self.readers: dict[str, list[NodeProto]] = {}
        self.producers: dict[str, list[NodeProto]] = {}
        self.nodes_indexed = 0  # How many of the graph's nodes are in `readers` and `producers`.
        self.inputs_edited = False  # From then on, `readers` no longer lists nodes in the graph's order.
        self.annotations = {v.name: v for group in (graph.output, graph.input, graph.value_info) for v in group}

    def index_new_nodes(self) -> None:
        for node in self.graph.node[self.nodes_indexed :]:
            for name in filter(None, node.input[:]):
                self.readers.setdefault(name, []).append(node)
            for name in node.output[:]:
                self.producers.setdefault(name, []).append(node)
        self.nodes_indexed = len(self.graph.node)


class IndexedModel:
    """A mixin. Each method but `apply_removals` has the same effect as `ONNXModel`'s method of that name."""

    model: Any
    indexes: Indexes
    _check_init: Any
    replace_node_input: Any
    replace_node_output: Any

    def get_initializer(self, name: str) -> Any:
        return self.indexes.initializers.find(name)

    def add_initializer(self, tensor: TensorProto) -> None:
        if self.get_initializer(tensor.name) is None:
            self.initializer_extend([tensor])

    def initializer_extend(self, inits: Sequence[TensorProto]) -> None:
        self.model.graph.initializer.extend(map(self._check_init, inits))

    def remove_initializer(self, tensor: TensorProto) -> None:
        if self.get_initializer(tensor.name) is not None:
            in_graph = self.indexes.initializers.by_name.pop(tensor.name)
            self.indexes.removed[id(in_graph)] = in_graph
            self.indexes.inputs.discard(tensor.name)

    def is_graph_input(self, tensor_name: str) -> bool:
        return tensor_name in self.indexes.inputs

    def is_graph_output(self, output_name: str) -> bool:
        return output_name in self.indexes.outputs

    def get_tensor_type(self, tensor_name: str) -> Any:
        value = self.indexes.annotations.get(tensor_name)
        return None if value is None else value.type.tensor_type

    def find_node_by_name(self, node_name: str, new_nodes_list: list[NodeProto], graph: GraphProto) -> Any:
        indexes = self.indexes
        if graph is not indexes.graph or new_nodes_list is not indexes.new_nodes.items:
            return super().find_node_by_name(node_name, new_nodes_list, graph)  # type: ignore[misc]
        return indexes.node_names.find(node_name) or indexes.new_nodes.find(node_name)

    def input_name_to_nodes(self) -> Any:
        if self.indexes.inputs_edited:
            return super().input_name_to_nodes()  # type: ignore[misc]
        self.indexes.index_new_nodes()
        return self.indexes.readers

    def replace_input_of_all_nodes(self, old_input_name: str, new_input_name: str) -> None:
        self.indexes.index_new_nodes()
        self.indexes.inputs_edited = True
        readers = self.indexes.readers.pop(old_input_name, [])
        for node in readers:
            self.replace_node_input(node, old_input_name, new_input_name)
        self.indexes.readers.setdefault(new_input_name, []).extend(readers)

    def replace_output_of_all_nodes(self, old_output_name: str, new_output_name: str) -> None:
        self.indexes.index_new_nodes()
        producers = self.indexes.producers.pop(old_output_name, [])
        for node in producers:
            self.replace_node_output(node, old_output_name, new_output_name)
        self.indexes.producers.setdefault(new_output_name, []).extend(producers)

    def remove_nodes(self, nodes_to_remove: Sequence[NodeProto]) -> None:
        unwanted = set(map(id, nodes_to_remove))
        before = len(self.model.graph.node)
        remove_where(self.model.graph.node, lambda node: id(node) in unwanted)
        if before - len(self.model.graph.node) < len(unwanted):  # Some were copies, which upstream finds by value.
            super().remove_nodes(nodes_to_remove)  # type: ignore[misc]
        self.indexes.readers, self.indexes.producers, self.indexes.nodes_indexed = {}, {}, 0

    def clean_initializers(self) -> Any:
        """Remove the main graph's unread initializers in one pass. Those of subgraphs are left to upstream."""
        graph = self.model.graph
        read = {name for node in graph.node for name in walk.reads(node)} | self.indexes.outputs
        read -= {name for node in graph.node for name in node.output[:]}
        self.apply_removals([tensor for tensor in graph.initializer if tensor.name not in read])
        if len(list(walk.graphs(graph))) > 1:
            return super().clean_initializers()  # type: ignore[misc]
        return graph, read - {"", *self.indexes.inputs, *(tensor.name for tensor in graph.initializer)}

    def apply_removals(self, unread: Sequence[TensorProto] = ()) -> None:
        """Delete the marked and the `unread` initializers in one pass and, like upstream, the inputs for them."""
        indexes = self.indexes
        indexes.inputs.difference_update(tensor.name for tensor in unread)
        remove_where(self.model.graph.input, lambda value: value.name not in indexes.inputs)
        indexes.removed.update({id(tensor): tensor for tensor in unread})
        if indexes.removed:
            remove_where(indexes.graph.initializer, lambda tensor: id(tensor) in indexes.removed)
            indexes.removed.clear()
            indexes.initializers = NameIndex(indexes.graph.initializer)
