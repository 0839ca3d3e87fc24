"""Find the float tensors that show best whether a model still computes what it did."""

from __future__ import annotations

from onnx import GraphProto, NodeProto

from ortquant_fixes.graph import reach, walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.graph.types import FLOAT_TYPES

# The least change to their inputs can give their results another order or length.
_SELECTIONS = ("TopK", "NonMaxSuppression", "NonZero", "Unique", "Compress")
_VALUES_ONLY = reach.AllBut({"Shape", "Size"})
# A node's input, by the node's last output and the input's position. Quantization renames only float tensors.
Operand = tuple[str, int]


def telling_tensors(graph: GraphProto) -> tuple[list[str], dict[Operand, str]]:
    """The outputs that can be compared value by value, and the float tensors that decide the other outputs.

    Those others are classes, indexes and what is selected by them. A near tie can flip them in a sound model.
    """
    types = {name: value.type.tensor_type.elem_type for name, value in walk.value_infos(graph).items()}  # 0: no tensor.
    nodes, constants = list(graph.node), constant_names(graph)
    selected = (name for node in nodes if node.op_type in _SELECTIONS for name in node.output if name not in constants)
    unsteady = reach.downstream(nodes, selected, reach.AllBut())
    outputs = [value.name for value in graph.output]
    steady = [name for name in outputs if types[name] in FLOAT_TYPES and name not in unsteady]
    behind_others = reach.upstream(nodes, set(outputs).difference(steady), _VALUES_ONLY)

    def decides(node: NodeProto) -> bool:
        gives_no_floats = node.output[-1] in types and types[node.output[-1]] not in FLOAT_TYPES
        return gives_no_floats and node.op_type in _VALUES_ONLY and not behind_others.isdisjoint(node.output)

    return steady, {
        (node.output[-1], slot): name
        for node in filter(decides, nodes)
        for slot, name in enumerate(node.input)
        if types.get(name) in FLOAT_TYPES and name not in unsteady and name not in constants
    }
