"""Follow tensors through a sorted list of nodes, in one pass. Names must be unique among those nodes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from onnx import NodeProto

from ortquant_fixes.graph import walk

# These give the values of their first input, in another place or type.
MOVERS = frozenset(
    {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Expand", "Tile"}
)
# These compute each element from a few others, in a way that keeps the size of an error.
ARITHMETIC = MOVERS | {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sum", "Min", "Max", "Clip", "Concat"}
ARITHMETIC |= {"Floor", "Ceil", "Round"}


class AllBut(frozenset[str]):
    """Every operator type but the given ones."""

    def __contains__(self, op_type: object) -> bool:
        return not super().__contains__(op_type)


def downstream(nodes: Sequence[NodeProto], names: Iterable[str], through: Container[str]) -> set[str]:
    """These tensors, and all that nodes of the types `through` compute from them."""
    found = set(names)
    for node in nodes if found else ():
        if node.op_type in through and not found.isdisjoint(walk.reads(node)):
            found.update(node.output)
    return found - {""}


def upstream(nodes: Sequence[NodeProto], names: Iterable[str], through: Container[str]) -> set[str]:
    """These tensors, and all from which nodes of the types `through` compute them."""
    found = set(names) - {""}
    for node in reversed(nodes) if found else ():
        if node.op_type in through and not found.isdisjoint(node.output):
            found.update(walk.reads(node))
    return found


def constants(nodes: Sequence[NodeProto], stored: Iterable[str], also: Container[str] = ()) -> set[str]:
    """The stored tensors, the results of nodes of the types `also`, and all that is computed from those alone."""
    found = set(stored)
    for node in nodes:
        if node.op_type in also or (found.issuperset(walk.reads(node)) and not node.op_type.startswith("Random")):
            found.update(node.output)
    return found
