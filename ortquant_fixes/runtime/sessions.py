"""The sessions that this package opens, and the custom operator libraries that they load."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from onnx import ModelProto, NodeProto

from ortquant_fixes.errors import MissingFileError, OrtQuantError, one_line
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_nodes

_LEVELS = onnxruntime.GraphOptimizationLevel
NONE, BASIC, EXTENDED, ALL = (
    _LEVELS.ORT_DISABLE_ALL,
    _LEVELS.ORT_ENABLE_BASIC,
    _LEVELS.ORT_ENABLE_EXTENDED,
    _LEVELS.ORT_ENABLE_ALL,
)
_FATAL_ONLY = 4
_libraries: dict[str, None] = {}  # Used as a set that keeps its order.


def register_custom_ops_library(path: str | os.PathLike[str]) -> None:
    """Load a library of custom operators in every session that preprocessing and calibration open."""
    library = os.path.abspath(path)
    if not os.path.isfile(library):
        raise MissingFileError(f"The custom operator library '{library}' does not exist. Check the path.")
    try:
        onnxruntime.SessionOptions().register_custom_ops_library(library)
    except Exception as error:  # onnxruntime's errors share no base class.
        raise OrtQuantError(f"'{library}' does not load as a custom operator library: {one_line(error)}") from error
    _libraries[library] = None


def registered_libraries() -> list[str]:
    return list(_libraries)


def bare_options(level: Any = NONE) -> Any:
    """Session options with this optimization level, without the custom operator libraries."""
    result = onnxruntime.SessionOptions()
    result.graph_optimization_level = level
    result.log_severity_level = _FATAL_ONLY  # A failure also raises, and we report that in our own words.
    return result


def load_libraries(settings: Any) -> bool:
    """Add the registered libraries to the session options. Return whether there are any."""
    for library in registered_libraries():
        settings.register_custom_ops_library(library)
    return bool(registered_libraries())


def options(level: Any = NONE) -> Any:
    """Session options with this optimization level and the custom operator libraries."""
    result = bare_options(level)
    load_libraries(result)
    return result


def options_for_loading(level: Any = NONE) -> Any:
    """Options for a session that is only opened and never run. It skips the work that prepares for running."""
    result = options(level)
    result.add_session_config_entry("session.disable_prepacking", "1")  # Packing would read every weight.
    # Both plan where in memory each tensor will go, which is slow for large graphs.
    result.enable_mem_pattern = False
    result.enable_mem_reuse = False
    return result


def open_session(
    model: Path | str | bytes, settings: Any, providers: Sequence[Any] | None = ("CPUExecutionProvider",)
) -> Any:
    source = model if isinstance(model, bytes) else os.fspath(model)
    return onnxruntime.InferenceSession(source, sess_options=settings, providers=providers and list(providers))


def load_error(model: Path | bytes, level: Any = NONE) -> Exception | None:
    """Why a session at this optimization level does not load the model, or None if it does."""
    settings = options_for_loading(level)
    settings.intra_op_num_threads = 1
    try:
        open_session(model, settings)
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class.
        return error
    return None


def unregistered_node(model: ModelProto, error: BaseException) -> NodeProto | None:
    """The node that `error` is about, if it says that onnxruntime does not know an operator."""
    nodes = (*walk.nodes(model.graph), *called_nodes(model))
    return next((node for node in nodes if f"{node.domain}:{node.op_type}(-1) is not a reg" in str(error)), None)


def library_advice(node: NodeProto) -> str:
    return (
        f"onnxruntime does not know the operator {node.op_type!r} of domain {node.domain!r} ({walk.describe(node)}). "
        "Name its library with --custom-ops-library PATH or ortquant_fixes.register_custom_ops_library(path)."
    )
