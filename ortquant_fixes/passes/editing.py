"""Edit the constants, tensor names and nodes of a model, without changing what other readers of them get."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.graph.dataflow import OVERRIDABLE_IR_VERSION, Array, Dataflow, Node, NodeInput, Scope, Value
from ortquant_fixes.graph.edit import remove_named, set_nodes
from ortquant_fixes.graph.layers import VIEWS, Weight, drop_unread, weight_at
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import LARGE_BYTES, Weights
from ortquant_fixes.passes.layer_groups import APPENDED, Operand, computing_type


class Elementwise(NamedTuple):
    """An elementwise operator and its second input."""

    op_type: str
    operand: Array


_UFUNCS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def _computed(start: Array, steps: Sequence[Elementwise]) -> Array:
    result = start
    for step in steps:
        result = _UFUNCS[step.op_type](result, step.operand, dtype=np.float32, order="C")
    return result


class Editor:
    """Collects edits to the model of `flow`. The model is valid again only after `finish`.

    A constant that others read too is copied. Readers that make the same edits to one constant share the result.
    """

    def __init__(self, flow: Dataflow, weights: Weights, suffix: str) -> None:
        self.flow, self.weights, self.suffix = flow, weights, suffix
        self.added_nodes = 0
        self._value_names, self._node_names = Names.of_values(flow.model.graph), Names.of_nodes(flow.model.graph)
        self._edits: dict[NodeInput, list[Elementwise]] = defaultdict(list)
        self._before: dict[Node, list[NodeProto]] = defaultdict(list)
        self._after: dict[Node, list[NodeProto]] = defaultdict(list)
        self._casts: dict[Scope, dict[str, NodeProto]] = defaultdict(dict)
        self._gone: dict[Scope, set[str]] = defaultdict(set)  # The names that no tensor has any more.

    def edit(self, operand: Operand, op_type: str, array: Array) -> None:
        """Apply an elementwise operator to a constant input. Edits apply in order. An absent bias counts as zeros."""
        self._edits[NodeInput(operand.node, operand.slot)].append(Elementwise(op_type, array))

    def rename(self, value: Value, uses: Iterable[NodeInput]) -> None:
        """Give a node's result a new name, under which `uses` read it. Its old name is free for `restore`."""
        assert value.producer
        outputs = value.producer.proto.output
        if outputs[0] == value.name:
            outputs[0] = self._new_value(value, value.scope)
            self._gone[value.scope].add(value.name)
        for node, slot in uses:
            node.proto.input[slot] = outputs[0]

    def restore(self, value: Value, steps: Sequence[Elementwise], data_type: int) -> None:
        """Add nodes that compute a renamed tensor's original values, under its original name."""
        assert value.producer
        nodes = self._chain(value.producer.proto.output[0], steps, data_type, value, value.scope)
        self._gone[value.scope].add(nodes[-1].output[0])
        self._gone[value.scope].remove(value.name)
        nodes[-1].output[0] = value.name
        self._after[value.producer] += nodes

    def append(self, node: Node, step: Elementwise, data_type: int) -> None:
        """Insert `step` right after a layer or its bias. The new node takes over the name of the result."""
        source = self._new_value(node.outputs[0], node.scope)
        self._after[node].insert(0, self._new_node(source, step, data_type, node.proto.output[0]))
        node.proto.output[0] = source

    def insert(self, readers: Sequence[Node], steps: Sequence[Elementwise], data_type: int) -> None:
        """Insert `steps` before the first input of `readers`, which must be in one graph and in that graph's order."""
        first = readers[0]
        nodes = self._chain(first.proto.input[0], steps, data_type, first.inputs[0], first.scope)
        self._before[first] += nodes
        for reader in readers:
            reader.proto.input[0] = nodes[-1].output[0]

    def finish(self) -> None:
        """Compute and store the edited constants, insert the new nodes, and drop the constants that nothing reads."""
        variants: dict[Hashable, tuple[list[Elementwise], list[Weight]]] = {}
        released: set[str] = set()
        for use, steps in self._edits.items():
            if weight := weight_at(*use):
                edits = ((step.op_type, step.operand.shape, step.operand.tobytes()) for step in steps)
                variants.setdefault((weight.stored, weight.axes, *edits), (steps, []))[1].append(weight)
                released.add(use.node.inputs[use.slot].name)
            elif any(step.op_type in ("Add", "Sub") for step in steps):
                self._add_bias(*use, _computed(np.zeros((), np.float32), steps))
        # All are computed before any is stored, as several may start from one tensor.
        tensors = [
            self._tensor(_computed(readers[0].read(), steps), readers[0].tensor.data_type)
            for steps, readers in variants.values()
        ]
        free = set(filter(self._has_only_edited_readers, {readers[0].stored for _, readers in variants.values()}))
        for tensor, (_, readers) in zip(tensors, variants.values(), strict=True):
            name = self._replace(readers[0].stored, tensor, free)
            for weight in readers:
                weight.node.proto.input[weight.slot] = self._cast_as_before(name, tensor, weight)
        for scope in reversed(self.flow.scopes):  # Inner graphs first: rebuilding a graph copies its nodes.
            self._rebuild(scope)
        drop_unread(self.flow.model.graph, released)

    def _new_value(self, like: Value, scope: Scope) -> str:
        name = self._value_names.fresh(f"{like.name}_{self.suffix}")
        if like.annotation is not None:  # The quantizer leaves a tensor without a type in float.
            scope.graph.value_info.append(helper.make_value_info(name, like.annotation))
        return name

    def _new_node(self, source: str, step: Elementwise, data_type: int, result: str) -> NodeProto:
        self.added_nodes += 1
        name = f"{result}_{step.op_type}"
        operand = self._new_initializer(self._tensor(step.operand, data_type), f"{name}_operand")
        return helper.make_node(step.op_type, [source, operand], [result], self._node_names.fresh(name))

    def _chain(
        self, source: str, steps: Sequence[Elementwise], data_type: int, like: Value, scope: Scope
    ) -> list[NodeProto]:
        nodes = []
        for step in steps:
            result = self._new_value(like, scope)
            nodes.append(self._new_node(source, step, data_type, result))
            source = result
        return nodes

    def _tensor(self, array: Array, data_type: int) -> TensorProto:
        with np.errstate(over="ignore"):  # The check of the results finds a float16 that overflows.
            array = np.ascontiguousarray(array, helper.tensor_dtype_to_np_dtype(data_type))
        if array.nbytes < LARGE_BYTES:
            return numpy_helper.from_array(array)
        tensor = TensorProto(data_type=data_type, dims=array.shape)
        self.weights.spill(tensor, array.data.cast("B"))  # type: ignore[arg-type]  # A view, to save a copy.
        return tensor

    def _new_initializer(self, tensor: TensorProto, wanted: str) -> str:
        graph = self.flow.main.graph
        tensor.name = self._value_names.fresh(wanted)
        graph.initializer.append(tensor)
        if self.flow.model.ir_version < OVERRIDABLE_IR_VERSION:
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        return tensor.name

    def _has_only_edited_readers(self, stored: Value) -> bool:
        pending = [stored]
        while pending:
            if (value := pending.pop()).is_output or not value.uses:
                return False
            for use in value.uses:
                if use not in self._edits:
                    if not use.node.is_op(*VIEWS) or not weight_at(*use):
                        return False
                    pending += use.node.outputs
        return True

    def _replace(self, stored: Value, tensor: TensorProto, free: set[Value]) -> str:
        """Store an edited tensor, and return its name.

        An initializer that nothing else needs keeps its name, by which users give it quantization options.
        """
        assert stored.tensor is not None
        is_free = stored.scope is self.flow.main and stored.producer is None and stored in free
        if not is_free or stored.tensor.dims != tensor.dims:
            return self._new_initializer(tensor, f"{stored.name}_{self.suffix}")
        free.remove(stored)
        tensor.name = stored.name
        stored.tensor.CopyFrom(tensor)
        return stored.name

    def _cast_as_before(self, name: str, tensor: TensorProto, weight: Weight) -> str:
        """Return what a node reads of its edited weight. That keeps its stored type, behind a Cast if it had one."""
        if not weight.last_cast:
            return name
        scope, to = weight.last_cast.scope, weight.data_type
        casts, wanted = self._casts[scope], f"{name}_{helper.tensor_dtype_to_np_dtype(to)}"
        if wanted not in casts:
            result, label = self._value_names.fresh(wanted), self._node_names.fresh(f"{name}_Cast")
            casts[wanted] = helper.make_node("Cast", [name], [result], label, to=to)
            scope.graph.value_info.append(helper.make_tensor_value_info(result, to, tensor.dims))
        return str(casts[wanted].output[0])

    def _add_bias(self, node: Node, slot: int, bias: Array) -> None:
        if slot == APPENDED:
            self.append(node, Elementwise("Add", bias), computing_type(node))
        else:
            del node.proto.input[slot:]  # It may be there as an empty name.
            tensor = self._tensor(bias, computing_type(node))
            node.proto.input.append(self._new_initializer(tensor, f"{node.outputs[0].name}_bias"))

    def _rebuild(self, scope: Scope) -> None:
        remove_named(scope.graph.value_info, self._gone[scope])
        nodes = list(self._casts[scope].values())
        for node in scope.nodes:
            nodes += [*self._before.get(node, []), node.proto, *self._after.get(node, [])]
        set_nodes(scope.graph, nodes)
