"""Refuse, before any work, an output path that would destroy a file which the command reads or writes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.storage.loading import load
from ortquant_fixes.storage.transaction import is_device, require_writable

_SAMPLE_SUFFIXES = (".npz", ".npy", ".pb")


def split_loader(data: str | os.PathLike[str]) -> tuple[Path, str] | None:
    """Return the file and the function of `file.py:name`, or None for any other path."""
    file, _, name = os.fspath(data).rpartition(":")
    return (Path(file), name) if file.lower().endswith(".py") and not os.path.exists(data) else None


def _sample_files(data: object) -> Iterator[Path]:
    if not isinstance(data, (str, os.PathLike)):
        return
    if loader := split_loader(data):
        yield loader[0]
    elif Path(data).is_dir():
        for pattern in ("*", "*/*"):
            yield from (path for path in Path(data).glob(pattern) if path.suffix.lower() in _SAMPLE_SUFFIXES)
    else:
        yield Path(data)


def _files_read(models: Iterable[Path], data: Iterable[object]) -> Iterator[tuple[Path, str]]:
    for model in models:
        yield model, f"the model '{model}'"
        with scratch() as weights:
            load(model, weights)
            yield from [(file, f"the external data of '{model}'") for file in weights.source_files]
    for source in data:
        yield from ((file, f"the samples in '{file}'") for file in _sample_files(source))


def is_same_file(first: Path, second: Path) -> bool:
    """Return whether two paths lead to one file, also through links, and also if it does not exist yet."""
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def _is_written_with(model: Path, path: Path) -> bool:
    """Return whether saving `model` may write `path`, as the model itself or as its external data."""
    data_name = re.fullmatch(re.escape(model.name) + r"(\.\d+)?\.data", path.name, re.IGNORECASE)
    return is_same_file(model, path) or (bool(data_name) and is_same_file(model.parent, path.parent))


def refuse_overwrites(
    models: Iterable[Path], data: Iterable[object] = (), output: Path | None = None, report: Path | None = None
) -> None:
    """Raise an error if `output` or `report` would overwrite one of `models`, its external data, or a sample.

    Items of `data` that are not paths are ignored. `output` may be one of `models` itself, which is working in place.
    """
    models, data = list(models), list(data)
    for kind, path in (("output", output), ("report", report)):
        if path is None or is_device(path):
            continue
        require_writable(path)
        if kind == "report" and output is not None and _is_written_with(output, path):
            raise OrtQuantError(f"The report '{path}' would overwrite '{output}' or its data. Choose another path.")
        is_in_place = kind == "output" and any(is_same_file(path, model) for model in models)
        if path.exists() and not is_in_place:
            for file, role in _files_read(models, data):
                if is_same_file(path, file):
                    raise OrtQuantError(f"The {kind} '{path}' would overwrite {role}. Choose another path.")
