"""Follow tensors through a sorted list of nodes, in one pass. Names must be unique among those nodes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from onnx import NodeProto

from ortquant_fixes.graph import walk

# These give the values of their first input, in another place or type.
MOVERS = frozenset(
    {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Expand", "Tile"}
)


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
