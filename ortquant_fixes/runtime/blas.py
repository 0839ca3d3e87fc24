"""Keep numpy's matrix products on one thread where they are too small to gain from more.

OpenBLAS splits all but the tiniest products among threads, which spin while they wait for each other. Thousands of
small products then take several times the CPU time, and on a busy machine twenty times the wall time.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

_WORTH_THREADS = 2**32  # Multiplications. One core takes about as long for them as idle threads spin afterwards.


class _ThreadLimit:
    """The thread count belongs to the whole process, so the last block to end restores it."""

    def __init__(self, library: Any, pattern: str) -> None:
        self.get, self._set = (getattr(library, pattern.format(verb)) for verb in ("get", "set"))
        self._lock, self._blocks, self._before = threading.Lock(), 0, 1

    def enter(self) -> None:
        with self._lock:
            if not self._blocks:
                self._before = self.get()
                self._set(1)
            self._blocks += 1

    def leave(self) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._set(self._before)


@functools.cache
def _thread_limit() -> _ThreadLimit | None:
    """Find the OpenBLAS that numpy has loaded. Return None if numpy uses another library."""
    # Outside Windows, a module also gives the symbols of the libraries that it is linked to.
    module, package = importlib.import_module("numpy.linalg._umath_linalg"), Path(np.__file__).parent
    files = [getattr(module, "__file__", ""), *package.parent.glob("numpy.libs/*openblas*.dll")]
    for file, prefix, suffix in product([*files, *package.glob(".libs/*openblas*.dll")], ("scipy_", ""), ("64_", "")):
        with suppress(OSError, AttributeError):
            return _ThreadLimit(ctypes.CDLL(str(file)), f"{prefix}openblas_{{}}_num_threads{suffix}")
    return None


@contextmanager
def one_thread_if_small(multiplications: float = 0) -> Iterator[None]:
    """Run the block's products on one thread, unless each has enough `multiplications` to gain from more."""
    limit = _thread_limit() if multiplications < _WORTH_THREADS else None
    if limit:
        limit.enter()
    try:
        yield
    finally:
        if limit:
            limit.leave()
