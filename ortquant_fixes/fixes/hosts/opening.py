"""Load the user's model at an entry point, with the same annotations that upstream's loader would add."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
from onnx import ModelProto

from ortquant_fixes.fixes import seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import Weights, set_explicit_location
from ortquant_fixes.storage.loading import ModelSource, load
from ortquant_fixes.storage.saving import reaches_threshold


def open_model(source: ModelSource, store: Weights) -> ModelProto:
    """Return a private copy, whose large weights are in `store`."""
    return store.set_aside(load(source, store))


def is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def source_path(source: ModelSource) -> Path | None:
    return None if isinstance(source, ModelProto) else Path(source)


def annotated(model: ModelProto) -> ModelProto:
    """Return a copy with onnx's inferred shapes and the metadata that records this, as upstream's loader does."""
    result = onnx.shape_inference.infer_shapes(model)
    seams.upstream("quantization.quant_utils").add_infer_metadata(result)
    return result


def mark_as_reloaded(model: ModelProto) -> None:
    """Set `data_location: DEFAULT` on each large initializer, so that the output has the same bytes as upstream's.

    Upstream saves a ModelProto with external data and loads it again, which leaves that field set.
    """
    for tensor, is_initializer in walk.tensors(model):
        if is_initializer and reaches_threshold(tensor, 1024):
            set_explicit_location(tensor, True)


def reloaded(model: ModelProto) -> ModelProto:
    """Return the model that upstream would get by saving this one and loading it again."""
    mark_as_reloaded(result := annotated(model))
    return result
