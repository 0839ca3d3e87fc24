"""What is decided about a model before a quantizer walks it, and what steps need to know to decide."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from ortquant_fixes.errors import listing
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.context import PlanState
from ortquant_fixes.fixes.hosts.job import RUNNING_JOB
from ortquant_fixes.fixes.hosts.request import Mode, Request, mode_of
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names, rename_values, separate_scopes
from ortquant_fixes.graph.qdq import keep_unfused
from ortquant_fixes.graph.snapshot import Snapshot, snapshot
from ortquant_fixes.graph.types import FLOAT_TYPES, Dim, dims_of
from ortquant_fixes.patching.selection import current
from ortquant_fixes.runtime.sessions import Runner


def retyped(entry: Any, dtype: Any) -> Any:
    """Return a copy of a calibrated range in another float type."""
    entry = copy.copy(entry)
    for name in vars(entry).keys() & {"lowest", "highest", "avg", "std"}:
        setattr(entry, name, np.asarray(getattr(entry, name), dtype))
    return entry


def copy_of_ranges(ranges: Any) -> Any:
    """Return a table of calibrated ranges whose entries can be changed without touching the original."""
    ranges = copy.copy(ranges)
    if hasattr(ranges, "data"):
        ranges.data = dict(ranges.data)
    return ranges


def result_is_final() -> bool:
    """Return whether the quantized model goes straight to its file, with no one else's code to edit it."""
    return RUNNING_JOB.get() is not None and not any(map(current().foreign_in, seams.NODE_WRITERS))


class Plan:
    """Steps may edit `model`. One that adds, removes or retypes a node or tensor then calls `refresh`."""

    def __init__(self, quantizer: Any) -> None:
        self.quantizer = quantizer
        self.model: ModelProto = quantizer.model.model
        self.graph: GraphProto = self.model.graph
        self.mode = mode_of(getattr(quantizer, "mode", None))
        self.request = Request.of(self.mode, vars(quantizer))
        self.opset: int = quantizer.opset_version
        self.given_ranges = copy_of_ranges(quantizer.tensors_range)  # Upstream and the steps adjust the table itself.
        self.marks: tuple[str, ...] = ()
        self.float_nodes: set[str] = set()
        self.per_tensor_slots: set[tuple[str, int]] = set()
        self.state = PlanState()
        self.load_error: str | None = None  # Of the result, in a default session.
        self.runner: Runner | None = None  # That session, if it was opened for running.
        self._notes: dict[str, dict[str, None]] = {}
        self._names: Names | None = None
        self._copied: set[str] = set()
        # Steps look tensors up by name, so while they run, no two graphs define the same one.
        self._shared_names = separate_scopes(self.graph)
        self.refresh()

    @property
    def reaches_subgraphs(self) -> bool:
        """Whether upstream builds a quantizer for each subgraph."""
        return self.request.enters_subgraphs and self.mode is not Mode.QDQ

    def restore_shared_names(self) -> None:
        """Give tensors of different subgraphs their common name back, unless a decision is kept under a new one."""
        is_decided = self.reaches_subgraphs and (self._notes or self.mode is Mode.OPERATORS)
        if self._shared_names and not is_decided:
            rename_values(self.graph, lambda name: self._shared_names.get(name, name))
            self.refresh()

    def refresh(self) -> None:
        scopes = list(walk.graphs(self.graph))
        self.initializers = {tensor.name: tensor for scope in scopes for tensor in scope.initializer}
        self.scope_of = {tensor.name: scope for scope in scopes for tensor in scope.initializer}
        self.types = {n: v.type.tensor_type.elem_type for scope in scopes for n, v in walk.value_infos(scope).items()}
        self.types.update({name: tensor.data_type for name, tensor in self.initializers.items()})
        self.all_nodes = list(walk.nodes(self.graph))
        self._constants = {node.output[0]: node for node in self.all_nodes if walk.is_op(node, "Constant")}
        wanted = filter(self._is_taken_up, self.all_nodes if self.reaches_subgraphs else self.graph.node)
        # A Gemm that dynamic quantization has not turned into a MatMul by now stays as it is.
        self._wanted = [(self.key(node), node) for node in wanted if node.op_type in self.request.op_types]
        self.quantizer.value_infos = walk.value_infos(self.graph)
        self.quantizer.initializers = {tensor.name: tensor for tensor in self.graph.initializer}

    def _is_taken_up(self, node: NodeProto) -> bool:
        """Return whether upstream tries to quantize the node. A Where in the QOperator format ignores the lists."""
        return self.request.wants(node) or (node.op_type == "Where" and self.mode is Mode.OPERATORS)

    @property
    def wanted(self) -> Iterator[NodeProto]:
        """The nodes that the quantizer will take up, in order."""
        return (node for key, node in self._wanted if key not in self.float_nodes)

    @property
    def ranges(self) -> dict[str, Any]:
        ranges = self.quantizer.tensors_range
        return {} if ranges is None else getattr(ranges, "data", ranges)

    def own_ranges(self) -> dict[str, Any]:
        """Return the ranges, for adding or deleting entries. The caller's table is copied first."""
        if "ranges" not in self._copied and self.quantizer.tensors_range is not None:
            self._copied.add("ranges")
            self.quantizer.tensors_range = copy_of_ranges(self.quantizer.tensors_range)
        return self.ranges

    @property
    def overrides(self) -> Mapping[str, list[dict[str, Any]]]:
        return self.quantizer.tensor_quant_overrides.overrides  # type: ignore[no-any-return]

    def override(self, name: str, entries: list[dict[str, Any]]) -> None:
        """Add to the tensor overrides. The caller's table is copied first."""
        if "overrides" not in self._copied:
            self._copied.add("overrides")
            self.quantizer.tensor_quant_overrides.overrides = dict(self.overrides)
        self.quantizer.tensor_quant_overrides.overrides[name] = entries

    def operator_class(self, node: NodeProto) -> type | None:
        """Return the class that upstream has registered for a node's type."""
        table = {Mode.QDQ: "QDQRegistry", Mode.DYNAMIC: "IntegerOpsRegistry"}.get(self.mode, "QLinearOpsRegistry")
        return getattr(seams.upstream("quantization.registry"), table).get(node.op_type)  # type: ignore[no-any-return]

    @property
    def names(self) -> Names:
        self._names = self._names or Names.of_values(self.graph)
        return self._names

    def plain(self, name: str) -> str:
        """Return a name as the user knows it, without the marks that keep it from clashing with upstream's names."""
        for mark in self.marks:
            name = name.replace(mark, "")
        return name

    def marked(self, name: str) -> str:
        """Return a tensor's name as upstream knows it, with the mark if names are marked."""
        return name + self.marks[0] if self.marks else name

    def key(self, node: NodeProto) -> str:
        """Return the name of a node's first output, which identifies it, as node names are optional."""
        return self.plain(next(filter(None, node.output), ""))

    def is_float(self, name: str) -> bool:
        return self.types.get(name) in FLOAT_TYPES

    def float_initializer(self, name: str) -> TensorProto | None:
        return self.initializers.get(name) if self.is_float(name) else None

    def constant(self, name: str) -> NDArray[Any] | None:
        tensor = constant_tensor(self._constants[name]) if name in self._constants else self.initializers.get(name)
        return None if tensor is None else weights.to_array(tensor)

    def extremes(self, name: str) -> tuple[float, float] | None:
        """Return the lowest and the highest value that calibration saw."""
        if not hasattr(entry := self.ranges.get(name), "lowest"):
            return None
        return float(np.min(entry.lowest)), float(np.max(entry.highest))  # type: ignore[union-attr]

    def dims(self, name: str) -> list[Dim] | None:
        return dims_of(self.quantizer.value_infos[name].type) if name in self.quantizer.value_infos else None

    def softmax_dims(self, node: NodeProto) -> list[Dim] | None:
        """Return the sizes over which a Softmax runs. Before opset 13 it takes all axes from `axis` on as one."""
        if not (dims := self.dims(node.input[0])):
            return None
        return dims[walk.attribute(node, "axis", 1) :] if self.opset < 13 else [dims[walk.attribute(node, "axis", -1)]]

    def avoid_kernel(self, nodes: list[NodeProto], reason: str) -> None:
        """Keep nodes from the CPU's integer kernel, into which a session would fuse them between Q/DQ nodes."""
        if nodes and not self.request.is_for_another_runtime:
            for node in nodes:
                self.keep_float(node, reason)
            keep_unfused(self.graph, {node.output[0]: 0 for node in nodes})
            self.refresh()

    def add_variant(
        self, source: str, name: str, values: NDArray[Any] | None = None, scope: GraphProto | None = None
    ) -> str:
        """Add an initializer, by default beside `source`, with the same overrides: a copy, or one with other values."""
        tensor = copy_of(self.initializers[source]) if values is None else weights.from_array(values, name)
        tensor.name, scope = name, self.scope_of[source] if scope is None else scope
        scope.initializer.append(tensor)
        self.names.taken.add(name)
        self.initializers[name], self.scope_of[name], self.types[name] = scope.initializer[-1], scope, tensor.data_type
        if scope is self.graph:
            self.quantizer.initializers[name] = scope.initializer[-1]
        if source in self.overrides:
            self.override(name, self.overrides[source])
        return name

    def note(self, what: str, subject: str) -> None:
        self._notes.setdefault(what, {})[self.plain(subject)] = None

    def keep_float(self, node: NodeProto, reason: str, tensor: str = "") -> None:
        self.float_nodes.add(self.key(node))
        if reason:
            self.note_float(node, reason, tensor)

    def note_float(self, node: NodeProto, reason: str, tensor: str = "") -> None:
        self.note(f"Left in float, as {reason}", walk.describe(node) + (f" (tensor {tensor!r})" if tensor else ""))

    def replace_model(self, model: ModelProto) -> None:
        self.model.CopyFrom(model)
        self.graph, self.runner, self.load_error = self.model.graph, None, None

    def adopt(self, other: Plan) -> None:
        """Take the model and the notes of another run in place of this one's."""
        self.replace_model(other.model)
        self._notes, self.float_nodes = other._notes, other.float_nodes

    def snapshot(self) -> Snapshot:
        """Return a description of the model and the decisions so far, for the debug log."""
        notes = {(subject, what) for what, subjects in self._notes.items() for subject in subjects}
        return snapshot(self.model) | notes | {(f"the node that gives {key!r}", "float") for key in self.float_nodes}

    def summary(self) -> str:
        return " ".join(f"{what}: {listing(list(subjects))}." for what, subjects in self._notes.items())
