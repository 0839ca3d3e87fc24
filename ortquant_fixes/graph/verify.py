"""Check a model with onnx's checker, without its weights."""

from __future__ import annotations

import onnx
from onnx import ModelProto

from ortquant_fixes.errors import one_line
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import is_external, outline, point_at


def stubbed(model: ModelProto) -> ModelProto:
    """A small copy that the checker accepts: it does not look for a data file whose name starts with `#`."""
    light = outline(model, location="#")
    for tensor, _ in walk.tensors(light, nested_only=True):
        if is_external(tensor):
            point_at(tensor, "#", 0, 0)
    return light


def structure_fault(light: ModelProto) -> str | None:
    """What the checker holds against a `stubbed` model. Its messages name the node."""
    try:
        onnx.checker.check_model(light)
    except onnx.checker.ValidationError as error:
        return one_line(error)
    return None


def type_fault(light: ModelProto) -> str | None:
    """An operator of a `stubbed` model whose types or shapes do not fit."""
    try:
        onnx.shape_inference.infer_shapes(light, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, ValueError) as error:
        return one_line(error)
    return None


def new_fault(before: ModelProto, after: ModelProto) -> str | None:
    """A fault of `after` of a kind that `before` is free of. `after` must be `stubbed` already."""
    for check in (structure_fault, type_fault):
        if (fault := check(after)) and not check(stubbed(before)):
            return fault
    return None
