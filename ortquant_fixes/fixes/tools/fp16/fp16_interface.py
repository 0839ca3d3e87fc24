"""`keep_io_types` keeps the type of every input and output that it names, whatever gives or reads it.

Upstream breaks an output that is an input, an initializer or another output too. It converts sequences all the same,
and takes a tuple or a set of names for True.
"""

from __future__ import annotations

from collections.abc import Collection

from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from ortquant_fixes.errors import listing, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16.conversion import PREPARE, REPAIR, Conversion, converted, is_unusable
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names, rename_values
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_FIRST_OPSET_WITH_SEQUENCE_MAP = 17


def _kept_names(conversion: Conversion) -> list[str]:
    model, asked = conversion.model, conversion.arguments["keep_io_types"]
    if isinstance(asked, Collection):
        return [asked] if isinstance(asked, str) else list(asked)
    # Before IR version 4 all weights are listed as inputs, though none can be fed.
    weights = {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else set()
    return [value.name for value in (*model.graph.input, *model.graph.output) if asked and value.name not in weights]


def _rename_inside(graph: GraphProto, old: str, names: Names) -> str:
    """Everywhere but in the graph's own inputs and outputs."""
    new, ends = names.fresh(old), [value for value in (*graph.input, *graph.output) if value.name == old]
    rename_values(graph, lambda name: new if name == old else name)
    for value in ends:
        value.name = old
    return new


def _prepare(conversion: Conversion) -> None:
    graph, kept = conversion.model.graph, set(_kept_names(conversion))
    conversion.arguments["keep_io_types"] = sorted(kept)
    names, inputs = Names.of_values(graph), {value.name for value in graph.input}
    stored = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    for name in sorted(kept & (stored - inputs) & {value.name for value in graph.output}):
        graph.node.append(helper.make_node("Identity", [_rename_inside(graph, name, names)], [name]))
    # An output that repeats an input or another output is out of upstream's sight until it is done.
    seen, repeats = set(inputs), dict[int, ValueInfoProto]()
    for position, value in enumerate(graph.output):
        if value.name in kept and value.name in seen and value.type.HasField("tensor_type"):
            repeats[position] = copy_of(value)
        seen.add(value.name)
    for position in reversed(repeats):
        del graph.output[position]
    ends = (value for value in (*graph.input, *graph.output) if value.name in kept)
    sequences = {value.name for value in ends if _element(value).elem_type == TensorProto.FLOAT}
    conversion.state[FIX.name] = repeats, sequences
    if weights := sorted(map(repr, kept & stored & inputs)):
        warn(
            f"These weights are inputs too, so keep_io_types leaves them in float32: {listing(weights)}. "
            "To convert them, give keep_io_types a list of the other inputs and outputs."
        )


def _element(value: ValueInfoProto) -> TypeProto.Tensor:
    return value.type.sequence_type.elem_type.tensor_type


def _cast_each(source: str, result: str, types: tuple[int, int], names: Names) -> NodeProto:
    ends = [helper.make_tensor_value_info(names.fresh(f"{source}_item"), kind, None) for kind in types]
    cast = helper.make_node("Cast", [ends[0].name], [ends[1].name], to=types[1])
    return helper.make_node(
        "SequenceMap", [source], [result], body=helper.make_graph([cast], "cast", ends[:1], ends[1:])
    )


def _keep_sequences(graph: GraphProto, sequences: set[str]) -> None:
    names, inputs = Names.of_values(graph), {value.name for value in graph.input}
    for name in sorted(sequences):
        inner = _rename_inside(graph, name, names)
        if name in inputs:
            graph.node.append(_cast_each(name, inner, (TensorProto.FLOAT, TensorProto.FLOAT16), names))
        else:
            graph.node.append(_cast_each(inner, name, (TensorProto.FLOAT16, TensorProto.FLOAT), names))
    for value in (*graph.input, *graph.output):
        if value.name in sequences:
            _element(value).elem_type = TensorProto.FLOAT
    sort_nodes(graph)


def _repair(conversion: Conversion) -> None:
    graph, (repeats, sequences) = conversion.model.graph, conversion.state[FIX.name]
    for position, value in repeats.items():
        graph.output.insert(position, value)
    if sequences and (walk.default_opset(conversion.model) or 0) >= _FIRST_OPSET_WITH_SEQUENCE_MAP:
        _keep_sequences(graph, sequences)
    elif sequences:
        listed = listing(sorted(map(repr, sequences)))
        warn(
            f"These sequences now hold float16: {listed}. To keep their type, export the model with opset 17 or later."
        )


def _probe() -> bool:
    source = probing.model("g (float[2] x) => (float[2] y, float[2] x) { y = Neg(x) }")
    return is_unusable(converted(source, keep_io_types=True))


FIX = Fix(
    name="fp16-interface",
    kind=Kind.CORRECTNESS,
    fault="`keep_io_types` breaks an output that is an input or an initializer, and changes the type of sequences.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(PREPARE, _prepare), Step(REPAIR, _repair)),
    needs=("fp16-order",),
)
