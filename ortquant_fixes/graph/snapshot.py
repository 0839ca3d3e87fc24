"""Describe a model, and what an edit has changed in it, for messages and the debug log."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.order import is_sorted
from ortquant_fixes.graph.types import is_ranked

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
    """Take a snapshot of the model, and return a function that names what a step has changed since.

    That function gets the step's result, which it uses if the step returned a new model.
    """
    before = snapshot(model)
    return lambda result: differences(before, snapshot(result if isinstance(result, ModelProto) else model))


def summarize(path: Path) -> str:
    """Describe a model file in one line: its nodes, its opset, and how many tensors have shapes."""
    model = onnx.load(path, load_external_data=False)
    ranked = {name for name, value in walk.value_infos(model.graph).items() if is_ranked(value.type)}
    made = {name for node in model.graph.node for name in node.output if name}
    shapes = f"shapes for {len(made & ranked)} of {len(made)} tensors"
    return f"{len(model.graph.node)} nodes, opset {walk.default_opset(model)}, {shapes}"


def is_preprocessed(model: onnx.ModelProto) -> bool:
    """Return whether `quant_pre_process` or a quantizer wrote the model, so that preprocessing has no more to give."""
    is_marked = any(entry.key == "onnx.quant.pre_process" for entry in model.metadata_props)
    return is_marked or model.producer_name == "onnx.quantize"
