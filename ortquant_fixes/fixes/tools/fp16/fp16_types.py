"""Wherever float32 and float16 meet in the result without a cast, one is added.

Upstream casts only tensors that have an annotation, and relabels those whose values it has not converted. So the types
are followed from node to node, and held against each operator's schema and each annotation.

Upstream does not convert the types of optional values. An optional tensor stays in float32, and `fp16-operators` blocks
its nodes. An optional sequence becomes float16 here like any other sequence, as no Cast takes one.
"""

from __future__ import annotations

from collections import ChainMap

from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from ortquant_fixes.errors import listing, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16.conversion import REPAIR, Conversion, converted, is_unusable
from ortquant_fixes.fixes.tools.fp16.signatures import Slot, declared_types, slots
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_WINDOWS = ("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix")


def _type_by_attribute(node: NodeProto) -> int | None:
    if walk.is_op(node, "Constant", "ConstantOfShape"):
        first = node.attribute[0] if node.attribute else None
        return TensorProto.FLOAT if first is None or "float" in first.name else first.t.data_type or None
    if walk.is_op(node, *_WINDOWS):
        return int(walk.attribute(node, "output_datatype", TensorProto.FLOAT))
    return walk.attribute(node, "to") if walk.is_op(node, "Cast") else None


class _Scope:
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
                _Scope(self.conversion, subgraph, self.types, self.names).repair()
            inputs, outputs = slots(self.conversion.model, node)
            by_group = self._cast_inputs(node, inputs)
            self.nodes.append(node)
            self._cast_outputs(node, outputs, by_group)
        if len(self.nodes) > len(self.graph.node):
            set_nodes(self.graph, self.nodes)

    def _match_initializers(self) -> None:
        """Upstream leaves an initializer in float32 when no converted node reads it, but not its annotations."""
        stored = {tensor.name: tensor.data_type for tensor in self.graph.initializer if tensor.data_type in FLOAT_TYPES}
        for value in (*self.graph.input, *self.graph.value_info):
            if value.name in stored and value.type.tensor_type.elem_type not in (0, stored[value.name]):
                value.type.tensor_type.elem_type = stored[value.name]
        for value in self.graph.output:
            name, kind = value.name, value.type.tensor_type.elem_type
            if name in stored and kind in FLOAT_TYPES and kind != stored[name]:
                self._store_as(name, kind)

    def _store_as(self, name: str, kind: int) -> None:
        """The nodes that read it get a cast back."""
        tensor = next(tensor for tensor in self.graph.initializer if tensor.name == name)
        values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(kind))
        tensor.CopyFrom(numpy_helper.from_array(values, name))
        self.types[name] = kind
        for value in (*self.graph.input, *self.graph.value_info):
            if value.name == name:
                value.type.tensor_type.elem_type = kind

    def _cast_inputs(self, node: NodeProto, inputs: list[Slot]) -> dict[str, int]:
        """Return the type of each group."""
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
        for slot in outputs:
            actual, declared = _type_by_attribute(node) or by_group.get(slot.group), self.declared.get(slot.name)
            if slot.floats == {TensorProto.FLOAT} and (slot.is_float or declared == TensorProto.FLOAT16):
                actual = TensorProto.FLOAT
            self.types[slot.name] = declared or actual or 0
            if actual in FLOAT_TYPES and declared in FLOAT_TYPES and actual != declared:
                node.output[slot.position] = self.names.fresh(f"{slot.name}_uncast")
                self.nodes.append(helper.make_node("Cast", [node.output[slot.position]], [slot.name], to=declared))


def _halve_sequence(kind: TypeProto) -> bool:
    """Make a sequence of float32 one of float16. Return whether it was one."""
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
            _halve_sequence(attribute.tp)
    values = (value for scope in walk.graphs(graph) for value in (*scope.input, *scope.output, *scope.value_info))
    changed = {value.name for value in values if _halve_sequence(value.type.optional_type.elem_type)}
    kept = conversion.arguments["keep_io_types"]
    ends = {value.name for value in (*graph.input, *graph.output)}
    if promised := sorted(changed & ends.intersection(kept if isinstance(kept, list) else ends if kept else ())):
        warn(f"These optional sequences now hold float16, despite keep_io_types: {listing([*map(repr, promised)])}.")


def _repair(conversion: Conversion) -> None:
    graph = conversion.model.graph
    _convert_optional_sequences(conversion)
    _Scope(conversion, graph, ChainMap(), Names.of_values(graph)).repair()


def _probe() -> bool:
    text = "g (float[2] x) => (float[2] y) { a = com.microsoft.Gelu(x)  b = Max(a, floor)  y = Add(b, x) }"
    return is_unusable(converted(probing.model(text, floor=(2,))))


FIX = Fix(
    name="fp16-types",
    kind=Kind.CORRECTNESS,
    fault="The float16 converter leaves float32 and float16 to meet where a tensor has no annotation, or a false one.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(REPAIR, _repair),),
    needs=("fp16-order",),
)
