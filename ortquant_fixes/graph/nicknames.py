"""Names that nodes have for a while, for tools that tell nodes apart only by name."""

from __future__ import annotations

import re
from collections import Counter

from onnx import GraphProto, NodeProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Names


class Nicknames:
    def __init__(self, graph: GraphProto) -> None:
        self._counts = Counter(node.name for node in walk.nodes(graph))
        self._stem = Names(name.partition("#")[0] for name in self._counts if "#" in name).fresh("unnamed")
        self._old_names: list[str] = []

    def is_shared(self, node: NodeProto) -> bool:
        return self._counts[node.name] > 1

    def give(self, node: NodeProto) -> str:
        """A name that only this node has. It is renamed if it has none, or another node's."""
        if not node.name or self.is_shared(node):
            self._old_names.append(node.name)
            node.name = f"{self._stem}#{len(self._old_names) - 1}#"
        return str(node.name)

    def take_back(self, graph: GraphProto) -> None:
        """Also from the nodes that a tool has since named after them."""
        for node in walk.nodes(graph) if self._old_names else ():
            if found := re.fullmatch(rf"{self._stem}#(\d+)#(.*)", node.name, re.DOTALL):
                if old := self._old_names[int(found[1])]:
                    node.name = old + found[2]
                else:
                    node.ClearField("name")
