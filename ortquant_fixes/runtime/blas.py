"""Keep numpy's matrix products on one thread where they are too small to gain from more.

OpenBLAS splits all but the tiniest products among threads, which spin while they wait for each other. Thousands of
small products then take several times the CPU time, and on a busy machine twenty times the wall time.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

_WORTH_THREADS = 2**32  # Multiplications. One core takes about as long for them as idle threads spin afterwards.


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _OneThread:
    """The thread count belongs to the whole process, so the last block to end restores it."""

    def __init__(self) -> None:
        self._lock, self._blocks, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                with suppress(ImportError):  # An install with --no-deps may lack it, and only speed depends on it.
                    self._limit.enter_context(_libraries().limit(limits=1))
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._limit.close()


_ONE_THREAD = _OneThread()


@contextmanager
def one_thread_if_small(multiplications: float = 0) -> Iterator[None]:
    """Run the block's products on one thread, unless each has enough `multiplications` to gain from more."""
    with _ONE_THREAD if multiplications < _WORTH_THREADS else nullcontext():
        yield
