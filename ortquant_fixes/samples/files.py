"""Read samples from files. Each is loaded when it is asked for, and nothing is unpickled."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from ortquant_fixes.samples.inputs import Inputs, Sample

FORMATS = "a folder of .npz files, ONNX's test_data_set_* folders, one .npz or .npy, or file.py:function"
_NUMPY_FILES, _TEST_INPUTS = (r".*\.npz", r".*\.npy"), r"input_\d+\.pb"
_NO_SAMPLES = r".*\.(txt|md|json|ya?ml|py|onnx|onnx[._]data)|output_\d+\.pb|thumbs\.db|desktop\.ini"
# By how a file begins.
_OTHER_FORMATS = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer, which `git lfs pull` replaces with the data",
    rb"PK": "it is a zip archive without .npy files, as a PyTorch file is",
    rb"\x80[\x02-\x05]": "it is a pickle, and pickles are never loaded",
    rb"(\xef\xbb\xbf)?[ -~\t\r\n]+\Z": "it is text, such as CSV",
}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OrtQuantError, MemoryError):
        raise
    except Exception as error:  # numpy, zipfile and protobuf each have their own.
        cause = "it holds Python objects" if "allow_pickle" in str(error) else one_line(error, 100)
        raise OrtQuantError(
            f"'{path}' does not hold plain arrays ({cause}). Save it again with np.savez; pickles are never loaded."
        ) from error


def _require_numpy(path: Path) -> None:
    """Raise an error that names the format of a file that is not numpy's. numpy would advise to unpickle it."""
    with open(path, "rb") as file:
        head = file.read(64)
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            # A run that leaves out all of its optional inputs is recorded as an empty archive.
            if not archive.namelist() or any(name.endswith(".npy") for name in archive.namelist()):
                return
    if not head.startswith(npy.MAGIC_PREFIX):
        cause = next((text for start, text in _OTHER_FORMATS.items() if re.match(start, head)), "it has another format")
        raise OrtQuantError(
            f"'{path}' is no .npz or .npy file: {cause}. Save the samples with np.savez, or yield them from a "
            "function and give file.py:function."
        )


def _load_file(inputs: Inputs, path: Path) -> Sample:
    with _reading(path), open(path, "rb") as file:
        _require_numpy(path)
        stored = np.load(file, allow_pickle=False)
        return inputs.sample({"": stored} if isinstance(stored, np.ndarray) else stored, f"'{path}'")


def _load_test_data(inputs: Inputs, folder: Path) -> Sample:
    arrays = {}
    for index, path in enumerate(_in_order(folder, _TEST_INPUTS)):
        with _reading(path):
            tensor = onnx.load_tensor(path)
            by_position = inputs.fed[index] if index < len(inputs.fed) else tensor.name
            arrays[tensor.name if tensor.name in inputs.types else by_position] = onnx.numpy_helper.to_array(tensor)
    return inputs.sample(arrays, f"'{folder}'")


def _in_order(folder: Path, pattern: str) -> list[Path]:
    """Return the matching entries in natural order, so that 10 follows 9.

    Hidden files, such as `._0.npz`, are left out.
    """
    found = [path for path in folder.iterdir() if re.fullmatch(rf"(?!\.){pattern}", path.name, re.I | re.DOTALL)]
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _mapped_member(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    """Unpack one array of an .npz into a temporary file, and return a memory map of that.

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
    _require_numpy(path)
    if not zipfile.is_zipfile(path):
        return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        return {member.removesuffix(".npy"): _mapped_member(archive, member) for member in members}


def stacked(inputs: Inputs, stored: Mapping[str, NDArray[Any]], source: str) -> list[Callable[[], Sample]]:
    """Return a function that loads each sample, for arrays that hold the samples along their first axis."""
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
    """Return a function that loads each sample of a file or a folder."""
    if not path.exists():
        raise MissingFileError(f"The data '{path}' does not exist. Give {FORMATS}.")
    if not path.is_dir():
        with _reading(path):
            arrays = _mapped_arrays(path)
        return stacked(inputs, arrays, f"'{path}'")
    if not _holds_samples(path):  # `record` writes a folder for each model.
        folders = _folders_of_samples(path)
        if len(folders) > 1:
            raise OrtQuantError(
                f"'{path}' holds several folders of samples: {_quoted(folders)}. Give the one for this model."
            )
        if not folders:
            held = f", only {_quoted(entries)}" if (entries := _in_order(path, ".*")) else ""
            raise OrtQuantError(f"'{path}' holds no samples{held}. Give {FORMATS}.")
        _note_other_files(inputs, path)
        path = folders[0]
    return _from_folder(inputs, path)


def _quoted(paths: Sequence[Path]) -> str:
    return listing([f"'{path}'" for path in paths])


def _numpy_files(folder: Path) -> list[list[Path]]:
    return [[path for path in _in_order(folder, kind) if not path.is_dir()] for kind in _NUMPY_FILES]


def _test_sets(folder: Path) -> list[Path]:
    named = (path for path in _in_order(folder, r"test_data_set_\d+") if path.is_dir())
    return [path for path in (folder, *named) if _in_order(path, _TEST_INPUTS)]


def _holds_samples(folder: Path) -> bool:
    return any(_numpy_files(folder)) or bool(_test_sets(folder))


def _folders_of_samples(root: Path) -> list[Path]:
    """Return the outermost folders below `root` that hold samples."""
    found, reached, seen = list[Path](), [root], {root.resolve()}
    for folder in reached:
        for path in _in_order(folder, ".*"):
            if path.is_dir() and path.resolve() not in seen and os.access(path, os.R_OK | os.X_OK):
                seen.add(path.resolve())  # Links may lead in a circle.
                (found if _holds_samples(path) else reached).append(path)
    return found


def _note_other_files(inputs: Inputs, folder: Path) -> None:
    known = re.compile("|".join([*_NUMPY_FILES, _TEST_INPUTS, _NO_SAMPLES]), re.IGNORECASE)
    if others := [path for path in _in_order(folder, ".*") if path.is_file() and not known.fullmatch(path.name)]:
        inputs.notices[f"Not read, as they are no .npz or .npy files: {_quoted(others)}."] = None


def _from_folder(inputs: Inputs, folder: Path) -> list[Callable[[], Sample]]:
    """Return a function that loads each sample of a folder.

    The formats are taken in the order .npz, .npy, ONNX test data. Files of the first one found must fit the model.
    Those of a later one are skipped if they do not, as they may be something else, such as labels.
    """
    test_sets = _test_sets(folder)
    kinds = [{path: partial(_load_file, inputs, path) for path in paths} for paths in _numpy_files(folder)]
    kinds.append({path: partial(_load_test_data, inputs, path) for path in test_sets})
    loaders, *later = filter(None, kinds)
    unfit = {}
    for path, load in (entry for kind in later for entry in kind.items()):
        try:
            load()
            loaders[path] = load
        except OrtQuantError as error:
            unfit[path] = str(error)
    if unfit:
        reason = next(iter(unfit.values()))
        inputs.notices[f"Not read, as they do not fit the model: {_quoted(list(unfit))}. {reason}"] = None
    # They may be another model's, or be meant to stay unseen.
    if unread := sorted(set(_folders_of_samples(folder)).difference(test_sets)):
        inputs.notices[f"Not read, as '{folder}' has samples of its own: the subfolders {_quoted(unread)}."] = None
    _note_other_files(inputs, folder)
    return list(loaders.values())
