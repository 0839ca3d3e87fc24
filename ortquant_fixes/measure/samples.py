"""Samples from files or from a reader, as a sequence that loads each one when it is asked for. Nothing is unpickled."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ortquant_fixes.errors import MissingFileError, OrtQuantError, one_line
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.measure.conforming import Feed, Inputs

_FORMATS = "a folder of .npz files, ONNX's test_data_set_* folders, or one .npz or .npy"


@dataclass(frozen=True)
class Samples:
    loaders: Sequence[Callable[[], Feed]]

    def __len__(self) -> int:
        return len(self.loaders)

    def __iter__(self) -> Iterator[Feed]:
        return (load() for load in self.loaders)

    def spread(self, count: int) -> Samples:
        return self.split(count)[0]

    def split(self, count: int) -> tuple[Samples, Samples]:
        """`count` samples from all over the sequence, which may be sorted by class, and the rest."""
        count = min(count, len(self))
        chosen = {index * len(self) // count for index in range(count)}
        first = [load for index, load in enumerate(self.loaders) if index in chosen]
        return Samples(first), Samples([load for index, load in enumerate(self.loaders) if index not in chosen])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OrtQuantError, MemoryError):
        raise
    except Exception as error:  # numpy, zipfile and protobuf each have their own.
        raise OrtQuantError(
            f"'{path}' does not hold plain arrays ({one_line(error, 100)}). Save it anew; pickles are never loaded."
        ) from error


def _load_file(inputs: Inputs, path: Path) -> Feed:
    with _reading(path), open(path, "rb") as file:
        stored = np.load(file, allow_pickle=False)
        return inputs.conform({"": stored} if isinstance(stored, np.ndarray) else stored, f"'{path}'")


def _load_test_data(inputs: Inputs, folder: Path) -> Feed:
    arrays = {}
    for index, path in enumerate(_in_order(folder, r"input_\d+\.pb")):
        with _reading(path):
            tensor = onnx.load_tensor(path)
            by_position = inputs.required[index] if index < len(inputs.required) else tensor.name
            arrays[tensor.name if tensor.name in inputs.types else by_position] = onnx.numpy_helper.to_array(tensor)
    return inputs.conform(arrays, f"'{folder}'")


def _in_order(folder: Path, pattern: str) -> list[Path]:
    """So that sample 10 follows sample 9."""
    found = [path for path in folder.iterdir() if re.fullmatch(pattern, path.name, re.IGNORECASE)]
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _mapped_arrays(path: Path, scratch: Path) -> dict[str, NDArray[Any]]:
    """An archive's arrays cannot be mapped where they are, so they are unpacked first."""
    if not zipfile.is_zipfile(path):
        return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
    arrays, folder = {}, Path(tempfile.mkdtemp(dir=scratch))
    with zipfile.ZipFile(path) as archive:
        for index, member in enumerate(name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as source, open(folder / str(index), "wb") as target:
                shutil.copyfileobj(source, target)
            arrays[member.removesuffix(".npy")] = np.load(folder / str(index), mmap_mode="r", allow_pickle=False)
    return arrays


def _stacked(inputs: Inputs, path: Path, scratch: Path) -> list[Callable[[], Feed]]:
    with _reading(path):
        stored = _mapped_arrays(path, scratch)
    rows = {}
    for name, key in inputs.match(list(stored), f"'{path}'").items():
        array, dims = stored[key], dims_of(inputs.types[name])
        if not array.ndim:
            raise OrtQuantError(f"'{path}' holds one number for the input {name!r}, not a sample per row. Stack them.")
        if dims and array.ndim == len(dims):  # Its first axis is the model's batch axis.
            batch = dims[0] if isinstance(dims[0], int) and dims[0] > 0 else 1
            if len(array) % batch:
                raise OrtQuantError(f"'{path}' has {len(array)} rows for {name!r}, which takes {batch} at a time.")
            array = array.reshape(len(array) // batch, batch, *array.shape[1:])
        rows[name] = array
    counts = {name: len(array) for name, array in rows.items()}
    if len(set(counts.values())) > 1:
        raise OrtQuantError(f"'{path}' has different numbers of samples for its inputs: {counts}. Make them equal.")

    def load(index: int) -> Feed:
        return inputs.conform({name: array[index] for name, array in rows.items()}, f"'{path}'")

    return [partial(load, index) for index in range(min(counts.values(), default=0))]


def _from_path(inputs: Inputs, path: Path, scratch: Path) -> list[Callable[[], Feed]]:
    if not path.exists():
        raise MissingFileError(f"The data '{path}' does not exist. Give {_FORMATS}.")
    if not path.is_dir():
        return _stacked(inputs, path, scratch)
    # A name that starts with a dot is an operating system's, as in `._0.npz`.
    if files := _in_order(path, r"[^.].*\.npz") or _in_order(path, r"[^.].*\.npy"):
        return [partial(_load_file, inputs, file) for file in files]
    folders = [path] if _in_order(path, r"input_\d+\.pb") else _in_order(path, r"test_data_set_\d+")
    return [partial(_load_test_data, inputs, folder) for folder in folders]


def _spooled(inputs: Inputs, data: Any, scratch: Path) -> list[Callable[[], Feed]]:
    """A reader can be read only once, and may reuse its buffers."""
    folder, loaders = Path(tempfile.mkdtemp(dir=scratch)), list[Callable[[], Feed]]()

    def load(path: Path, names: list[str]) -> Feed:
        with np.load(path) as stored:
            return inputs.conform(dict(zip(names, stored.values(), strict=True)), f"'{path}'")

    feeds = iter(data) if not hasattr(data, "get_next") else iter(lambda: data.get_next() or None, None)
    for index, given in enumerate(feeds):
        if not isinstance(given, Mapping):
            raise OrtQuantError(f"Sample {index} is a {type(given).__name__}: expected a dict of input name to array.")
        feed, path = inputs.conform(given, f"Sample {index}"), folder / f"{index}.npz"
        np.savez(path, *(array.astype(str) if array.dtype == object else array for array in feed.values()))
        loaders.append(partial(load, path, list(feed)))
    return loaders


def read_samples(data: Any, inputs: Inputs, scratch: Path) -> Samples:
    """`data` is a path, a CalibrationDataReader, or an iterable of feeds."""
    is_path = isinstance(data, (str, os.PathLike))
    loaders = _from_path(inputs, Path(data), scratch) if is_path else _spooled(inputs, data, scratch)
    if not loaders:
        raise OrtQuantError(
            f"'{data}' holds no samples. Give {_FORMATS}." if is_path else "The reader gave no samples."
        )
    loaders[0]()  # Most slips are in every file, and should show before long work starts.
    return Samples(loaders)
