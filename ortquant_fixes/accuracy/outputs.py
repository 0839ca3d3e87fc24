"""Read off a model's graph what its outputs are: state, embeddings, class scores, or several results joined."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ortquant_fixes.errors import OrtQuantError, listing
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.exposing import expose
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.order import is_sorted, sweeps
from ortquant_fixes.graph.qdq import constants
from ortquant_fixes.graph.types import FLOAT_TYPES, dims_of

_MOVES = ("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten")
_RECURRENT = ("LSTM", "GRU", "RNN")
_KEEPING_PARTS = (*_MOVES, "Cast", "CastLike")
_ELEMENTWISE = ("Relu", "Clip", "Add", "Sub", "Mul", "Div")  # Where all other operands are constant.
_MOST_PARTS = 32
# `present.0.key` goes back in as `past_key_values.0.key`, `stateN` as `state`, and `h_out` as `h_in`.
_STEP_WORDS = re.compile(r"past_key_values|present|past|new|next|prev|updated|output|input|out|in|[\W_]|[n0]$")
_STATE_WORDS = re.compile(r"state|cache|past|memory|hidden|context|kv|^[hc]\d*$")
CACHE_NAMES = re.compile(r"presents?[\W_]*(\d|key|value|kv)", re.IGNORECASE)
_EMBEDDING_NAMES = re.compile(r"hidden_state|embed|pooler|feature", re.IGNORECASE)
_CLASS_NAMES = re.compile(r"logit|prob|score|class", re.IGNORECASE)
_NORMALIZING = re.compile(r".*(Layer|RMS|Lp)Normalization")
_DECIDING = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Softmax", "LogSoftmax", "Sigmoid", *_RECURRENT)


def _in_order(graph: GraphProto) -> list[NodeProto]:
    """Return the nodes in topological order, so that one pass can follow a chain of thousands of them."""
    return list(graph.node) if is_sorted(graph) else [node for sweep in sweeps(graph.node) for node in sweep]


class _Origins(dict[str, str]):
    """The tensor that each one is, but for nodes of some types, which only pass their first input on."""

    def __init__(self, nodes: Sequence[NodeProto], through: Sequence[str]) -> None:
        for node in nodes:
            if node.op_type in through:
                self.update(dict.fromkeys(node.output, self[node.input[0]]))

    def __missing__(self, name: str) -> str:
        return name


def _continuing(graph: GraphProto, inputs: Mapping[str, ValueInfoProto]) -> set[str]:
    """Return the outputs that continue an input: a cache that has grown, or a recurrent layer's last state."""
    nodes, passing = _in_order(graph), (*_MOVES, "Cast", "Slice", "Gather", "Split")
    moved, passed = _Origins(nodes, _MOVES), _Origins(nodes, passing)
    sources, too_long = set[str](), set[str]()

    def continues(name: str) -> bool:
        return passed[name] in sources and moved[name] not in too_long

    for node in nodes:
        if node.op_type in _RECURRENT and passed[walk.operand(node, 5)] in inputs:
            sources.update(filter(None, node.output[1:]))
        elif node.op_type == "Concat" and (moved[first := node.input[0]] in inputs or continues(first)):
            sources.add(node.output[0])
            dims = dims_of(inputs[first].type) if first in inputs else None
            if dims and isinstance(dims[walk.attribute(node, "axis", 1)], int):
                too_long.add(node.output[0])  # To be fed back without a cut.
    return {value.name for value in graph.output if continues(value.name)}


def _stem(name: str) -> str:
    return _STEP_WORDS.sub("", name.lower())


def state_outputs(graph: GraphProto) -> list[str]:
    """Return the outputs that an application feeds back as inputs, such as a decoder's cache."""
    defaults = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in defaults}
    stems = {_stem(name) for name in inputs if _STATE_WORDS.search(_stem(name)) or "past" in name.lower()} - {""}
    continuing, has_past = _continuing(graph, inputs), any("past" in name.lower() for name in inputs)
    return [
        name
        for name in (value.name for value in graph.output)
        if CACHE_NAMES.match(name)
        or (has_past and re.match("presents?(?![a-z])", name.lower()))
        or _stem(name) in stems
        or name in continuing
    ]


def state_inputs(graph: GraphProto, state: Sequence[str]) -> dict[str, str]:
    """Return the input that takes each state, found by name or by type. It is empty unless each state has one."""
    types = {value.name: value.type for value in (*graph.input, *graph.output)}
    inputs = [value.name for value in graph.input]
    by_stem = {_stem(name): name for name in inputs}

    def taker(name: str) -> str:
        alike = (each for each in inputs if types[each] == types[name])
        return by_stem.get(_stem(name)) or ("" if (first := next(alike, "")) and next(alike, "") else first)

    found = {name: taker(name) for name in state}
    return found if len(set(found.values()) - {""}) == len(state) else {}


def embedding_outputs(graph: GraphProto) -> set[str]:
    """Return the outputs that are embeddings: by their names, or as a normalization is their last layer."""
    nodes, constants, normalized = _in_order(graph), constant_names(graph), set[str]()
    unguarded = _Origins(nodes, ("Clip", "Expand", "Max", "Add"))
    lengths = {node.output[0] for node in nodes if node.op_type in ("Sqrt", "ReduceL2")}
    for node in (node for node in nodes if node.op_type not in _DECIDING):
        by_length = node.op_type == "Div" and unguarded[node.input[1]] in lengths
        source = next((name for name in node.input if name not in constants), "")
        if by_length or _NORMALIZING.fullmatch(node.op_type) or source in normalized:
            normalized.update(filter(None, node.output))
    names = (value.name for value in graph.output if not _CLASS_NAMES.search(value.name))
    return {name for name in names if _EMBEDDING_NAMES.search(name) or name in normalized}


def choose_outputs(graph: GraphProto, wanted: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """Return the outputs that a target judges, and those that are only state."""
    names = dict.fromkeys(value.name for value in graph.output)
    if wanted:
        wanted = [wanted] if isinstance(wanted, str) else wanted
        if unknown := [name for name in wanted if name not in names]:
            raise OrtQuantError(
                f"The model has no output {unknown[0]!r}. Choose among {listing([repr(name) for name in names], 10)}."
            )
        return list(dict.fromkeys(wanted)), []
    state = state_outputs(graph)
    if len(state) in (0, len(names)):
        return list(names), []
    judged = names.keys() - state
    return [name for name in names if name in judged], state


def joined_parts(graph: GraphProto, names: Sequence[str]) -> dict[str, list[str]]:
    """Return, for each float output that Concat nodes put together, the tensors that they join."""
    parts: dict[str, list[str]] = {}
    constants = constant_names(graph) | {""}
    for node in _in_order(graph):
        if walk.is_op(node, "Concat"):
            joined = dict.fromkeys(part for name in node.input for part in parts.get(name, [name]))
            parts[node.output[0]] = list(joined)[: _MOST_PARTS + 1]
        elif node.op_type in (*_KEEPING_PARTS, *_ELEMENTWISE) and node.input[0] in parts:
            if node.op_type in _ELEMENTWISE and not constants.issuperset(node.input[1:]):
                continue
            parts[node.output[0]] = parts[node.input[0]]
    floats = {value.name for value in graph.output if value.type.tensor_type.elem_type in FLOAT_TYPES}
    return {name: parts[name] for name in names if name in floats and 1 < len(parts.get(name, ())) <= _MOST_PARTS}


def part_numbers(parts: Mapping[str, Sequence[str]]) -> dict[str, int]:
    return {part: number for number, part in enumerate(dict.fromkeys(chain(*parts.values())))}


def with_part_maps(model: ModelProto, parts: Mapping[str, Sequence[str]]) -> tuple[ModelProto, dict[str, str]]:
    """Return a copy with one more output for each joined one, and their names. It numbers each element's part.

    The numbers go through copies of the nodes that join and move the parts, so any layout and any shape is followed.
    """
    model = copy_of(model)
    graph, names, numbers = model.graph, Names.of_values(model.graph), part_numbers(parts)
    maps, joining = {name: names.fresh(f"{name}_part") for name in parts}, []
    for node in reversed(_in_order(graph)):
        if (name := next(iter(node.output), "")) in maps and name not in numbers:
            sources = node.input[: None if node.op_type == "Concat" else 1]
            maps.update({source: names.fresh(f"{source}_part") for source in sources if source not in maps})
            inputs = [maps[source] for source in sources]
            if node.op_type in _ELEMENTWISE:  # The constant may broadcast it.
                shape = names.fresh(maps[name])
                joining.append(helper.make_node("Expand", [*inputs, shape], [maps[name]]))
                joining.append(helper.make_node("Shape", [name], [shape]))
            elif node.op_type.startswith("Cast"):
                joining.append(helper.make_node("Identity", inputs, [maps[name]]))
            else:
                joining.append(helper.make_node(node.op_type, inputs + node.input[len(inputs) :], [maps[name]]))
                joining[-1].attribute.extend(node.attribute)
    for name, value in numbers.items():
        shape, zeros, number = (names.fresh(maps[name]) for _ in range(3))
        graph.initializer.append(helper.make_tensor(number, TensorProto.FLOAT, [], [value]))
        graph.node.append(helper.make_node("Shape", [name], [shape]))
        graph.node.append(helper.make_node("ConstantOfShape", [shape], [zeros]))
        graph.node.append(helper.make_node("Add", [zeros, number], [maps[name]]))
    graph.node.extend(reversed(joining))
    expose(graph, (maps[name] for name in parts))
    return model, {name: maps[name] for name in parts}


def head_nodes(graph: GraphProto, joined: Sequence[str]) -> list[NodeProto]:
    """Return the nodes between the last layers with weights and these outputs."""
    producers = {name: node for node in graph.node for name in node.output if name}
    pending, found = list(joined), {}
    while pending:
        node = producers.get(pending.pop())
        if node and id(node) not in found and node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Shape"):
            found[id(node)] = node
            pending += node.input
    return list(found.values())


_KEEPING_AXES = {
    *("Identity", "Cast", "CastLike", "Dropout", "Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min", "Where"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Relu", "LeakyRelu", "PRelu", "Softplus", "Clip", "Exp", "Log"),
    *("Resize", "Upsample", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "BatchNormalization"),
}
_CHANGING_SIZES = ("Concat", "Slice", "Split", "Pad")
_CHANGING_AXES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


class Channels(NamedTuple):
    """Where the last layer's channels are in a tensor, and how many they are, as far as the graph shows that."""

    axis: int | None = None
    size: int | None = None


def _after(node: NodeProto, before: Channels, weight: list[int]) -> Channels:
    if node.op_type in ("Softmax", "LogSoftmax"):
        return Channels(walk.attribute(node, "axis", -1))
    if node.op_type == "Conv":
        return Channels(1, weight[0] if weight else None)
    if node.op_type == "ConvTranspose":
        return Channels(1, weight[1] * walk.attribute(node, "group", 1) if weight else None)
    if node.op_type in ("MatMul", "Gemm") and len(weight) > 1:
        return Channels(-1, weight[0 if walk.attribute(node, "transB", 0) else -1])
    if node.op_type == "Transpose" and before.axis is not None and (order := walk.attribute(node, "perm")):
        return before._replace(axis=order.index(before.axis % len(order)))
    if node.op_type in (*_CHANGING_AXES, "Transpose"):
        return before._replace(axis=None)
    if node.op_type in _CHANGING_SIZES:
        return Channels(before.axis)
    return before if node.op_type in _KEEPING_AXES else Channels()


def output_channels(graph: GraphProto) -> dict[str, Channels]:
    known, found = constants(graph), dict[str, Channels]()
    for node in _in_order(graph):
        before = next((found[name] for name in node.input if name in found), Channels())
        weight = list(getattr(known.get(walk.operand(node, 1)), "dims", ()))
        if (after := _after(node, before, weight)) != Channels():
            found.update(dict.fromkeys(filter(None, node.output), after))
    return {value.name: found.get(value.name, Channels()) for value in graph.output}


def class_axis(shape: tuple[int, ...], channels: Channels) -> int | None:
    """Return the axis that holds an output's classes, or None where each position has only one number."""
    if channels.axis is not None and -len(shape) <= channels.axis < len(shape):
        return channels.axis % len(shape) if shape[channels.axis] > 1 else None
    longer = [axis for axis, size in enumerate(shape) if size > 1 and (axis or len(shape) == 1)]
    if not longer or (channels.size == 1 and len(shape) != 2):  # A row of such numbers may score choices.
        return None
    if fitting := [axis for axis in longer if shape[axis] == channels.size]:
        return fitting[-1]
    if len(shape) < 4 or len(longer) < 2:
        return longer[-1]
    # An image, whose sides are most often equal or else longer than its channels.
    is_first = shape[1] != shape[2] and (shape[-1] == shape[-2] or shape[1] < shape[-1])
    axis = 1 if is_first else len(shape) - 1
    return axis if shape[axis] > 1 else None
