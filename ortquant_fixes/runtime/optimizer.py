"""onnxruntime's basic graph optimizations, on a model whose weights are on disk."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import Weights, byte_size, is_external, point_at, reference, set_explicit_location
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.storage.saving import MOST_FILE_BYTES


def run_optimizer(staged: Path, weights: Weights, external: bool, level: Any = sessions.BASIC) -> ModelProto:
    """The graph as onnxruntime writes it after its optimizations."""
    settings, target = sessions.options_for_loading(level), weights.new_path()
    settings.optimized_model_filepath = str(target)
    if external:
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", f"{target.name}.data"
        )
    sessions.open_session(staged, settings)
    return onnx.load(target, load_external_data=False)


def optimized(model: ModelProto, weights: Weights) -> ModelProto:
    """Return a new model. Raises whatever onnxruntime raises."""
    staged = weights.stage(model)
    try:
        result = run_optimizer(staged, weights, external=False)
    except Exception:
        if sum(byte_size(tensor) for tensor, _ in walk.tensors(model) if is_external(tensor)) < MOST_FILE_BYTES // 4:
            raise
        # The optimizer writes the weights that it folds inline, where they may have passed the limit of 2 GB.
        result = run_optimizer(staged, weights, external=True)
        for tensor, _ in walk.tensors(result):
            if is_external(tensor):
                where = reference(tensor)
                point_at(tensor, where["location"], int(where.get("offset", 0)), byte_size(tensor))
        weights.settle(result)
    if release_is(">=1.23"):
        # Upstream hands the optimizer inline weights, and these releases write those without `data_location`.
        for tensor in result.graph.initializer:
            if is_external(tensor):
                set_explicit_location(tensor, False)
    return weights.set_aside(result)
