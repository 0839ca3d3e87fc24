"""Write a model and its external data whole or not at all, in the bytes that onnx would write."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from onnx import GraphProto, ModelProto, TensorProto, external_data_helper

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.weights import Weights, byte_size, is_external, is_large, make_inline, outline, point_at
from ortquant_fixes.storage.data_files import FileNames, is_plain_name, own_files
from ortquant_fixes.storage.transaction import (
    Transaction,
    clearing_dead_drafts,
    is_device,
    require_writable,
    transaction,
    uninterrupted,
)

MOST_FILE_BYTES = 2**31 - 2**20


@dataclass(frozen=True)
class External:
    """Which tensors leave the model file, and where they go. The fields are those of `onnx.save_model`."""

    location: str | None = None
    one_file: bool = True
    threshold: int = 1024
    attributes: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> External | None:
        """Return the settings that the options of `quant_pre_process` ask for, or None for a model in one file."""
        if not options["save_as_external_data"]:
            return None
        location = options["external_data_location"] and os.fspath(options["external_data_location"])
        return cls(location, options["all_tensors_to_one_file"], options["external_data_size_threshold"])


@functools.cache
def _bytes_added_by_onnx() -> int:
    """Return how much the installed onnx adds to a tensor's size before it compares that with the threshold.

    Older releases count the header of Python's bytes object too. Of tensors with 0 to 99 bytes, as many reach a
    threshold of 100 as that header has bytes.
    """
    model = ModelProto()
    model.graph.initializer.extend(TensorProto(raw_data=bytes(size)) for size in range(100))
    external_data_helper.convert_model_to_external_data(model, size_threshold=100)
    return sum(map(is_external, model.graph.initializer))


def reaches_threshold(tensor: TensorProto, threshold: int) -> bool:
    """Return whether the installed onnx would move this tensor to external data."""
    has_raw_data = is_external(tensor) or tensor.HasField("raw_data")
    return has_raw_data and byte_size(tensor) + _bytes_added_by_onnx() >= threshold


def has_unloaded_data(model: ModelProto) -> bool:
    return any(map(is_external, walk.all_tensors(model)))


def _write_inline(model: ModelProto, inline: InlineModel, draft: Path, weights: Weights) -> None:
    if onnx.serialization.registry.get_format_from_file_extension(draft.suffix) in (None, "protobuf"):
        with open(draft, "wb") as file:
            inline.write(file)
    else:
        weights.bring_all_in(model)
        onnx.save_model(model, draft)


def save(
    model: ModelProto, path: Path, weights: Weights, external: External | None = None, source: Path | None = None
) -> None:
    """Write `model` to `path`, and remove the data files that only the previous model at that path used.

    `source` is the file that the job read. Its data files are left alone, unless `path` is that same file.
    """
    require_writable(path)
    inline = None if external else InlineModel(model, weights)
    if inline and inline.size > MOST_FILE_BYTES:
        external = External(attributes=True)
        warn(f"'{path}' would exceed the 2 GB that one ONNX file holds, so its weights go to external data beside it.")
    if inline and not external and is_device(path):
        _write_inline(model, inline, path, weights)
        return
    in_place = source is not None and path.resolve() == source.resolve()
    data_name = (external.location or f"{path.name}.data") if external and external.one_file else None
    own = own_files(path, () if in_place else weights.source_files, data_name)
    try:
        with clearing_dead_drafts(path), transaction(path) as files:
            writer = _ExternalWriter(model, path, weights, external, own, files) if external else None
            draft = writer.write_drafts() if writer else files.draft(path)
            if inline and not writer:
                _write_inline(model, inline, draft, weights)
            if path.exists():
                files.flush()
            with uninterrupted():
                if writer:
                    own -= writer.commit(draft)
                else:
                    files.commit(draft, path)
                files.to_remove += [path.parent / location for location in own]
                files.clean_up()
    except OSError as error:
        raise OSError(error.errno, f"Cannot write '{path}', which is left as it was: {error.strerror}") from error


def save_scratch(model: ModelProto, weights: Weights) -> Path:
    """Write a model to the scratch folder for other code to load, with inline weights if they fit. Return its path."""
    inline = InlineModel(model, weights)
    if inline.size > MOST_FILE_BYTES:
        return weights.stage(model)
    path = weights.new_path()
    with open(path, "wb") as file:
        inline.write(file)
    return path


class _ExternalWriter:
    """Writes a model with external data. `own` names the data files of the previous output, which may be replaced."""

    def __init__(
        self, model: ModelProto, path: Path, weights: Weights, external: External, own: set[str], files: Transaction
    ) -> None:
        self.model, self.path, self.weights = model, path, weights
        self.external, self.own, self.files = external, own, files
        self.light = outline(model)
        self.names = FileNames(path, own)
        self.drafts: dict[str, Path] = {}  # For each data file's name, where it is written first.
        self.placed: list[tuple[TensorProto, str]] = []  # Each external tensor, with the name of its file.
        self.copies: dict[str, str] = {}  # For each data file that replaces one, the name of its temporary copy.
        self.interim: Path | None = None  # The draft of a model that reads those copies.

    def write_drafts(self) -> Path:
        """Write the data and the model to temporary files, and return the path of the model's."""
        self._write_data()
        # A model and its data cannot be replaced in one step, and the old model must not meet the new data. So where a
        # data file exists already, there are three steps: a model that reads a temporary copy of the new data replaces
        # the old model, the new data replaces the old data, and then the final model goes in.
        self.copies = {name: self._temporary_copy(name) for name in sorted(self.own.intersection(self.drafts))}
        self.interim = self._write_model(self.copies) if self.copies else None
        return self._write_model({})

    def commit(self, final: Path) -> set[str]:
        """Put the drafts in place, and return the names of the data files."""
        folder, first = self.path.parent, self.interim or final
        new_names = self.drafts.keys() - self.copies.keys()
        self.files.to_remove += (new_files := [folder / name for name in new_names])
        try:
            for name in new_names:
                self.files.replace(self.drafts[name], folder / name)
            self.files.commit(first, self.path)
        finally:
            if not first.exists():  # The model is in place, so its data must stay, whatever happens next.
                self.files.to_remove = list(set(self.files.to_remove).difference(new_files))
        try:
            for name in self.copies:
                self.files.replace(self.drafts[name], folder / name)
        except PermissionError:
            # Windows cannot replace a file that a session has mapped. The result is whole already, so it stays.
            warn(f"'{name}' is in use or read-only, so the data of '{self.path}' goes to '{self.copies[name]}'.")
            return new_names
        if self.copies:
            self.files.commit(final, self.path)
            self.files.to_remove += [folder / temporary for temporary in self.copies.values()]
        return self.drafts.keys() - self.copies.values()

    def _temporary_copy(self, name: str) -> str:
        """Copy a new data file under a name that the old model does not use, and return that name."""
        temporary = self.names.claim(None)
        while temporary in self.own:
            temporary = self.names.claim(None)
        self.drafts[temporary] = self.files.draft(self.path.parent / temporary)
        shutil.copyfile(self.drafts[name], self.drafts[temporary])
        return temporary

    def _write_data(self) -> None:
        shared = None
        pairs = zip(walk.tensors(self.model), walk.tensors(self.light), strict=True)
        for (source, is_initializer), (tensor, _) in pairs:
            if (is_initializer or self.external.attributes) and reaches_threshold(source, self.external.threshold):
                if self.external.one_file:
                    shared = shared or self._claim_shared()
                name = shared or self.names.claim(tensor.name if is_plain_name(tensor.name) else None)
                self._append(tensor, name, self.weights.read(source))
            elif is_external(source):
                self.weights.bring_in(tensor)
            elif is_large(source):
                tensor.raw_data = source.raw_data

    def _claim_shared(self) -> str:
        wanted = self.external.location or f"{self.path.name}.data"
        name = self.names.claim(wanted)
        if name != wanted and name not in self.own:
            warn(f"'{wanted}' exists and may be another model's, so the data of '{self.path}' goes to '{name}'.")
        return name

    def _append(self, tensor: TensorProto, name: str, data: bytes) -> None:
        if name not in self.drafts:
            self.drafts[name] = self.files.draft(self.path.parent / name)
        with open(self.drafts[name], "ab") as file:
            point_at(tensor, name, file.tell(), len(data))
            file.write(data)
        tensor.ClearField("raw_data")
        self.placed.append((tensor, name))

    def _write_model(self, renamed: dict[str, str]) -> Path:
        for tensor, name in self.placed:
            tensor.external_data[0].value = renamed.get(name, name)
        if self.light.ByteSize() > MOST_FILE_BYTES:
            raise OrtQuantError(f"'{self.path}' would exceed 2 GB. Lower external_data_size_threshold.")
        draft = self.files.draft(self.path)
        onnx.save_model(self.light, draft)
        return draft


def _header(message: Any, field: str, length: int) -> bytes:
    """Return the tag and the length that protobuf writes before a field's bytes.

    The tag is the field's number and wire type 2, which fit one byte for our fields. The length is a varint: seven bits
    per byte, lowest first, with the top bit set on all bytes but the last.
    """
    encoded = bytearray([message.DESCRIPTOR.fields_by_name[field].number << 3 | 2])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _around(message: Any, field: str) -> tuple[bytes, bytes]:
    """Return a message's bytes before and after one field. Protobuf writes fields in the order of their numbers."""
    number = message.DESCRIPTOR.fields_by_name[field].number
    before, after = copy_of(message), copy_of(message)
    for other in message.DESCRIPTOR.fields:
        if other.number >= number:
            before.ClearField(other.name)
        if other.number <= number:
            after.ClearField(other.name)
    return before.SerializeToString(), after.SerializeToString()


def _is_streamed(source: TensorProto, outlined: TensorProto) -> bool:
    """Return whether the data is missing from the copy that `outline` made, and so must be written separately."""
    return is_external(source) or source.HasField("raw_data") != outlined.HasField("raw_data")


def _pieces(source: TensorProto, outlined: TensorProto) -> list[Any]:
    """Split an initializer into the bytes before its data, the tensor that holds the data, and the bytes after it."""
    if is_external(outlined):
        make_inline(outlined)
    before, after = _around(outlined, "raw_data")
    size = byte_size(source)
    before += _header(TensorProto, "raw_data", size)
    return [_header(GraphProto, "initializer", len(before) + size + len(after)) + before, source, after]


class InlineModel:
    """Writes a model to one file, a weight at a time. Protobuf would hold all weights in memory, several times over."""

    def __init__(self, model: ModelProto, weights: Weights) -> None:
        self.weights, light = weights, outline(model)
        pieces: list[Any] = []
        pairs = zip(model.graph.initializer, light.graph.initializer, strict=True)
        for is_streamed, run in groupby(pairs, lambda pair: _is_streamed(*pair)):
            if is_streamed:
                pieces += [piece for source, tensor in run for piece in _pieces(source, tensor)]
            else:
                pieces.append(GraphProto(initializer=[source for source, _ in run]).SerializeToString())
        light.graph.ClearField("initializer")
        nested = [tensor for tensor, _ in walk.tensors(light, nested_only=True) if is_external(tensor)]
        self.size = sum(map(byte_size, nested)) + _length(pieces) + light.ByteSize()
        self._light, self._nested, self._initializers = light, nested, pieces

    def write(self, file: BinaryIO) -> None:
        for tensor in self._nested:
            self.weights.bring_in(tensor)
        graph_start, graph_end = _around(self._light.graph, "initializer")
        model_start, model_end = _around(self._light, "graph")
        graph = [graph_start, *self._initializers, graph_end]
        for piece in (model_start, _header(self._light, "graph", _length(graph)), *graph, model_end):
            file.write(piece if isinstance(piece, bytes) else self._data(piece))

    def _data(self, tensor: Any) -> bytes:
        data = self.weights.read(tensor)
        if len(data) != byte_size(tensor):
            raise OrtQuantError(f"The data of {tensor.name!r} does not fit its shape and type. Export the model again.")
        return data


def _length(pieces: list[Any]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else byte_size(piece) for piece in pieces)
