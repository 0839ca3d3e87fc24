"""Tell which parts of a model an edit has changed, for the debug log."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from onnx import ModelProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.order import is_sorted

Snapshot = set[tuple[str, object]]  # How messages name each part, with its state.


def _parts(model: ModelProto) -> Iterator[tuple[str, object]]:
    yield "the IR version", model.ir_version
    yield "the opsets", tuple((entry.domain, entry.version) for entry in model.opset_import)
    for scope in walk.graphs(model.graph):
        yield "the order of the nodes", is_sorted(scope)
        for node in scope.node:
            attributes = (hash(each.SerializeToString()) for each in node.attribute if not each.HasField("g"))
            yield walk.describe(node), (node.domain, node.doc_string, *node.input, *node.output, *attributes)
        for tensor in scope.initializer:
            yield f"initializer {tensor.name!r}", hash(tensor.SerializeToString())
        for name, value in walk.value_infos(scope).items():
            yield f"the type of {name!r}", value.type.SerializeToString()


def snapshot(model: ModelProto) -> Snapshot:
    return set(_parts(model))


def differences(before: Snapshot, after: Snapshot) -> list[str]:
    return sorted({name for name, _ in before ^ after})


def observe_model(model: ModelProto, *_: Any) -> Callable[[Any], list[str]]:
    """For a step that edits this model, or returns another."""
    before = snapshot(model)
    return lambda result: differences(before, snapshot(result if isinstance(result, ModelProto) else model))
