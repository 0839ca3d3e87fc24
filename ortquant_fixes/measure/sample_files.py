"""Samples in files. Each is loaded when it is asked for, and nothing is unpickled."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.lib import format as npy
from numpy.typing import NDArray

from ortquant_fixes.errors import MissingFileError, OrtQuantError, listing, one_line
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.measure.conforming import Inputs, Sample

FORMATS = "a folder of .npz files, ONNX's test_data_set_* folders, one .npz or .npy, or file.py:function"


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


def _load_file(inputs: Inputs, path: Path) -> Sample:
    with _reading(path), open(path, "rb") as file:
        stored = np.load(file, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return inputs.sample({"": stored}, f"'{path}'")
        return inputs.sample(stored, f"'{path}'")


def _load_test_data(inputs: Inputs, folder: Path) -> Sample:
    arrays = {}
    for index, path in enumerate(_in_order(folder, r"input_\d+\.pb")):
        with _reading(path):
            tensor = onnx.load_tensor(path)
            by_position = inputs.required[index] if index < len(inputs.required) else tensor.name
            arrays[tensor.name if tensor.name in inputs.types else by_position] = onnx.numpy_helper.to_array(tensor)
    return inputs.sample(arrays, f"'{folder}'")


def _in_order(folder: Path, pattern: str) -> list[Path]:
    """So that sample 10 follows sample 9."""
    found = [path for path in folder.iterdir() if re.fullmatch(pattern, path.name, re.IGNORECASE)]
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _mapped_member(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    """An archive's array cannot be mapped where it is, so it is unpacked first.

    Windows cannot delete a file that is mapped. So the copy is a TemporaryFile, which goes away with its mapping.
    """
    with archive.open(member) as source, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(source, copy)
        copy.seek(0)
        read_header = npy.read_array_header_1_0 if npy.read_magic(copy) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(copy)
        if dtype.hasobject:
            raise ValueError(f"{member} holds Python objects")
        return np.memmap(copy, dtype, "r", copy.tell(), shape, "F" if is_fortran else "C")


def _mapped_arrays(path: Path) -> dict[str, NDArray[Any]]:
    if not zipfile.is_zipfile(path):
        return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        return {member.removesuffix(".npy"): _mapped_member(archive, member) for member in members}


def stacked(inputs: Inputs, stored: Mapping[str, NDArray[Any]], source: str) -> list[Callable[[], Sample]]:
    """Arrays with the samples along their first axis."""
    rows = {}
    for name, key in inputs.match(list(stored), source).items():
        array, dims = stored[key], dims_of(inputs.types[name])
        if not array.ndim:
            raise OrtQuantError(f"{source} holds one number for the input {name!r}, not a sample per row. Stack them.")
        if dims and array.ndim == len(dims):  # Its first axis is the model's batch axis.
            batch = dims[0] if isinstance(dims[0], int) and dims[0] > 0 else 1
            if len(array) % batch:
                raise OrtQuantError(f"{source} has {len(array)} rows for {name!r}, which takes {batch} at a time.")
            array = array.reshape(len(array) // batch, batch, *array.shape[1:])
        rows[name] = array
    counts = {name: len(array) for name, array in rows.items()}
    if len(set(counts.values())) > 1:
        raise OrtQuantError(f"{source} has different numbers of samples for its inputs: {counts}. Make them equal.")
    count, label_key = min(counts.values(), default=0), inputs.label_key(stored)
    if label_key and count:
        labels = stored[label_key]
        if labels.ndim and len(labels) and len(labels) % count == 0:
            rows[label_key] = labels.reshape(count, len(labels) // count, *labels.shape[1:])
        else:
            inputs.notices[f"Ignored, as it does not have a row for each sample: {label_key!r}."] = None

    def load(index: int) -> Sample:
        return inputs.sample({name: array[index] for name, array in rows.items()}, f"Sample {index} of {source}")

    return [partial(load, index) for index in range(count)]


def from_path(inputs: Inputs, path: Path) -> list[Callable[[], Sample]]:
    if not path.exists():
        raise MissingFileError(f"The data '{path}' does not exist. Give {FORMATS}.")
    if not path.is_dir():
        with _reading(path):
            arrays = _mapped_arrays(path)
        return stacked(inputs, arrays, f"'{path}'")
    # A name that starts with a dot is an operating system's, as in `._0.npz`.
    if files := _in_order(path, r"[^.].*\.npz") or _in_order(path, r"[^.].*\.npy"):
        return [partial(_load_file, inputs, file) for file in files]
    folders = [path] if _in_order(path, r"input_\d+\.pb") else _in_order(path, r"test_data_set_\d+")
    if folders:
        return [partial(_load_test_data, inputs, folder) for folder in folders]
    # `record` writes a folder for each model.
    folders = sorted({file.parent for file in path.glob("*/[!.]*.npz")})
    if len(folders) > 1:
        names = listing([f"'{folder}'" for folder in folders])
        raise OrtQuantError(f"'{path}' holds several folders of samples: {names}. Give the one for this model.")
    return from_path(inputs, folders[0]) if folders else []
