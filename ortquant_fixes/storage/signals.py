"""Hold back Ctrl-C and SIGTERM during a step that must not stop halfway."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that arrives in the block takes effect after it. Only the main thread can arrange that."""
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
