"""Describe a model in one line, and tell what has been done to it."""

from __future__ import annotations

from pathlib import Path

import onnx

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import is_ranked


def summarize(path: Path) -> str:
    model = onnx.load(path, load_external_data=False)
    ranked = {name for name, value in walk.value_infos(model.graph).items() if is_ranked(value.type)}
    made = {name for node in model.graph.node for name in node.output if name}
    shapes = f"shapes for {len(made & ranked)} of {len(made)} tensors"
    return f"{len(model.graph.node)} nodes, opset {walk.default_opset(model)}, {shapes}"


def is_preprocessed(model: onnx.ModelProto) -> bool:
    """Return whether `quant_pre_process` or a quantizer wrote the model, so that preprocessing has no more to give."""
    is_marked = any(entry.key == "onnx.quant.pre_process" for entry in model.metadata_props)
    return is_marked or model.producer_name == "onnx.quantize"
