"""What is decided about a model before a quantizer walks it, and what steps need to know to decide."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from ortquant_fixes.errors import listing
from ortquant_fixes.fixes.quantizer.preparation import Mode
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.types import FLOAT_TYPES


class Plan:
    """Steps may edit `model`. One that adds, removes or retypes a node or tensor then calls `refresh`."""

    def __init__(self, quantizer: Any) -> None:
        self.quantizer = quantizer
        self.model: ModelProto = quantizer.model.model
        self.graph: GraphProto = self.model.graph
        kind = getattr(getattr(quantizer, "mode", None), "name", None)
        self.mode = {None: Mode.QDQ, "IntegerOps": Mode.DYNAMIC}.get(kind, Mode.OPERATORS)
        self.opset: int = quantizer.opset_version
        self.marks: tuple[str, ...] = ()
        self.is_running = False
        self.float_nodes: set[str] = set()
        self.per_tensor_slots: set[tuple[str, int]] = set()
        self.state: dict[str, Any] = {}  # What a fix keeps between its steps, under its own name.
        self._notes: dict[str, list[str]] = {}
        self._names: Names | None = None

    def refresh(self) -> None:
        scopes = list(walk.graphs(self.graph))
        self.initializers = {tensor.name: tensor for scope in scopes for tensor in scope.initializer}
        self.scope_of = {tensor.name: scope for scope in scopes for tensor in scope.initializer}
        self.types = {n: v.type.tensor_type.elem_type for scope in scopes for n, v in walk.value_infos(scope).items()}
        self.types.update({name: tensor.data_type for name, tensor in self.initializers.items()})
        self.all_nodes = list(walk.nodes(self.graph))
        self._constants = {node.output[0]: node for node in self.all_nodes if walk.is_op(node, "Constant")}
        nested = self.quantizer.enable_subgraph_quantization and self.mode is not Mode.QDQ
        reached = self.all_nodes if nested else self.graph.node
        self._wanted = [(self.key(node), node) for node in reached if self.quantizer.should_quantize_node(node)]
        self.quantizer.value_infos = walk.value_infos(self.graph)
        self.quantizer.initializers = {tensor.name: tensor for tensor in self.graph.initializer}

    @property
    def wanted(self) -> Iterator[NodeProto]:
        """The nodes that the quantizer will take up, in order."""
        return (node for key, node in self._wanted if key not in self.float_nodes)

    @property
    def ranges(self) -> dict[str, Any]:
        ranges = self.quantizer.tensors_range
        return {} if ranges is None else getattr(ranges, "data", ranges)

    @property
    def names(self) -> Names:
        self._names = self._names or Names.of_values(self.graph)
        return self._names

    def plain(self, name: str) -> str:
        """A name as the user knows it, also while names are marked."""
        for mark in self.marks:
            name = name.replace(mark, "")
        return name

    def key(self, node: NodeProto) -> str:
        """Node names are optional, so a node is known by its first output."""
        return self.plain(next(filter(None, node.output), ""))

    def is_float(self, name: str) -> bool:
        return self.types.get(name) in FLOAT_TYPES

    def float_initializer(self, name: str) -> TensorProto | None:
        return self.initializers.get(name) if self.is_float(name) else None

    def constant(self, name: str) -> NDArray[Any] | None:
        tensor = constant_tensor(self._constants[name]) if name in self._constants else self.initializers.get(name)
        return None if tensor is None else weights.to_array(tensor)

    def add_variant(self, source: str, name: str, values: NDArray[Any] | None = None) -> str:
        """Add an initializer beside `source`, with the same overrides: a copy, or one with other values."""
        tensor = copy_of(self.initializers[source]) if values is None else weights.from_array(values, name)
        tensor.name, scope = name, self.scope_of[source]
        scope.initializer.append(tensor)
        self.names.taken.add(name)
        self.initializers[name], self.scope_of[name], self.types[name] = scope.initializer[-1], scope, tensor.data_type
        if scope is self.graph:
            self.quantizer.initializers[name] = scope.initializer[-1]
        overrides = self.quantizer.tensor_quant_overrides.overrides
        if source in overrides:
            overrides[name] = overrides[source]
        return name

    def note(self, what: str, subject: str) -> None:
        self._notes.setdefault(what, []).append(self.plain(subject))

    def keep_float(self, node: NodeProto, reason: str, tensor: str = "") -> None:
        self.float_nodes.add(self.key(node))
        self.note(f"Left in float, as {reason}", walk.describe(node) + (f" (tensor {tensor!r})" if tensor else ""))

    def summary(self) -> str:
        return " ".join(f"{what}: {listing(subjects)}." for what, subjects in self._notes.items())
