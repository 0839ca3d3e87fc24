"""A model in one line."""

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
