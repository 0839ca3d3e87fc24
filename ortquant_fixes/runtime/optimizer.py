"""onnxruntime's basic graph optimizations, on a model whose weights are on disk."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import Weights, byte_size, is_external, point_at, reference, set_explicit_location
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.runtime.server import Settings
from ortquant_fixes.storage.saving import MOST_FILE_BYTES


def _saving_to(target: Path, level: int, external: bool) -> Settings:
    settings = sessions.for_loading(level, threads=0)
    data_file = {"session.optimized_model_external_initializers_file_name": f"{target.name}.data"} if external else {}
    attributes = {**settings.attributes, "optimized_model_filepath": os.path.abspath(target)}
    return replace(settings, config={**settings.config, **data_file}, attributes=attributes)


def _run_optimizer(staged: Path, weights: Weights, external: bool) -> ModelProto:
    """Run it in this process, as upstream does: it writes an import for each domain that the program has registered."""
    options = _saving_to(target := weights.new_path(), sessions.BASIC, external).session_options()
    sessions.load_libraries(options)
    sessions.open_in_process(staged, options)
    return onnx.load(target, load_external_data=False)


def fused_graph(staged: Path, weights: Weights) -> GraphProto:
    """Return the graph that a session runs once it has fused Q/DQ nodes into integer kernels, without its weights."""
    sessions.Session(staged, _saving_to(target := weights.new_path(), sessions.EXTENDED, external=True))
    target.with_name(f"{target.name}.data").unlink(missing_ok=True)
    return onnx.load(target, load_external_data=False).graph


def optimized(model: ModelProto, weights: Weights) -> ModelProto:
    """Return a new model. Raises whatever onnxruntime raises."""
    staged = weights.stage(model)
    try:
        result = _run_optimizer(staged, weights, external=False)
    except Exception:
        if sum(byte_size(tensor) for tensor, _ in walk.tensors(model) if is_external(tensor)) < MOST_FILE_BYTES // 4:
            raise
        # The optimizer writes the weights that it folds inline, where they may have passed the limit of 2 GB.
        result = _run_optimizer(staged, weights, external=True)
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
