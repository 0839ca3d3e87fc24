"""Replace several files so that every moment in between shows a whole result."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ortquant_fixes.errors import MissingFileError, OrtQuantError


def require_writable(path: Path) -> None:
    """Refuse an output path before the work, not after it."""
    if path.is_dir():
        raise OrtQuantError(f"The output '{path}' is a folder (directory). Give the path of a file.")
    if path.exists():
        if not os.access(path, os.W_OK):
            raise OrtQuantError(f"The output '{path}' is not writable. Change its permissions, or choose another path.")
        return
    folder = path.resolve().parent
    if not folder.is_dir():
        raise MissingFileError(f"The folder '{folder}' of the output '{path}' does not exist. Create it first.")
    if not _is_writable(folder):
        raise OrtQuantError(
            f"The folder '{folder}' of the output '{path}' is not writable. Change its permissions, or choose another."
        )


def _is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


def is_device(path: Path) -> bool:
    """Whether the path is something like /dev/null or a pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def _has_room_beside(path: Path) -> bool:
    """Whether a draft can be written in the file's folder.

    Not for a device, for a file that has no name but `/dev/fd/N`, or in a folder that is not writable.
    """
    return not path.exists() or (path.resolve().is_file() and _is_writable(path.resolve().parent))


def _is_held_open(path: Path) -> bool:
    """Whether this process has the file open. Windows cannot list open files; there, replacing one fails instead."""
    wanted = path.stat()
    for descriptor in Path("/dev/fd").glob("*"):
        with suppress(OSError):  # One of them was the listing's own.
            if os.path.samestat(os.fstat(int(descriptor.name)), wanted):
                return True
    return False


def _must_stay_the_same_file(path: Path) -> bool:
    """Whether the new content must be copied into this file, as someone would not see a new file of the same name.

    That is so for a file that is open or has other hard links. An empty file may be a temporary one that another
    program has made and holds open.
    """
    if not path.exists():
        return False
    status = path.stat()
    return not status.st_size or status.st_nlink > 1 or not _has_room_beside(path) or _is_held_open(path)


def _write_into(draft: Path, path: Path) -> None:
    was_empty = path.is_file() and not path.stat().st_size
    try:
        with open(draft, "rb") as source, open(path, "wb") as target:
            shutil.copyfileobj(source, target)
    except BaseException:
        if was_empty:
            os.truncate(path, 0)
        raise
    draft.unlink()


class Transaction:
    """Files are first written as drafts, under temporary names. All in `to_remove` is deleted at the end."""

    def __init__(self) -> None:
        self.to_remove: list[Path] = []

    def draft(self, path: Path) -> Path:
        """A new name for what is to become `path`. The suffix stays, as onnx chooses a model's format by it."""
        folder = path.resolve().parent if _has_room_beside(path) else Path(tempfile.gettempdir())
        self.to_remove.append(folder / f".ortquant-{secrets.token_hex(6)}{path.suffix}")
        return self.to_remove[-1]

    def replace(self, draft: Path, path: Path) -> None:
        """Rename the draft to `path`, in one step. Whoever has the old file open keeps the old content."""
        if path.exists():
            # Otherwise a power cut could leave the name with neither the old content nor the new.
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
        os.replace(draft, path.resolve())

    def commit(self, draft: Path, path: Path) -> None:
        """Replace the file where that goes unnoticed, and otherwise copy the finished draft into it."""
        if _must_stay_the_same_file(path):
            _write_into(draft, path)
            return
        try:
            self.replace(draft, path)
        except OSError as error:
            # Windows refuses to replace an open file, and Linux one that is mounted into a container.
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EBUSY) or not path.exists():
                raise
            _write_into(draft, path)


@contextmanager
def transaction() -> Iterator[Transaction]:
    files = Transaction()
    try:
        yield files
    finally:
        for path in files.to_remove:
            with suppress(OSError):
                path.unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It becomes `path` if the block ends without an error."""
    if is_device(path):
        yield path
        return
    with transaction() as files:
        draft = files.draft(path)
        yield draft
        files.commit(draft, path)
