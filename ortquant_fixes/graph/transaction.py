"""Replace several files so that every moment in between shows a whole result."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ortquant_fixes.errors import MissingFileError, OrtQuantError


def require_writable(path: Path) -> None:
    """Refuse an output path before the work, not after it."""
    if path.is_dir():
        raise OrtQuantError(f"The output '{path}' is a folder (directory). Give the path of a file.")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise MissingFileError(f"The folder '{folder}' of the output '{path}' does not exist. Create it first.")
    if path.exists() and not os.access(path, os.W_OK):
        raise OrtQuantError(f"The output '{path}' is not writable. Change its permissions, or choose another path.")
    if not is_device(path) and not os.access(folder, os.W_OK | os.X_OK):
        raise OrtQuantError(
            f"The folder '{folder}' of the output '{path}' is not writable. Change its permissions, or choose another."
        )


def is_device(path: Path) -> bool:
    """Such as /dev/null or a pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def temporary_beside(path: Path) -> Path:
    """The suffix stays, as onnx chooses a model's format by it."""
    return path.with_name(f".ortquant-{secrets.token_hex(6)}{path.suffix}")


class Transaction:
    """Files are written under temporary names, and whatever is still listed at the end is removed."""

    def __init__(self) -> None:
        self.litter: list[Path] = []

    def draft(self, path: Path) -> Path:
        self.litter.append(temporary_beside(path))
        return self.litter[-1]

    def commit(self, draft: Path, path: Path) -> None:
        if path.exists():
            # Otherwise a power cut could leave the name with neither the old content nor the new.
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
        os.replace(draft, path)


@contextmanager
def transaction() -> Iterator[Transaction]:
    files = Transaction()
    try:
        yield files
    finally:
        for path in files.litter:
            with suppress(OSError):
                path.unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It becomes `path` if the block ends without an error."""
    if is_device(path):
        yield path
        return
    with transaction() as files:
        draft = files.draft(path.resolve())
        yield draft
        files.commit(draft, path.resolve())
