"""Read a model without its large external weights, or say what is wrong with its files."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath

import onnx
from onnx import ModelProto, TensorProto

from ortquant_fixes.errors import MissingFileError, OrtQuantError, one_line
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.order import require_wired
from ortquant_fixes.graph.weights import Weights, byte_size, is_external, reference
from ortquant_fixes.storage.limits import MOST_SUBGRAPH_DEPTH, require_within_limits

ModelSource = str | os.PathLike[str] | ModelProto
_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the data itself. Run `git lfs pull`, or download the file itself."


def label(source: ModelSource) -> str:
    return "The given ModelProto" if isinstance(source, ModelProto) else f"'{os.fspath(source)}'"


def _head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(len(_LFS_POINTER))


def _parse(path: Path) -> ModelProto:
    if path.is_dir():
        raise OrtQuantError(f"{label(path)} is a folder (directory). Give the path of the .onnx file.")
    if not path.exists():
        raise MissingFileError(f"{label(path)} does not exist: no such file was found. Check the path.")
    head = _head(path)
    if not head:
        raise OrtQuantError(f"{label(path)} is empty. Export or download the model again.")
    if head == _LFS_POINTER:
        raise OrtQuantError(f"{label(path)} {_LFS_ADVICE}")
    if head[4:8] == b"ORTM":
        raise OrtQuantError(f"{label(path)} is in the ORT format (.ort). Use the .onnx file that it was made from.")
    try:
        return onnx.load(path, load_external_data=False)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Each of onnx's formats has its own.
        raise OrtQuantError(
            f"{label(path)} is truncated, corrupt or not an ONNX model, or nests subgraphs past the limit of "
            f"{MOST_SUBGRAPH_DEPTH} levels ({one_line(error)}). Export or download it again."
        ) from error


def _adopt(tensor: TensorProto, model_path: Path, weights: Weights) -> None:
    where = reference(tensor)
    location = where.get("location", "")
    subject = f"'{location}', the external data of {tensor.name!r} in {label(model_path)},"
    # Judged by the name alone: a symbolic link inside the folder is the user's own, as in the Hugging Face cache.
    if PureWindowsPath(location).anchor or ".." in PureWindowsPath(os.path.normpath(location)).parts:
        raise OrtQuantError(f"{subject} lies outside the model's folder. Save the model with its data beside it.")
    file = model_path.parent / location
    if not file.is_file():
        raise MissingFileError(f"{subject} is missing. Put it beside the model.")
    needed = byte_size(tensor)
    offset, length = where.get("offset", "0"), where.get("length", str(needed))
    if not (offset.isdecimal() and length.isdecimal()) or 0 < int(length) < needed:
        raise OrtQuantError(f"{subject} has a wrong offset or length. Export the model again.")
    size = file.stat().st_size
    if size < 1024 and _head(file) == _LFS_POINTER:
        raise OrtQuantError(f"{subject} {_LFS_ADVICE}")
    if int(offset) + needed > size:
        raise OrtQuantError(
            f"{subject} is too short (truncated): {size} bytes, of at least {int(offset) + needed}. Copy it again."
        )
    weights.adopt(tensor, file.resolve(), int(offset), needed)


def _require_model(model: ModelProto, source: ModelSource) -> None:
    if not model.HasField("graph") or not model.opset_import:
        raise OrtQuantError(
            f"{label(source)} has no graph or no opset: it is truncated or not an ONNX model. Export it again."
        )
    try:
        require_within_limits(model)
        require_wired(model.graph)
    except OrtQuantError as error:
        raise OrtQuantError(f"{label(source)} cannot be used. {error}") from None


def read(path: Path, weights: Weights) -> ModelProto:
    """Like `load`, but checks only the files and not the graph, which may be a subgraph that reads outer values."""
    model = _parse(path)
    for tensor, _ in walk.tensors(model):
        if is_external(tensor):
            _adopt(tensor, path, weights)
    weights.settle(model)
    return model


def load(source: ModelSource, weights: Weights) -> ModelProto:
    """Return a model whose external tensors refer to `weights`. A given ModelProto comes back as it is."""
    if isinstance(source, ModelProto):
        _require_model(source, source)
        absent = next((tensor for tensor, _ in walk.tensors(source) if is_external(tensor)), None)
        if absent is not None:
            raise OrtQuantError(
                f"{label(source)} lacks the external data of {absent.name!r}. Pass the model's path, or load its data."
            )
        return source
    model = read(Path(source), weights)
    _require_model(model, source)
    return model
