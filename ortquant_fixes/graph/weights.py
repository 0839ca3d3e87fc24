"""Keep large weights on disk, so that the rest of the work handles a small graph.

A weight that is "set aside" becomes an ordinary ONNX external tensor. It refers either to a file in a scratch folder,
or to the user's own data file, which is then not copied. `Weights` knows these files, and "brings in" a tensor by
reading its data back into the model.
"""

from __future__ import annotations

import atexit
import functools
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of

LARGE_BYTES = 1024
# Shape rules read index tensors, so those stay in the graph up to a far higher size.
_LARGE_INDEX_BYTES = 2**20
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)
# Tensors of subgraphs and attributes are only set aside when they threaten protobuf's limit: not all of
# onnxruntime's optimizers expect them to be external.
_MOST_NESTED_BYTES = 2**30
_PLAIN_FLOATS: dict[int, str] = {TensorProto.FLOAT: "<f4", TensorProto.FLOAT16: "<f2"}
_SPILL = "weights.bin"
# A tensor without `data_location` and one with `data_location: DEFAULT` mean the same, but are saved as different
# bytes. While a tensor is set aside, this entry remembers which it was. "checksum" is the one key that onnx and
# onnxruntime both accept and ignore.
_MARKER_KEY, _EXPLICIT = "checksum", "explicit-default"

_current: ContextVar[Weights | None] = ContextVar("ortquant_fixes.weights", default=None)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def reference(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


@functools.cache
def _bits(element_type: int) -> int:
    name = TensorProto.DataType.Name(element_type)
    # Older onnx releases map the narrow types to wider numpy types.
    narrow = re.search(r"(?:INT|FLOAT)(\d+)", name)
    if narrow:
        return int(narrow[1])
    return 8 * helper.tensor_dtype_to_np_dtype(element_type).itemsize if element_type else 0


def byte_size(tensor: TensorProto) -> int:
    """Return the size of a tensor's raw data, without touching that data."""
    return (math.prod(tensor.dims[:]) * _bits(tensor.data_type) + 7) // 8


def total_bytes(model: ModelProto) -> int:
    """Return about how large the model is once it is saved, with its external data."""
    light = outline(model, "outside")  # Protobuf cannot measure a message of over 2 GB.
    return int(light.ByteSize()) + sum(byte_size(tensor) for tensor, _ in walk.tensors(light) if is_external(tensor))


def is_large(tensor: TensorProto) -> bool:
    if not (tensor.HasField("raw_data") or is_external(tensor)):
        return False
    return byte_size(tensor) >= (_LARGE_INDEX_BYTES if tensor.data_type in _INDEX_TYPES else LARGE_BYTES)


def set_explicit_location(tensor: TensorProto, explicit: bool) -> None:
    """Choose whether a tensor says `data_location: DEFAULT` once its data is inline."""
    if is_external(tensor):
        del tensor.external_data[3:]  # All but the location, offset and length.
        if explicit:
            tensor.external_data.add(key=_MARKER_KEY, value=_EXPLICIT)
    elif explicit:
        tensor.data_location = TensorProto.DEFAULT
    else:
        tensor.ClearField("data_location")


def make_inline(tensor: TensorProto) -> None:
    """Drop an external tensor's reference. The caller provides the data."""
    explicit = reference(tensor).get(_MARKER_KEY) == _EXPLICIT
    del tensor.external_data[:]
    tensor.data_location = TensorProto.DEFAULT
    set_explicit_location(tensor, explicit)


def _copy_except(source: Any, target: Any, left_out: str) -> None:
    for field in source.DESCRIPTOR.fields:
        if field.name == left_out:
            continue
        value = getattr(source, field.name)
        if hasattr(value, "extend"):
            getattr(target, field.name).extend(value)
        elif source.HasField(field.name):
            if field.message_type:
                getattr(target, field.name).CopyFrom(value)
            else:
                setattr(target, field.name, value)


def outline(model: ModelProto, location: str = "") -> ModelProto:
    """Return a copy without the data of the main graph's large initializers, made without copying that data.

    With `location`, those initializers become external tensors that name this file.
    """
    if not any(map(is_large, model.graph.initializer)):
        return copy_of(model)
    copy = ModelProto()
    _copy_except(model, copy, "graph")
    _copy_except(model.graph, copy.graph, "initializer")
    for tensor in model.graph.initializer:
        if is_large(tensor):
            empty = copy.graph.initializer.add()
            _copy_except(tensor, empty, "raw_data")
            if location:
                point_at(empty, location, 0, 0)
        else:
            copy.graph.initializer.append(tensor)
    return copy


class Weights:
    """A scratch folder, and the files behind the external tensors of the models that it serves."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sources: dict[str, Path] = {}
        self._numbers = count()

    @property
    def source_files(self) -> list[Path]:
        return list(self._sources.values())

    def new_path(self, suffix: str = ".onnx") -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"

    def adopt(self, tensor: TensorProto, file: Path, offset: int, length: int) -> None:
        """Make an external tensor refer to a user's file, which is only ever read."""
        location = next((name for name, path in self._sources.items() if path == file), None)
        location = location or self.new_path(".data").name
        self._sources[location] = file
        point_at(tensor, location, offset, length)
        set_explicit_location(tensor, True)

    def spill(self, tensor: TensorProto, data: bytes) -> None:
        """Append `data` to the scratch file, and make the tensor refer to it."""
        explicit = tensor.HasField("data_location")
        with open(self.folder / _SPILL, "ab") as file:
            point_at(tensor, _SPILL, file.tell(), len(data))
            file.write(data)
        tensor.ClearField("raw_data")
        set_explicit_location(tensor, explicit)

    def set_aside(self, model: ModelProto) -> ModelProto:
        """Return a copy whose large weights are on disk. The model is left as it is."""
        light = outline(model)
        for source, tensor in zip(model.graph.initializer, light.graph.initializer, strict=True):
            if source.HasField("raw_data") and not tensor.HasField("raw_data") and not is_external(source):
                self.spill(tensor, source.raw_data)
        nested = [
            tensor
            for tensor, _ in walk.tensors(light, nested_only=True)
            if is_large(tensor) and not is_external(tensor)
        ]
        if sum(map(byte_size, nested)) > _MOST_NESTED_BYTES:
            for tensor in nested:
                self.spill(tensor, tensor.raw_data)
        return light

    def settle(self, model: ModelProto) -> None:
        """Read back the external tensors that need not be on disk: small ones, and those in subgraphs or attributes.

        A model that was saved with external data then looks as it would after `set_aside`.
        """
        nested = [tensor for tensor, _ in walk.tensors(model, nested_only=True) if is_external(tensor)]
        if sum(map(byte_size, nested)) > _MOST_NESTED_BYTES:
            nested = [tensor for tensor in nested if not is_large(tensor)]
        small = [tensor for tensor in model.graph.initializer if is_external(tensor) and not is_large(tensor)]
        for tensor in (*nested, *small):
            self.bring_in(tensor)

    def read(self, tensor: TensorProto) -> bytes:
        if not is_external(tensor):
            return tensor.raw_data
        where = reference(tensor)
        with open(self._sources.get(where["location"], self.folder / where["location"]), "rb") as file:
            file.seek(int(where.get("offset", 0)))
            return file.read(int(where.get("length", byte_size(tensor))))

    def bring_in(self, tensor: TensorProto) -> None:
        tensor.raw_data = self.read(tensor)
        make_inline(tensor)

    def bring_all_in(self, model: ModelProto) -> None:
        for tensor, _ in walk.tensors(model):
            if is_external(tensor):
                self.bring_in(tensor)

    def write(self, model: ModelProto) -> Path:
        path = self.new_path()
        path.write_bytes(model.SerializeToString())
        return path

    def stage(self, model: ModelProto) -> Path:
        """Write a model where onnxruntime finds its weights. It looks only in the model's folder, so they go there."""
        for location, source in self._sources.items():
            if not (self.folder / location).exists():
                shutil.copyfile(source, self.folder / location)
        return self.write(model)


@contextmanager
def scratch() -> Iterator[Weights]:
    """Yield a new store for the length of one job. Code that upstream calls finds it through `current`."""
    folder = Path(tempfile.mkdtemp(prefix="ortquant-"))
    try:
        with using(weights := Weights(folder)):
            yield weights
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():  # Windows keeps the files that a session has mapped, as one in a traceback may have.
            atexit.register(shutil.rmtree, folder, ignore_errors=True)


@contextmanager
def using(weights: Weights | None) -> Iterator[None]:
    """Make a store the current one. With None, new tensors stay inline, for code that knows nothing of our store."""
    token = _current.set(weights)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Weights | None:
    return _current.get()


@contextmanager
def current_or_scratch() -> Iterator[Weights]:
    if weights := current():
        yield weights
    else:
        with scratch() as weights:
            yield weights


def to_array(tensor: TensorProto) -> NDArray[Any]:
    """Return the values of a tensor, inline or on disk. The array may be read-only."""
    weights = current() if is_external(tensor) else None
    dtype = _PLAIN_FLOATS.get(tensor.data_type)
    if dtype and (weights or tensor.HasField("raw_data")):
        return np.frombuffer(weights.read(tensor) if weights else tensor.raw_data, dtype).reshape(tensor.dims[:])
    if tensor.data_type == TensorProto.FLOAT and len(tensor.float_data) == 1:  # How scales are stored.
        return np.array(tensor.float_data[0], np.float32).reshape(tensor.dims[:])
    if weights:
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=weights.read(tensor))
    return numpy_helper.to_array(tensor)


def from_array(array: NDArray[Any], name: str) -> TensorProto:
    """Return a new tensor, which goes to disk at once when it is large and a job is running."""
    tensor = numpy_helper.from_array(array, name)
    if (weights := current()) and is_large(tensor):
        weights.spill(tensor, tensor.raw_data)
    return tensor
