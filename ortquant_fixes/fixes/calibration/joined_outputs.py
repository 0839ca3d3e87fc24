"""onnxruntime scans all of a graph's outputs for each value that it computes, so thousands of them become one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx import ModelProto, helper

from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names


class JoinedSession:
    """Stands in for the session of a model whose outputs, from position `first` on, hold one element each."""

    def __init__(self, model: ModelProto, first: int, open_session: Callable[[ModelProto], Any]) -> None:
        by_type: dict[int, list[str]] = {}
        for value in model.graph.output[first:]:
            by_type.setdefault(value.type.tensor_type.elem_type, []).append(value.name)
        model, names = copy_of(model), Names.of_values(model.graph)
        del model.graph.output[first:]
        self.parts = {names.fresh("calibration_results"): parts for parts in by_type.values()}
        for joined, parts in self.parts.items():
            model.graph.node.append(helper.make_node("Concat", parts, [joined], axis=0))
            model.graph.output.add(name=joined)
        self.session = open_session(model)

    def run(self, outputs: Sequence[str], feed: Any) -> list[Any]:
        found: dict[str, Any] = {}
        for parts, values in zip(self.parts.values(), self.session.run(list(self.parts), feed), strict=False):
            found.update(zip(parts, values[:, None], strict=True))
        return [found[name] for name in outputs]
