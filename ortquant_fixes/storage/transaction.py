"""Replace the files of an output through temporary files ("drafts"), so that a reader never sees a partial result."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ortquant_fixes.errors import MissingFileError, OrtQuantError

if sys.platform != "win32":
    import fcntl


def require_writable(path: Path) -> None:
    """Raise an error if the output path cannot be written. Call this before the long work starts."""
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
    """Return whether the path is something like /dev/null or a pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def _has_room_beside(path: Path) -> bool:
    """Return whether a draft can be written in the file's folder.

    It cannot for a device, for a file that has no name but `/dev/fd/N`, or in a folder that is not writable.
    """
    return not path.exists() or (path.resolve().is_file() and _is_writable(path.resolve().parent))


def _is_held_open(path: Path) -> bool:
    """Return whether this process has the file open. On Windows this cannot tell, but replacing such a file fails."""
    wanted = path.stat()
    for descriptor in Path("/dev/fd").glob("*"):
        with suppress(OSError):  # One of them was the listing's own.
            if os.path.samestat(os.fstat(int(descriptor.name)), wanted):
                return True
    return False


def _must_stay_the_same_file(path: Path) -> bool:
    """Return whether the content must be copied into this file, as its users would not see a new file of that name.

    That is so for a file that is open. An empty file may be a temporary one that another program has made and holds
    open. A file with other hard links is replaced: those names, often backups, keep the old content.
    """
    return path.exists() and (not path.stat().st_size or not _has_room_beside(path) or _is_held_open(path))


def _write_into(draft: Path, path: Path) -> None:
    if is_device(path):
        with open(draft, "rb") as source, open(path, "wb") as device:
            shutil.copyfileobj(source, device)
        return
    old_size = path.stat().st_size
    with uninterrupted():
        try:
            _copy_from(old_size, draft, path)  # The file grows first, so that a full disk leaves the old content whole.
        except BaseException:
            os.truncate(path, old_size)
            raise
        if old_size:
            _copy_from(0, draft, path)
        os.truncate(path, draft.stat().st_size)


def _copy_from(start: int, draft: Path, path: Path) -> None:
    with open(draft, "rb") as source, open(path, "r+b") as target:
        source.seek(start)
        target.seek(start)
        shutil.copyfileobj(source, target)


def _draft_prefix(output: Path) -> str:
    return f".ortquant-{zlib.crc32(os.fsencode(output.name)):08x}-"


class Transaction:
    """Writes the files of one output as drafts first. Every path in `to_remove` is deleted at the end."""

    def __init__(self, output: Path) -> None:
        self.prefix = _draft_prefix(output)
        self.to_remove: list[Path] = []

    def draft(self, path: Path) -> Path:
        """Return a temporary path for what is to become `path`. It keeps the suffix, by which onnx chooses a format."""
        folder = path.resolve().parent if _has_room_beside(path) else Path(tempfile.gettempdir())
        self.to_remove.append(folder / f"{self.prefix}{secrets.token_hex(6)}{path.suffix}")
        return self.to_remove[-1]

    def flush(self) -> None:
        """Force the drafts to disk, so that a power cut after a rename cannot lose both the old and the new content."""
        for draft in filter(Path.exists, self.to_remove):
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())

    def replace(self, draft: Path, path: Path) -> None:
        """Rename the draft to `path`, in one step. Whoever has the old file open keeps the old content."""
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path.resolve())

    def commit(self, draft: Path, path: Path) -> None:
        """Rename the draft to `path`, or copy its content there if the file must stay the same one."""
        if not _must_stay_the_same_file(path):
            try:
                self.replace(draft, path)
                return
            except OSError as error:
                # Windows refuses to replace an open file, and Linux one that is mounted into a container.
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EBUSY) or not path.exists():
                    raise
        _write_into(draft, path)
        draft.unlink()

    def clean_up(self) -> None:
        with uninterrupted():
            while self.to_remove:
                with suppress(OSError):
                    self.to_remove.pop().unlink()


@contextmanager
def transaction(output: Path) -> Iterator[Transaction]:
    files = Transaction(output)
    try:
        yield files
    finally:
        files.clean_up()


@contextmanager
def clearing_dead_drafts(output: Path) -> Iterator[None]:
    """Delete the drafts of this output that a killed run has left. Write the output inside the block.

    Each writer holds a shared lock on the folder, so whoever gets the lock alone knows that no draft is in use.
    """
    with ExitStack() as stack:
        if sys.platform != "win32":
            with suppress(OSError):  # Not every file system has locks.
                folder = os.open(output.resolve().parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                with suppress(BlockingIOError):
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    for draft in output.resolve().parent.glob(f"{_draft_prefix(output)}*"):
                        draft.unlink()
                fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It becomes `path` if the block ends without an error."""
    if is_device(path):
        yield path
        return
    with transaction(path) as files:
        draft = files.draft(path)
        yield draft
        if path.exists():
            files.flush()
        files.commit(draft, path)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay SIGINT and SIGTERM until the block ends. This has no effect outside the main thread."""
    arrived: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    try:
        with ExitStack() as handlers:
            for number in numbers:
                if (handler := signal.getsignal(number)) is not None:  # None is one that was set outside Python.
                    handlers.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _frame: arrived.append(number))
            yield
    finally:
        for each in dict.fromkeys(arrived):
            signal.raise_signal(each)
