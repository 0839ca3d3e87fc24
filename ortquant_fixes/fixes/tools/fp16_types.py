"""Fixes for the tensor types in a float16 model: between its nodes, and at its inputs and outputs."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper
from onnxruntime.capi import _pybind_state

from ortquant_fixes.errors import listing, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16_conversion import PREPARE, REPAIR, Conversion, converted, is_unusable
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of, set_nodes
from ortquant_fixes.graph.names import Names, rename_values
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Step

# --- Operator signatures ---
# These come from onnxruntime's schemas, because onnx's lack the contrib operators.

_FLOATS = {"tensor(float)": TensorProto.FLOAT, "tensor(float16)": TensorProto.FLOAT16}


class Slot(NamedTuple):
    """An input or output of a node. Slots with the same `group`, a type constraint such as T, must have one type."""

    position: int
    name: str
    group: str
    floats: frozenset[int]  # Which of float32 and float16 it may be.
    is_float: bool  # Whether it allows no type but those.


@functools.cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    """Return the schemas of each domain and operator type, the newest version first."""
    found: dict[tuple[str, str], list[Any]] = {}
    for schema in sorted(_pybind_state.get_all_operator_schema(), key=lambda each: -each.since_version):
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found


def _describe(parameter: Any) -> Slot | None:
    """Return the slot, still unnamed, of a schema's parameter. None means that its tensors may differ in type."""
    types = parameter.types
    floats = frozenset(kind for text, kind in _FLOATS.items() if text in types)
    slot = Slot(0, "", parameter.typeStr, floats, bool(floats) and len(floats) == len(types))
    return slot if parameter.isHomogeneous else None


@functools.cache
def _signature(domain: str, op_type: str, version: int) -> tuple[list[Slot | None], list[Slot | None]]:
    """Return an operator's input and output parameters. It is cached because reading a schema is slow."""
    schema = next((each for each in _schemas().get((domain, op_type), ()) if each.since_version <= version), None)
    return ([*map(_describe, schema.inputs)], [*map(_describe, schema.outputs)]) if schema else ([], [])


def _slots(names: list[str], parameters: list[Slot | None]) -> Iterator[Slot]:
    for position, name in enumerate(names if parameters else ()):
        parameter = parameters[min(position, len(parameters) - 1)]  # The last one may be variadic.
        if name and parameter:
            yield Slot(position, name, parameter.group, parameter.floats, parameter.is_float)


def slots(model: ModelProto, node: NodeProto) -> tuple[list[Slot], list[Slot]]:
    """Return the slots of a node's inputs and those of its outputs. Both are empty for an unknown operator."""
    domain = "" if node.domain in walk.DEFAULT_DOMAINS else node.domain
    version = (
        next((each.version for each in model.opset_import if each.domain == domain), None)
        if domain
        else walk.default_opset(model)
    )
    inputs, outputs = _signature(domain, node.op_type, version or 1)
    return list(_slots(node.input[:], inputs)), list(_slots(node.output[:], outputs))


def declared_types(scope: GraphProto) -> dict[str, int]:
    """Return the element type of each initializer and annotated tensor of one graph."""
    types = {name: value.type.tensor_type.elem_type for name, value in walk.value_infos(scope).items()}
    return {name: kind for name, kind in types.items() if kind} | {
        each.name: each.data_type for each in scope.initializer
    }


# --- fp16-types ---
# A Cast is added wherever a float32 tensor meets a float16 one in the result. Upstream casts only tensors that have a
# type annotation, and it relabels some tensors whose values it has not converted. So the real types are propagated from
# node to node, and compared with each operator's schema and each annotation.
#
# Upstream does not convert the types of optional values. An optional tensor stays in float32, and `fp16-operators`
# blocks its nodes. An optional sequence becomes float16 here like any other sequence, because Cast takes no sequence.

_WINDOWS = ("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix")


def _type_by_attribute(node: NodeProto) -> int | None:
    """Return the output type of a node whose attributes decide it, or None for any other node."""
    if walk.is_op(node, "Constant", "ConstantOfShape"):
        first = node.attribute[0] if node.attribute else None
        return TensorProto.FLOAT if first is None or "float" in first.name else first.t.data_type or None
    if walk.is_op(node, *_WINDOWS):
        return int(walk.attribute(node, "output_datatype", TensorProto.FLOAT))
    return walk.attribute(node, "to") if walk.is_op(node, "Cast") else None


class _TypeRepair:
    """Propagates types through one graph and its subgraphs, and inserts the casts that are missing."""

    def __init__(self, conversion: Conversion, graph: GraphProto, outer: ChainMap[str, int], names: Names) -> None:
        self.conversion, self.graph, self.names = conversion, graph, names
        self.declared = declared_types(graph)
        self.types = outer.new_child(dict.fromkeys(walk.defined_names(graph), 0) | self.declared)
        self.nodes: list[NodeProto] = []
        self.casts: dict[tuple[str, int], str] = {}

    def repair(self) -> None:
        self._match_initializers()
        for node in self.graph.node:
            for subgraph in walk.subgraphs(node):
                _TypeRepair(self.conversion, subgraph, self.types, self.names).repair()
            inputs, outputs = slots(self.conversion.model, node)
            by_group = self._cast_inputs(node, inputs)
            self.nodes.append(node)
            self._cast_outputs(node, outputs, by_group)
        if len(self.nodes) > len(self.graph.node):
            set_nodes(self.graph, self.nodes)

    def _match_initializers(self) -> None:
        """Make initializers and their annotations agree. Upstream converts all annotations, but not all values."""
        stored = {tensor.name: tensor.data_type for tensor in self.graph.initializer if tensor.data_type in FLOAT_TYPES}
        for value in (*self.graph.input, *self.graph.value_info):
            if value.name in stored and value.type.tensor_type.elem_type not in (0, stored[value.name]):
                value.type.tensor_type.elem_type = stored[value.name]
        for value in self.graph.output:
            name, kind = value.name, value.type.tensor_type.elem_type
            if name in stored and kind in FLOAT_TYPES and kind != stored[name]:
                self._store_as(name, kind)

    def _store_as(self, name: str, kind: int) -> None:
        """Convert an initializer to another type. Nodes that need the old type get a Cast later."""
        tensor = next(tensor for tensor in self.graph.initializer if tensor.name == name)
        values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(kind))
        tensor.CopyFrom(numpy_helper.from_array(values, name))
        self.types[name] = kind
        for value in (*self.graph.input, *self.graph.value_info):
            if value.name == name:
                value.type.tensor_type.elem_type = kind

    def _cast_inputs(self, node: NodeProto, inputs: list[Slot]) -> dict[str, int]:
        """Cast the inputs of each type constraint to one type that the operator takes. Return those types."""
        groups: dict[str, list[Slot]] = {}
        for slot in inputs:
            if slot.floats and self.types.get(slot.name) in FLOAT_TYPES:
                groups.setdefault(slot.group, []).append(slot)
        by_group = {slot.group: kind for slot in inputs if (kind := self.types.get(slot.name))}
        for group, members in groups.items():
            options = {self.types[slot.name] for slot in members} & members[0].floats or members[0].floats
            preferred = TensorProto.FLOAT if self.conversion.is_blocked(node) else TensorProto.FLOAT16
            by_group[group] = preferred if preferred in options else min(options)
            for slot in members:
                if self.types[slot.name] != by_group[group]:
                    node.input[slot.position] = self._cast(slot.name, by_group[group])
        return by_group

    def _cast(self, name: str, kind: int) -> str:
        if (name, kind) not in self.casts:
            self.casts[name, kind] = self.names.fresh(f"{name}_cast")
            self.nodes.append(helper.make_node("Cast", [name], [self.casts[name, kind]], to=kind))
        return self.casts[name, kind]

    def _cast_outputs(self, node: NodeProto, outputs: list[Slot], by_group: dict[str, int]) -> None:
        """Record the types of a node's outputs, and cast each one whose real type differs from its annotation."""
        for slot in outputs:
            actual, declared = _type_by_attribute(node) or by_group.get(slot.group), self.declared.get(slot.name)
            if slot.floats == {TensorProto.FLOAT} and (slot.is_float or declared == TensorProto.FLOAT16):
                actual = TensorProto.FLOAT
            self.types[slot.name] = declared or actual or 0
            if actual in FLOAT_TYPES and declared in FLOAT_TYPES and actual != declared:
                node.output[slot.position] = self.names.fresh(f"{slot.name}_uncast")
                self.nodes.append(helper.make_node("Cast", [node.output[slot.position]], [slot.name], to=declared))


def _convert_sequence_type(kind: TypeProto) -> bool:
    """Change a sequence type from float32 to float16 elements. Return whether it changed."""
    element = kind.sequence_type.elem_type.tensor_type
    if is_float := element.elem_type == TensorProto.FLOAT:
        element.elem_type = TensorProto.FLOAT16
    return bool(is_float)


def _convert_optional_sequences(conversion: Conversion) -> None:
    graph = conversion.model.graph
    if not any(walk.is_op(node, "Optional", "OptionalGetElement") for node in walk.nodes(graph)):
        return  # No sequence passes between an optional value and the converted ones.
    for node in (node for node in walk.nodes(graph) if walk.is_op(node, "Optional")):
        for attribute in node.attribute:
            _convert_sequence_type(attribute.tp)
    values = (value for scope in walk.graphs(graph) for value in (*scope.input, *scope.output, *scope.value_info))
    changed = {value.name for value in values if _convert_sequence_type(value.type.optional_type.elem_type)}
    kept = conversion.arguments["keep_io_types"]
    ends = {value.name for value in (*graph.input, *graph.output)}
    if promised := sorted(changed & ends.intersection(kept if isinstance(kept, list) else ends if kept else ())):
        warn(f"These optional sequences now hold float16, despite keep_io_types: {listing([*map(repr, promised)])}.")


def _add_missing_casts(conversion: Conversion) -> None:
    graph = conversion.model.graph
    _convert_optional_sequences(conversion)
    _TypeRepair(conversion, graph, ChainMap(), Names.of_values(graph)).repair()


def _probe_types() -> bool:
    text = "g (float[2] x) => (float[2] y) { a = com.microsoft.Gelu(x)  b = Max(a, floor)  y = Add(b, x) }"
    return is_unusable(converted(probing.model(text, floor=(2,))))


FP16_TYPES = Fix(
    name="fp16-types",
    fault=(
        "The float16 converter mixes float32 and float16 without a cast where a tensor's type annotation is missing or"
        " wrong."
    ),
    probe=_probe_types,
    cure=(Step(REPAIR, _add_missing_casts),),
    needs=("fp16-order",),
)


# --- fp16-interface ---
# `keep_io_types` must keep the type of every input and output that it names. Upstream breaks an output that is also an
# input, an initializer or another output. It converts sequences regardless, and it treats a tuple or a set of names as
# True.

_FIRST_OPSET_WITH_SEQUENCE_MAP = 17


def _kept_names(conversion: Conversion) -> list[str]:
    """Return the names of the inputs and outputs whose types `keep_io_types` asks to keep."""
    model, asked = conversion.model, conversion.arguments["keep_io_types"]
    if isinstance(asked, Collection):
        return [asked] if isinstance(asked, str) else list(asked)
    # Before IR version 4 all weights are listed as inputs, though none can be fed.
    weights = {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else set()
    return [value.name for value in (*model.graph.input, *model.graph.output) if asked and value.name not in weights]


def _rename_inside(graph: GraphProto, old: str, names: Names) -> str:
    """Rename a tensor everywhere except in the graph's own inputs and outputs, and return the new name."""
    new, ends = names.fresh(old), [value for value in (*graph.input, *graph.output) if value.name == old]
    rename_values(graph, lambda name: new if name == old else name)
    for value in ends:
        value.name = old
    return new


def _prepare_interface(conversion: Conversion) -> None:
    """Rewrite the outputs that upstream would break, and note the float32 sequences to keep."""
    graph, kept = conversion.model.graph, set(_kept_names(conversion))
    conversion.arguments["keep_io_types"] = sorted(kept)
    names, inputs = Names.of_values(graph), {value.name for value in graph.input}
    stored = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    for name in sorted(kept & (stored - inputs) & {value.name for value in graph.output}):
        graph.node.append(helper.make_node("Identity", [_rename_inside(graph, name, names)], [name]))
    # An output that repeats an input or another output is removed here, and restored after the conversion.
    seen, repeats = set(inputs), dict[int, ValueInfoProto]()
    for position, value in enumerate(graph.output):
        if value.name in kept and value.name in seen and value.type.HasField("tensor_type"):
            repeats[position] = copy_of(value)
        seen.add(value.name)
    for position in reversed(repeats):
        del graph.output[position]
    ends = (value for value in (*graph.input, *graph.output) if value.name in kept)
    sequences = {value.name for value in ends if _sequence_element(value).elem_type == TensorProto.FLOAT}
    conversion.state[FP16_INTERFACE.name] = repeats, sequences
    if weights := sorted(map(repr, kept & stored & inputs)):
        warn(
            f"These weights are inputs too, so keep_io_types leaves them in float32: {listing(weights)}. "
            "To convert them, give keep_io_types a list of the other inputs and outputs."
        )


def _sequence_element(value: ValueInfoProto) -> TypeProto.Tensor:
    return value.type.sequence_type.elem_type.tensor_type


def _cast_sequence(source: str, result: str, types: tuple[int, int], names: Names) -> NodeProto:
    """Return a SequenceMap node that casts each tensor of a sequence from the first type to the second."""
    ends = [helper.make_tensor_value_info(names.fresh(f"{source}_item"), kind, None) for kind in types]
    cast = helper.make_node("Cast", [ends[0].name], [ends[1].name], to=types[1])
    return helper.make_node(
        "SequenceMap", [source], [result], body=helper.make_graph([cast], "cast", ends[:1], ends[1:])
    )


def _keep_sequences(graph: GraphProto, sequences: set[str]) -> None:
    """Make these sequence inputs and outputs float32 again, with casts to and from the float16 graph."""
    names, inputs = Names.of_values(graph), {value.name for value in graph.input}
    for name in sorted(sequences):
        inner = _rename_inside(graph, name, names)
        if name in inputs:
            graph.node.append(_cast_sequence(name, inner, (TensorProto.FLOAT, TensorProto.FLOAT16), names))
        else:
            graph.node.append(_cast_sequence(inner, name, (TensorProto.FLOAT16, TensorProto.FLOAT), names))
    for value in (*graph.input, *graph.output):
        if value.name in sequences:
            _sequence_element(value).elem_type = TensorProto.FLOAT
    sort_nodes(graph)


def _restore_interface(conversion: Conversion) -> None:
    graph, (repeats, sequences) = conversion.model.graph, conversion.state[FP16_INTERFACE.name]
    for position, value in repeats.items():
        graph.output.insert(position, value)
    if sequences and (walk.default_opset(conversion.model) or 0) >= _FIRST_OPSET_WITH_SEQUENCE_MAP:
        _keep_sequences(graph, sequences)
    elif sequences:
        listed = listing(sorted(map(repr, sequences)))
        warn(
            f"These sequences now hold float16: {listed}. To keep their type, export the model with opset 17 or later."
        )


def _probe_interface() -> bool:
    source = probing.model("g (float[2] x) => (float[2] y, float[2] x) { y = Neg(x) }")
    return is_unusable(converted(source, keep_io_types=True))


FP16_INTERFACE = Fix(
    name="fp16-interface",
    fault="`keep_io_types` breaks an output that is an input or an initializer, and changes the type of sequences.",
    probe=_probe_interface,
    cure=(Step(PREPARE, _prepare_interface), Step(REPAIR, _restore_interface)),
    needs=("fp16-order",),
)
