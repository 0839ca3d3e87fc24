"""Write a model and its external data whole or not at all, in the bytes that onnx would write."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto, external_data_helper

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.data_files import FileNames, is_plain_name, own_files
from ortquant_fixes.graph.streaming import InlineModel
from ortquant_fixes.graph.transaction import Transaction, require_writable, transaction, whole_file
from ortquant_fixes.graph.weights import Weights, byte_size, is_external, is_large, outline, point_at

MOST_FILE_BYTES = 2**31 - 2**20


@dataclass(frozen=True)
class External:
    """Which tensors leave the model file, and where they go. The fields are those of `onnx.save_model`."""

    location: str | None = None
    one_file: bool = True
    threshold: int = 1024
    attributes: bool = False


@functools.cache
def _threshold_slack() -> int:
    """Older onnx releases count the header of Python's bytes object toward the size threshold."""
    model = ModelProto()
    model.graph.initializer.extend(TensorProto(raw_data=bytes(size)) for size in range(100))
    external_data_helper.convert_model_to_external_data(model, size_threshold=100)
    return sum(map(is_external, model.graph.initializer))


def reaches_threshold(tensor: TensorProto, threshold: int) -> bool:
    """Whether the installed onnx would move this tensor to external data."""
    has_raw_data = is_external(tensor) or tensor.HasField("raw_data")
    return has_raw_data and byte_size(tensor) + _threshold_slack() >= threshold


def has_unloaded_data(model: ModelProto) -> bool:
    return any(is_external(tensor) for tensor, _ in walk.tensors(model))


def _write_inline(model: ModelProto, inline: InlineModel, path: Path, weights: Weights) -> None:
    with whole_file(path) as draft:
        if onnx.serialization.registry.get_format_from_file_extension(path.suffix) in (None, "protobuf"):
            with open(draft, "wb") as file:
                inline.write(file)
        else:
            weights.bring_all_in(model)
            onnx.save_model(model, draft)


def save(
    model: ModelProto, path: Path, weights: Weights, external: External | None = None, source: Path | None = None
) -> None:
    """Write `model`. `source` is the file that the job read."""
    require_writable(path)
    inline = None if external else InlineModel(model, weights)
    if inline and inline.size > MOST_FILE_BYTES:
        external = External(attributes=True)
        warn(f"'{path}' would exceed the 2 GB that one ONNX file holds, so its weights go to external data beside it.")
    in_place = source is not None and path.exists() and source.exists() and path.samefile(source)
    shared = (external.location or f"{path.name}.data") if external and external.one_file else None
    own = own_files(path, () if in_place else weights.source_files, shared)
    try:
        kept: Collection[str] = ()
        if external:
            with transaction() as files:
                kept = _ExternalWriter(model, path, weights, external, own, files).write()
        elif inline:
            _write_inline(model, inline, path, weights)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write '{path}', which is left as it was: {error.strerror}") from error
    for location in own.difference(kept):
        with suppress(OSError):
            (path.parent / location).unlink()


def save_scratch(model: ModelProto, weights: Weights) -> Path:
    """A file in the scratch folder for other code to load: with its weights inline, unless they do not fit."""
    inline = InlineModel(model, weights)
    if inline.size > MOST_FILE_BYTES:
        return weights.stage(model)
    with open(path := weights.new_path(), "wb") as file:
        inline.write(file)
    return path


class _ExternalWriter:
    def __init__(
        self, model: ModelProto, path: Path, weights: Weights, external: External, own: set[str], files: Transaction
    ) -> None:
        self.model, self.path, self.weights = model, path, weights
        self.external, self.own, self.files = external, own, files
        self.light = outline(model)
        self.names = FileNames(path, own)
        self.drafts: dict[str, Path] = {}
        self.placed: list[tuple[TensorProto, str]] = []

    def write(self) -> Collection[str]:
        """Return the names of the data files."""
        self._write_data()
        target, folder = self.path, self.path.parent
        final = self._write_model({})
        clashes = self.own.intersection(self.drafts)
        # A model and its data cannot be swapped in one step. So the new model first goes in with a second copy of
        # the data under spare names, which frees the real names.
        spares = {name: self._spare_copy(name) for name in sorted(clashes)}
        first = self._write_model(spares) if spares else final
        new_files = [folder / name for name in (*self.drafts.keys() - clashes, *spares.values())]
        self.files.litter += new_files
        try:
            for name in self.drafts.keys() - clashes:
                self.files.replace(self.drafts[name], folder / name)
            self.files.commit(first, target)
        finally:
            if not first.exists():  # The model is in place, so its data is no litter, whatever happens next.
                self.files.litter = list(set(self.files.litter).difference(new_files))
        if spares:
            for name in clashes:
                self.files.replace(self.drafts[name], folder / name)
            self.files.commit(final, target)
            self.files.litter += [folder / spare for spare in spares.values()]
        return self.drafts

    def _spare_copy(self, name: str) -> str:
        while (spare := self.names.claim(None)) in self.own:
            continue
        self.files.litter.append(self.path.parent / spare)
        shutil.copyfile(self.drafts[name], self.path.parent / spare)
        return spare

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
