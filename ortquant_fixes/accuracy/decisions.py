"""Find the tensors by which a changed model can be compared with its original, value by value.

A near tie can flip an index, an order or a length in a sound model, and a random operator differs in every run. So such
a tensor is "pinned": the changed model is given the original's value of it. What follows it can then be compared, and
so can the float tensors that decide it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.graph.exposing import expose
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.qdq import HEAVY, Pairs
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import to_array

RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")
_SELECTIONS = ("TopK", "NonMaxSuppression", "NonZero")
_ROUNDINGS = ("ArgMax", "ArgMin", "Ceil", "Floor", "Round")
_VALUES_ONLY = dataflow.AllBut({"Shape", "Size"})
# A node's input, by the node's last output and the input's position. Quantization renames only float tensors.
Operand = tuple[str, int]


class Comparable(NamedTuple):
    outputs: list[str]  # The float outputs of the graph.
    deciding: dict[Operand, str]  # The float tensors that decide the other outputs, and the pinned tensors.
    pinned: dict[str, int]  # With their element types.


def _cannot_be_pinned(node: NodeProto, graph: GraphProto) -> bool:
    if node.op_type == "Dropout" and walk.operand(node, 2):
        is_training = Pairs(graph).constants.get(node.input[2])
        return is_training is not None and bool(to_array(is_training).any())
    inner = (each for subgraph in walk.subgraphs(node) for each in walk.nodes(subgraph))
    return node.op_type == "Unique" or any(each.op_type in (*RANDOM, *_SELECTIONS) for each in inner)


def _to_pin(nodes: list[NodeProto], types: Mapping[str, int]) -> Iterator[str]:
    layers = (node.output[0] for node in nodes if node.op_type in HEAVY)
    has_roundings = any(node.op_type in (*_ROUNDINGS, "Cast") for node in nodes)
    after_layers = dataflow.downstream(nodes, layers, _VALUES_ONLY) if has_roundings else set()
    for node in nodes:
        if node.op_type in (*RANDOM, *_SELECTIONS):
            yield node.output[-1]
        elif node.op_type == "Compress":
            yield node.input[1]
        elif node.op_type in (*_ROUNDINGS, "Cast") and node.input[0] in after_layers:
            to_integers = types.get(node.input[0]) in FLOAT_TYPES and types.get(node.output[0]) not in FLOAT_TYPES
            if to_integers or node.op_type != "Cast":
                yield node.output[0]


def comparable_tensors(graph: GraphProto) -> Comparable:
    """Return what to compare and what to pin. The graph's nodes must be sorted, and its tensors typed."""
    types = {name: value.type.tensor_type.elem_type for name, value in walk.value_infos(graph).items()}  # 0: no tensor.
    nodes, outputs = list(graph.node), [value.name for value in graph.output]
    # Shape inference can give up before these nodes, whose type is always the same.
    types |= {node.output[-1]: TensorProto.INT64 for node in nodes if node.op_type in _SELECTIONS}
    unpinnable = (name for node in nodes if _cannot_be_pinned(node, graph) for name in node.output)
    unsteady = dataflow.downstream(nodes, unpinnable, dataflow.AllBut())
    floats = [name for name in outputs if types[name] in FLOAT_TYPES and name not in unsteady]
    candidates = list(_to_pin(nodes, types))
    if not candidates and floats == outputs:
        return Comparable(floats, {}, {})
    constants, read = constant_names(graph), {name for node in nodes for name in walk.reads(node)}
    drawn = {node.output[0] for node in nodes if node.op_type in RANDOM}
    constants -= dataflow.downstream(nodes, drawn, dataflow.AllBut())
    computed = read - constants - walk.given_names(graph) - set(floats) - unsteady
    pinned = {name: types[name] for name in candidates if name in computed and types.get(name)}
    behind = dataflow.upstream(nodes, {*outputs, *pinned}.difference(floats), _VALUES_ONLY)

    def decides(node: NodeProto) -> bool:
        last = node.output[-1]
        is_discrete = (last in types and types[last] not in FLOAT_TYPES) or last in pinned
        is_shaped_like = node.op_type.endswith("Like")
        return (
            is_discrete and node.op_type in _VALUES_ONLY and not is_shaped_like and not behind.isdisjoint(node.output)
        )

    deciding = {
        (node.output[-1], slot): name
        for node in filter(decides, nodes)
        for slot, name in enumerate(node.input)
        if types.get(name) in FLOAT_TYPES and name not in unsteady and name not in constants
    }
    return Comparable(floats, deciding, pinned)


def pin(graph: GraphProto, pinned: Mapping[str, int]) -> dict[str, str]:
    """Make the readers of these tensors read new inputs of the graph instead. Return each input's name by tensor."""
    names, defined = Names.of_values(graph), walk.defined_names(graph)
    inputs = {name: names.fresh(f"{name}_pinned") for name in pinned if name in defined}
    for node in walk.nodes(graph):
        node.input[:] = [inputs.get(name, name) for name in node.input]
    graph.input.extend(helper.make_tensor_value_info(new, pinned[name], None) for name, new in inputs.items())
    expose(graph, inputs)  # Their nodes must still run, as they may fail.
    return inputs
