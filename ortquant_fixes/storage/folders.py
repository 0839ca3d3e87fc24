"""Read a folder of models with their other files, and write such a folder whole or not at all."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import onnx

from ortquant_fixes.errors import MissingFileError, OrtQuantError, listing
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import is_external, reference, scratch
from ortquant_fixes.storage.loading import load
from ortquant_fixes.storage.transaction import uninterrupted

MANIFEST = ".ortquant-fixes.json"  # Lists the files that we wrote, so that a later run replaces only those.
_DRAFT_PREFIX = ".ortquant-draft-"
_NOT_COPIED = (".git", ".cache", "__pycache__")


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files below a folder, without our own earlier results. A link to elsewhere counts as a file."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name in (*_NOT_COPIED, MANIFEST) or path.name.startswith(_DRAFT_PREFIX):
            continue
        if not path.is_dir() or not path.resolve().is_relative_to(above[0]):
            yield path
        elif path.resolve() not in above and not (path / MANIFEST).exists():
            yield from _files(path, above)


def _data_files(model: Path) -> list[Path]:
    with scratch() as weights:
        load(model, weights)  # This refuses data that is missing, or that lies outside the model's folder.
    tensors = filter(is_external, walk.all_tensors(onnx.load(model, load_external_data=False)))
    return sorted({Path(os.path.normpath(reference(tensor)["location"])) for tensor in tensors})


@dataclass(frozen=True)
class ModelFolder:
    """The files of a folder, as paths that count from `root`."""

    root: Path
    models: dict[Path, list[Path]]  # For each .onnx file, the files of its external data.
    others: list[Path]

    @classmethod
    def read(cls, root: Path) -> ModelFolder:
        if not root.is_dir():
            raise OrtQuantError(
                f"'{root}' is not a folder. An application is given as the folder that holds its models."
            )
        files = [path.relative_to(root) for path in _files(root)]
        names = [name for name in files if name.suffix.lower() == ".onnx" and not name.name.startswith("._")]
        models = {name: [name.parent / each for each in _data_files(root / name)] for name in names}
        if not models:
            raise OrtQuantError(f"The folder (directory) '{root}' holds no .onnx file. Check the path.")
        taken = {*models, *(each for data in models.values() for each in data)}
        return cls(root, models, [name for name in files if name not in taken])

    def _is_own(self, path: Path) -> bool:
        """Return whether a file's content belongs to the folder, as the blobs of a Hugging Face snapshot do."""
        root, file = self.root.resolve(), path.resolve()
        hubs = [each.parents[1] for each in root.parents if each.name == "snapshots" and len(each.parents) > 1]
        is_blob = any(file.is_relative_to(hub) and "blobs" in file.relative_to(hub).parts[:2] for hub in hubs)
        return file.is_file() and (file.is_relative_to(root) or is_blob)

    def copy_others(self, folder: Path) -> None:
        """Copy all but the models. A link to elsewhere stays a link, so that no outside file ends up in the result."""
        for name in self.others:
            source, copy = self.root / name, folder / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if self._is_own(source):
                shutil.copyfile(source, copy)
                copy.chmod(copy.stat().st_mode | source.stat().st_mode & 0o111)
            elif source.is_symlink():
                copy.symlink_to(source.resolve(), source.is_dir())

    def copy_model(self, name: Path, folder: Path) -> None:
        for each in (name, *self.models[name]):
            (folder / each).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / each, folder / each)


def _digests(folder: Path) -> Iterator[tuple[str, str]]:
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, name) for name in (*files, *links)):
            digest = hashlib.sha256(os.fsencode(path.readlink()) if path.is_symlink() else b"")
            if path.is_file() and not path.is_symlink():
                with open(path, "rb") as file:
                    while chunk := file.read(2**20):
                        digest.update(chunk)
            if path != folder / MANIFEST and path.parent.name != "__pycache__":
                yield path.relative_to(folder).as_posix(), digest.hexdigest()


def require_replaceable(output: Path, source: Path) -> None:
    """Refuse an output folder that cannot be written, or that holds anything but an earlier result of ours."""
    place = output.resolve()
    if source.resolve().is_relative_to(place):
        raise OrtQuantError(
            f"The output '{output}' would replace the float models in '{source}'. Choose another folder."
        )
    if not place.parent.is_dir():
        raise MissingFileError(f"The folder '{place.parent}' of the output '{output}' does not exist. Create it first.")
    if place.exists() and not place.is_dir():
        raise OrtQuantError(f"The output '{output}' is a file, and the input is a folder. Give the path of a folder.")
    if not os.access(place.parent, os.W_OK | os.X_OK) or os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise OrtQuantError(
            f"The output '{output}' cannot be put in place in one step: it is mounted or the working folder, or "
            f"'{place.parent}' is not writable. Choose a new folder inside a writable one."
        )
    written = {}
    with suppress(OSError, ValueError, TypeError, KeyError):
        written = dict(json.loads((place / MANIFEST).read_text("utf-8"))["sha256"])
    if foreign := [repr(name) for name, digest in _digests(place) if written.get(name) != digest]:
        raise OrtQuantError(
            f"The output '{output}' holds files that this package did not write, or that were changed since: "
            f"{listing(foreign, 3)}. Move them away, or choose another folder."
        )


@contextmanager
def whole_folder(output: Path, source: Path) -> Iterator[Path]:
    """Yield an empty folder to write in. It becomes `output` if the block ends without an error."""
    place = output.resolve()
    draft, old = (place.with_name(f"{_DRAFT_PREFIX}{secrets.token_hex(6)}") for _ in range(2))
    try:
        draft.mkdir()
        yield draft
        manifest = {"version": 1, "sha256": dict(sorted(_digests(draft)))}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")
        require_replaceable(output, source)  # Files may have been added there during the work.
        with uninterrupted():
            if place.exists():
                shutil.copymode(place, draft)
                place.rename(old)
            try:
                draft.rename(place)
            except OSError:
                if old.exists():
                    old.rename(place)
                raise
            shutil.rmtree(old, ignore_errors=True)
    finally:
        with uninterrupted():
            shutil.rmtree(draft, ignore_errors=True)
