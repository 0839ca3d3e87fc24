"""Read off a model's graph what its outputs are: state, embeddings, or several results joined into one tensor."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.errors import OrtQuantError, listing
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.types import FLOAT_TYPES, dims_of

_MOVES = ("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten")
_RECURRENT = ("LSTM", "GRU", "RNN")
_MOST_PARTS = 32
# `present.0.key` goes back in as `past_key_values.0.key`, `stateN` as `state`, and `h_out` as `h_in`.
_STEP_WORDS = re.compile(r"past_key_values|present|past|new|next|prev|updated|output|input|out|in|[\W_]|[n0]$")
_STATE_WORDS = re.compile(r"state|cache|past|memory|hidden|context|kv|^[hc]\d*$")
_EMBEDDING_NAMES = re.compile(r"hidden_state|embed|pooler|feature", re.IGNORECASE)
_CLASS_NAMES = re.compile(r"logit|prob|score|class", re.IGNORECASE)
_NORMALIZING = re.compile(r".*(Layer|RMS|Lp)Normalization")
_DECIDING = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Softmax", "LogSoftmax", "Sigmoid", *_RECURRENT)


class _Graph:
    def __init__(self, graph: GraphProto) -> None:
        self.producers = {name: node for node in graph.node for name in node.output if name}
        self.constants = constant_names(graph)
        self.inputs = {value.name: value for value in graph.input if value.name not in self.constants}

    def origin(self, name: str, through: Sequence[str] = _MOVES) -> str:
        """The tensor that `name` is, but for nodes that only pass their first input on."""
        while name in self.producers and self.producers[name].op_type in through:
            name = self.producers[name].input[0]
        return name

    def ancestors(self, name: str) -> Iterator[NodeProto]:
        """Back along each node's first input that is no constant."""
        while node := self.producers.get(name):
            yield node
            name = next((source for source in node.input if source not in self.constants), "")

    def continues_an_input(self, name: str) -> bool:
        """Whether it is an input that has grown, as a cache does, or the last state of a layer that an input began."""
        passing = (*_MOVES, "Cast", "Slice", "Gather", "Split")
        source = self.origin(name, passing)
        node = self.producers.get(source)
        if node is None:
            return False
        if node.op_type in _RECURRENT and source != node.output[0]:
            return self.origin(walk.operand(node, 5), passing) in self.inputs
        if node.op_type != "Concat":
            return False
        first = node.input[0]
        dims = dims_of(self.inputs[first].type) if first in self.inputs else None
        if dims and isinstance(dims[walk.attribute(node, "axis")], int) and source == self.origin(name):
            return False  # Longer than the input can be.
        return self.origin(first) in self.inputs or self.continues_an_input(first)


def _stem(name: str) -> str:
    return _STEP_WORDS.sub("", name.lower())


def state_outputs(graph: GraphProto) -> list[str]:
    """The outputs that an application feeds back as inputs, such as a decoder's cache."""
    view = _Graph(graph)
    stems = {_stem(name) for name in view.inputs if _STATE_WORDS.search(_stem(name)) or "past" in name.lower()}
    return [
        name
        for name in (value.name for value in graph.output)
        if name.lower().startswith("present") or _stem(name) in stems - {""} or view.continues_an_input(name)
    ]


def embedding_outputs(graph: GraphProto) -> set[str]:
    """By their names, or as they come from a normalization with no layer after it."""
    view = _Graph(graph)

    def is_normalized(name: str) -> bool:
        for node in view.ancestors(name):
            if node.op_type in _DECIDING:
                return False
            divisor = view.origin(node.input[1], ("Clip", "Expand", "Max", "Add")) if node.op_type == "Div" else ""
            by_length = divisor in view.producers and view.producers[divisor].op_type in ("Sqrt", "ReduceL2")
            if by_length or _NORMALIZING.fullmatch(node.op_type):
                return True
        return False

    names = (value.name for value in graph.output if not _CLASS_NAMES.search(value.name))
    return {name for name in names if _EMBEDDING_NAMES.search(name) or is_normalized(name)}


def choose_outputs(graph: GraphProto, wanted: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The outputs to judge, and a note on those that are left out."""
    names = [value.name for value in graph.output]
    if wanted:
        wanted = [wanted] if isinstance(wanted, str) else wanted
        if unknown := [name for name in wanted if name not in names]:
            raise OrtQuantError(
                f"The model has no output {unknown[0]!r}. Choose among {listing([repr(name) for name in names], 10)}."
            )
        return list(dict.fromkeys(wanted)), []
    state = state_outputs(graph)
    if len(state) in (0, len(names)):
        return names, []
    note = f"Not judged, as state that is fed back as input: {listing(state, 3)}. --outputs chooses otherwise."
    return [name for name in names if name not in state], [note]


def _parts(view: _Graph, name: str) -> list[str]:
    node = view.producers.get(view.origin(name))
    if node is None or not walk.is_op(node, "Concat"):
        return [name]
    return list(dict.fromkeys(part for source in dict.fromkeys(node.input) for part in _parts(view, source)))


def joined_parts(graph: GraphProto, names: Sequence[str]) -> dict[str, list[str]]:
    """For each float output that Concat nodes put together, the tensors that they join."""
    view = _Graph(graph)
    floats = {value.name for value in graph.output if value.type.tensor_type.elem_type in FLOAT_TYPES}
    found = {name: _parts(view, name) for name in names if name in floats}
    return {name: parts for name, parts in found.items() if 1 < len(parts) <= _MOST_PARTS}


def with_part_maps(model: ModelProto, parts: dict[str, list[str]]) -> tuple[ModelProto, dict[str, str]]:
    """A copy with one more output for each joined one, which holds the number of the part that each element is from.

    The numbers go through copies of the nodes that join and move the parts, so any layout and any shape is followed.
    """
    model = copy_of(model)
    view, names, graph = _Graph(model.graph), Names.of_values(model.graph), model.graph
    maps = {}

    def numbered(name: str, leaves: list[str]) -> str:
        result = names.fresh(f"{name}_part")
        if name in leaves:
            shape, zeros, number = (names.fresh(result) for _ in range(3))
            graph.initializer.append(helper.make_tensor(number, TensorProto.FLOAT, [], [leaves.index(name)]))
            graph.node.append(helper.make_node("Shape", [name], [shape]))
            graph.node.append(helper.make_node("ConstantOfShape", [shape], [zeros]))
            graph.node.append(helper.make_node("Add", [zeros, number], [result]))
            return result
        node = copy_of(view.producers[name])
        for place in range(len(node.input) if node.op_type == "Concat" else 1):
            node.input[place] = numbered(node.input[place], leaves)
        node.name, node.output[0] = "", result
        graph.node.append(node)
        return result

    for name, leaves in parts.items():
        maps[name] = numbered(name, leaves)
        graph.output.append(helper.make_tensor_value_info(maps[name], TensorProto.FLOAT, None))
    return model, maps


def head_nodes(graph: GraphProto, joined: Sequence[str]) -> list[NodeProto]:
    """The nodes between the last weighted layers and these outputs."""
    view, pending, found = _Graph(graph), list(joined), {}
    while pending:
        node = view.producers.get(pending.pop())
        if node and id(node) not in found and node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Shape"):
            found[id(node)] = node
            pending += node.input
    return list(found.values())
