"""Open a session that returns thousands of tensors, without taking quadratic time.

For each value that it computes, onnxruntime scans all of the graph's outputs. So if there are many, they are packed
into one sequence per element type, and unpacked again after each run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import ModelProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.exposing import expose, expose_in_sequences

_FEW_OUTPUTS = 2048  # Up to this many stay ordinary outputs.
_SEQUENCE_OPSET = 11  # The first with SequenceConstruct.


class _JoinedSession:
    """Runs like a session whose outputs are the tensors in the sequences."""

    def __init__(self, session: Any, sequences: dict[str, list[str]]) -> None:
        self.session = session
        self.sequences = sequences  # For each sequence output, the names of its tensors.

    def run(self, outputs: Sequence[str], feed: Any) -> list[Any]:
        found: dict[str, Any] = {}
        for names, values in zip(self.sequences.values(), self.session.run(list(self.sequences), feed), strict=True):
            found.update(zip(names, values, strict=True))
        return [found[name] for name in outputs]


def session_for(
    model: ModelProto, own_outputs: int, wanted: Mapping[str, int], open_session: Callable[[ModelProto], Any]
) -> Any:
    """A session whose `run` can return the tensors in `wanted`, which maps their names to their element types.

    The session keeps the model's first `own_outputs` outputs. The model is not edited.
    """
    model = copy_of(model)
    del model.graph.output[own_outputs:]
    if len(wanted) <= _FEW_OUTPUTS or (walk.default_opset(model) or 0) < _SEQUENCE_OPSET:
        expose(model.graph, wanted)
        return open_session(model)
    sequences = expose_in_sequences(model.graph, wanted)
    return _JoinedSession(open_session(model), sequences)
