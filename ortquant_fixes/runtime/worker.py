"""The child process that holds our sessions, so that a kernel which crashes or hangs cannot end the user's program.

Each thread has one worker. It is started on first use, serves later calls too, and ends by itself when it is idle.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortquant_fixes.runtime import server

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from ortquant_fixes.runtime.server import serve; serve()"
_PIPE_BYTES = 2**20
_REASONS = {server.EXIT_TIME: "it ran for too long", server.EXIT_MEMORY: "it took too much memory"}
_of_thread = threading.local()


class WorkerError(Exception):
    """The worker process ended in the middle of a request."""

    def __init__(self, status: int | None) -> None:
        super().__init__(_REASONS.get(status or 0, f"onnxruntime crashed with the exit status {status}") + ".")
        self.was_idle = status == server.EXIT_IDLE


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.wait()
    else:  # A forked copy of the owner must leave its worker alone.
        process.returncode = 0
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()


class Worker:
    def __init__(self) -> None:
        flags = ["-B"] if sys.dont_write_bytecode else []
        self._process: Any = subprocess.Popen(
            [sys.executable, *flags, "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=sys.prefix,  # Windows cannot delete a process's working folder.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the caller to handle.
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        if sys.platform == "linux":
            import fcntl

            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                with suppress(OSError):  # Large tensors pass twice as fast, if the system allows it.
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._owner, self._lock, self._is_ready = os.getpid(), threading.Lock(), False
        self._to_close: list[int] = []
        self.stop = weakref.finalize(self, _stop, self._process, self._owner)

    @property
    def is_alive(self) -> bool:
        return os.getpid() == self._owner and self._process.poll() is None

    def is_ready(self) -> bool:
        """Wait until the process has started, and return whether it did. Earlier output, as of a hook, is skipped."""
        self._is_ready = self._is_ready or any(line.endswith(server.READY) for line in self._process.stdout)
        return self._is_ready

    def _exchange(self, method: str, arguments: tuple[Any, ...], limits: server.Limits | None = None) -> Any:
        try:
            server.send(self._process.stdin, (method, arguments, limits))
            return server.receive(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self.stop()
            raise WorkerError(self._process.returncode) from None
        except BaseException:  # As on Ctrl-C. The answer may be half read.
            self.stop()
            raise

    def call(self, method: str, *arguments: Any, limits: server.Limits | None = None) -> Any:
        """Call a method of `server.Sessions` in the worker, and return its result or raise its error."""
        with self._lock:
            answer = self._exchange(method, arguments, limits)
        self._close_pending()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self, number: int) -> None:
        """Close a session. The garbage collector may call this during a request, and it is then done after that."""
        self._to_close.append(number)
        self._close_pending()

    def _close_pending(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                with suppress(WorkerError):
                    while self._to_close and self.is_alive:
                        self._exchange("close", (self._to_close.pop(),))
            finally:
                self._lock.release()


def start() -> Worker | None:
    """Start this thread's worker if it has none, without waiting for it. Return None where none can be started."""
    worker: Worker | None = getattr(_of_thread, "worker", None)
    if worker and worker.is_alive:
        return worker
    # In a frozen or an embedding program, `sys.executable` is that program.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith(("python", "pypy")):
        return None
    try:
        worker = _of_thread.worker = Worker()
    except OSError:
        return None
    return worker


def ready() -> Worker | None:
    """Return this thread's worker once it takes requests, or None where there can be none."""
    worker = start()
    return worker if worker and worker.is_ready() else None
