"""Name the external data files of an output, and tell which existing ones it may replace."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path, PureWindowsPath

import onnx
from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import byte_size, is_external, reference

# A model with external data is a small file; larger ones are not parsed just to learn that they have none.
_MOST_PARSED_BYTES = 2**26
_PLAIN_NAME = re.compile(r"(?!(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))\w[\w.+=@#()\[\] -]{0,180}(?<![. ])", re.I)


def require_inside(location: str, output: Path) -> None:
    if PureWindowsPath(location).anchor or ".." in PureWindowsPath(location).parts:
        raise OrtQuantError(
            f"The external data location '{location}' must be a relative path inside the output folder."
        )
    if not (output.parent / location).parent.is_dir():
        raise OrtQuantError(f"The folder of the external data location '{location}' does not exist. Create it first.")


def is_plain_name(name: str) -> bool:
    """Return whether a tensor's name can serve as a file name on every system."""
    return bool(_PLAIN_NAME.fullmatch(name))


def _parse(path: Path) -> ModelProto:
    with suppress(Exception):  # Whatever is not a model refers to no data.
        if path.is_file() and path.stat().st_size <= _MOST_PARSED_BYTES:
            return onnx.load(path, load_external_data=False)
    return ModelProto()


def _referenced_bytes(model: ModelProto) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for tensor, _ in walk.tensors(model):
        if is_external(tensor):
            sizes[reference(tensor).get("location", "")] += byte_size(tensor)
    return sizes


def _is_file_inside(folder: Path, location: str, size: int) -> bool:
    """Return whether `location` names a file of this size in the folder, and not elsewhere through a link or `..`."""
    if ".." in Path(location).parts or Path(location).is_absolute():
        return False
    file = folder / location
    return file.resolve() == file and file.is_file() and file.stat().st_size == size


def own_files(output: Path, inputs: Collection[Path], wanted: str | None = None) -> set[str]:
    """Return the data files of the model that is now at `output`, which may be replaced or deleted along with it.

    A file counts only if that model uses all of its bytes, it is none of the job's `inputs`, and no other model in the
    folder refers to it. The model must also have been written by the quantizer or by preprocessing, unless the file has
    the very name that is `wanted` for the new data.
    """
    earlier = _parse(output)
    marks = {earlier.producer_name, *(entry.key for entry in earlier.metadata_props)}
    is_ours = bool(marks & {"onnx.quantize", "onnx.quant.pre_process"})
    folder = output.parent.resolve()
    own = {
        location
        for location, size in _referenced_bytes(earlier).items()
        if (is_ours or location == wanted)
        and _is_file_inside(folder, location, size)
        and folder / location not in inputs
    }
    if not own:
        return own
    for neighbour in folder.glob("*.onnx"):
        if neighbour.name != output.name and not neighbour.name.startswith(".ortquant-"):
            own -= set(_referenced_bytes(_parse(neighbour)))
    return own


class FileNames:
    """Hands out names for data files. A name is either unused in the output's folder, or one of `own`."""

    def __init__(self, output: Path, own: Collection[str]) -> None:
        self.output, self.own = output, own
        self.given = {output.name.casefold()}
        self.numbers = count(1)

    def claim(self, wanted: str | None) -> str:
        """Return the wanted name if it is free, or else `<output>.<number>.data`. Case is ignored, as on Windows."""
        name = wanted
        while not name or name.casefold() in self.given or self._is_foreign(name):
            name = f"{self.output.name}.{next(self.numbers)}.data"
        self.given.add(name.casefold())
        return name

    def _is_foreign(self, name: str) -> bool:
        return os.path.lexists(self.output.parent / name) and name not in self.own
