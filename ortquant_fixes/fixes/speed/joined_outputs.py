"""onnxruntime scans all of a graph's outputs for each value that it computes, so thousands of them become a few."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import ModelProto, ValueInfoProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names

_FEW_OUTPUTS = 2048
_SEQUENCE_OPSET = 11


class _JoinedSession:
    def __init__(self, session: Any, parts: dict[str, list[str]]) -> None:
        self.session, self.parts = session, parts

    def run(self, outputs: Sequence[str], feed: Any) -> list[Any]:
        found: dict[str, Any] = {}
        for names, values in zip(self.parts.values(), self.session.run(list(self.parts), feed), strict=True):
            found.update(zip(names, values, strict=True))
        return [found[name] for name in outputs]


def session_for(
    model: ModelProto, own_outputs: int, wanted: Mapping[str, int], open_session: Callable[[ModelProto], Any]
) -> Any:
    """A session whose `run` gives the wanted tensors, which come with their element types. The model is not edited."""
    graph = (model := copy_of(model)).graph
    del graph.output[own_outputs:]
    if len(wanted) <= _FEW_OUTPUTS or (walk.default_opset(model) or 0) < _SEQUENCE_OPSET:
        present = {value.name for value in graph.output}
        graph.output.extend(ValueInfoProto(name=name) for name in wanted if name not in present)
        return open_session(model)
    names, parts = Names.of_values(graph), {}
    for element in sorted(set(wanted.values())):
        parts[joined := names.fresh("calibration_values")] = [name for name, kind in wanted.items() if kind == element]
        graph.node.append(helper.make_node("SequenceConstruct", parts[joined], [joined]))
        graph.output.add(name=joined)
    return _JoinedSession(open_session(model), parts)
