"""Read a model without its large external weights, and refuse one that is damaged or would expand hugely."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, SparseTensorProto, TensorProto, external_data_helper, helper

from ortquant_fixes.errors import MissingFileError, OrtQuantError, one_line
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import FunctionKey, called_key, local_functions
from ortquant_fixes.graph.order import require_wired
from ortquant_fixes.graph.weights import Weights, byte_size, is_external, point_at, reference, scratch

ModelSource = str | os.PathLike[str] | ModelProto
_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the data itself. Run `git lfs pull`, or download the file itself."
_SHARED_BLOB = re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}")
_REPOSITORY_BLOB = re.compile(r"[a-z]+s--[^/]+/blobs/[^/]+")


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


def _owned_path(path: Path) -> Path:
    """Resolve the links of `path`, except the last one if it leads into the Hugging Face cache's shared store.

    That store holds the large files of all repositories. Only the link in a repository's own `blobs` folder tells
    whose file it is, so that link is returned.
    """
    file = Path(os.path.realpath(path))
    if not (_SHARED_BLOB.fullmatch("/".join(file.parts[-3:])) and file.is_file()):
        return file
    hub = file.parents[2]
    if not (hub / "blobs" / ".huggingface-shared-blobs").is_file():
        return file
    while (path := path.parent.resolve() / path.name).is_symlink():
        target = path.parent / path.readlink()
        in_cache = path.relative_to(hub).as_posix() if path.is_relative_to(hub) else ""
        if _REPOSITORY_BLOB.fullmatch(in_cache) and not target.is_symlink():
            return path
        path = target
    return file


def _data_file(location: str, model_path: Path, subject: str) -> Path:
    """Return the file that an external data location names. It must lie in the model's folder.

    A downloaded model could otherwise read any of the user's files.
    """
    advice = "Save the model with its data beside it."
    if PureWindowsPath(location).anchor or ".." in PureWindowsPath(os.path.normpath(location)).parts:
        raise OrtQuantError(f"{subject} lies outside the model's folder. {advice}")
    file = Path(os.path.realpath(model_path.parent / location))
    # In the Hugging Face cache, the model and its data are both links into one other folder.
    folders = model_path.parent.resolve(), _owned_path(model_path).parent
    if not any(map(_owned_path(model_path.parent / location).is_relative_to, folders)):
        raise OrtQuantError(
            f"{subject} is a link to '{file}', outside the model's folder. If that is its data, copy it there."
        )
    if not file.is_file():
        raise MissingFileError(f"{subject} is missing. Put it beside the model.")
    if file.stat().st_nlink > 1 and not _opens_in_onnx(file):
        raise OrtQuantError(
            f"{subject} is a hard link, which onnx refuses, as it may be any file. If it is the model's data, "
            "replace it with a copy."
        )
    return file


def _opens_in_onnx(file: Path) -> bool:
    """Return whether the installed onnx reads data from this file. Newer releases refuse hard links."""
    point_at(first_byte := TensorProto(), file.name, 0, min(file.stat().st_size, 1))
    try:
        external_data_helper.load_external_data_for_tensor(first_byte, str(file.parent))
    except onnx.checker.ValidationError:
        return False
    return True


def _adopt(tensor: TensorProto, model_path: Path, weights: Weights) -> None:
    where = reference(tensor)
    location = where.get("location", "")
    subject = f"'{location}', the external data of {tensor.name!r} in {label(model_path)},"
    file = _data_file(location, model_path, subject)
    needed = byte_size(tensor)
    offset, length = where.get("offset", "0"), where.get("length", str(needed))
    if not (offset.isdecimal() and length.isdecimal()) or 0 < int(length) < needed:
        raise OrtQuantError(f"{subject} has a wrong offset or length. Export the model again.")
    size = file.stat().st_size
    if size < 1024 and _head(file) == _LFS_POINTER:
        raise OrtQuantError(f"{subject} {_LFS_ADVICE}")
    end = int(offset) + max(needed, int(length))
    if end > size:
        raise OrtQuantError(f"{subject} is too short (truncated): {size} bytes, of at least {end}. Copy it again.")
    weights.adopt(tensor, file, int(offset), needed)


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
    """Read a model like `load`, but check only its files. Its graph may be a subgraph that reads outer tensors."""
    model = _parse(path)
    can_stay_on_disk = {id(tensor): tensor for tensor, _ in walk.tensors(model)}
    for tensor in filter(is_external, walk.all_tensors(model)):
        _adopt(tensor, path, weights)
        if id(tensor) not in can_stay_on_disk:
            weights.bring_in(tensor)
    weights.settle(model)
    return model


def load(source: ModelSource, weights: Weights) -> ModelProto:
    """Return a model whose external tensors refer to `weights`. A given ModelProto comes back as it is."""
    if isinstance(source, ModelProto):
        _require_model(source, source)
        absent = next(filter(is_external, walk.all_tensors(source)), None)
        if absent is not None:
            raise OrtQuantError(
                f"{label(source)} lacks the external data of {absent.name!r}. Pass the model's path, or load its data."
            )
        return source
    model = read(Path(source), weights)
    _require_model(model, source)
    return model


def load_with_data(path: str | os.PathLike[str]) -> ModelProto:
    """Return the model with all of its data in memory. Unlike onnx, this follows the Hugging Face cache's links."""
    with scratch() as weights:
        model = load(path, weights)
        weights.bring_all_in(model)
    return model


MOST_SUBGRAPH_DEPTH = 30
MOST_CALL_DEPTH = 64
MOST_INLINED_NODES = 1_000_000
MOST_SPARSE_BYTES = 2**30


class _Size(NamedTuple):
    """The size that a graph or a function would have with its functions inlined and its sparse tensors made dense."""

    nodes: int
    sparse_bytes: int
    depth: int  # Of nested subgraphs.


def _dense_bytes(sparse: SparseTensorProto) -> int:
    return math.prod(sparse.dims) * helper.tensor_dtype_to_np_dtype(sparse.values.data_type).itemsize


def require_within_limits(model: ModelProto) -> None:
    """Raise an error if the model nests too deeply, or if inlining or densifying it would make it huge."""
    functions = local_functions(model)
    measured: dict[FunctionKey, _Size] = {}

    def measure(body: GraphProto | FunctionProto, calls: tuple[FunctionKey, ...], level: int) -> _Size:
        count = depth = 0
        sparse = sum(map(_dense_bytes, getattr(body, "sparse_initializer", ())))
        for node in body.node:
            count += 1
            sparse += sum(_dense_bytes(a.sparse_tensor) for a in node.attribute[:] if a.HasField("sparse_tensor"))
            for graph in walk.subgraphs(node):
                inner = measure(graph, calls, level + 1) if level <= MOST_SUBGRAPH_DEPTH else _Size(0, 0, 0)
                count, sparse, depth = count + inner.nodes, sparse + inner.sparse_bytes, max(depth, inner.depth + 1)
            if functions and (key := called_key(node)) in functions:
                if key in calls or len(calls) >= MOST_CALL_DEPTH:
                    raise OrtQuantError(
                        f"The function {node.op_type!r} calls itself, or is nested past the limit of "
                        f"{MOST_CALL_DEPTH} calls. Export the model without functions."
                    )
                if key not in measured:
                    measured[key] = measure(functions[key], (*calls, key), level)
                inner = measured[key]
                count, sparse, depth = count + inner.nodes, sparse + inner.sparse_bytes, max(depth, inner.depth)
        return _Size(count, sparse, depth)

    count, sparse, depth = measure(model.graph, (), 0)
    if depth > MOST_SUBGRAPH_DEPTH:
        raise OrtQuantError(f"Subgraphs are nested past the limit of {MOST_SUBGRAPH_DEPTH} levels. Flatten them.")
    if measured and count > MOST_INLINED_NODES:
        raise OrtQuantError(
            f"The model's functions expand to {count:,} nodes; the limit is {MOST_INLINED_NODES:,}. Use a Loop."
        )
    if sparse > MOST_SPARSE_BYTES:
        raise OrtQuantError(
            f"The model's sparse constants expand to {sparse:,} bytes; the limit is {MOST_SPARSE_BYTES:,}. "
            "Store them as dense external data."
        )
