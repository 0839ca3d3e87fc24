"""A fusion first lists the nodes that it will remove and add. Until it applies those lists, they can be taken back."""

from __future__ import annotations

from typing import Any

from onnx import NodeProto


class Proposal:
    """What a fusion adds to its lists from now on."""

    def __init__(self, fusion: Any) -> None:
        self._fusion, self._old, self._new = fusion, len(fusion.nodes_to_remove), len(fusion.nodes_to_add)

    @property
    def removed(self) -> list[NodeProto]:
        return list(self._fusion.nodes_to_remove[self._old :])

    @property
    def added(self) -> list[NodeProto]:
        return list(self._fusion.nodes_to_add[self._new :])

    def withdraw(self) -> None:
        del self._fusion.nodes_to_remove[self._old :], self._fusion.nodes_to_add[self._new :]
