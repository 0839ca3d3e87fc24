"""Show the progress of long work on standard error: as a bar on a terminal, and as a line now and then in a pipe."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 5


def _with_lines(items: Iterable[T], what: str) -> Iterator[T]:
    total, last_line = f" of {len(items)}" if isinstance(items, Sized) else "", time.perf_counter()
    for number, item in enumerate(items, 1):
        if time.perf_counter() > last_line + _SECONDS_BETWEEN_LINES:
            print(f"{what}: {number}{total}", file=sys.stderr, flush=True)
            last_line = time.perf_counter()
        yield item


def progress(items: Iterable[T], what: str) -> Iterable[T]:
    """Return the same items. Work that ends within seconds shows nothing in a pipe."""
    if sys.stderr is None:  # As in a program without a console.
        return items
    if not sys.stderr.isatty():
        return _with_lines(items, what)
    return tqdm(items, desc=what, leave=False, delay=0.3)  # type: ignore[no-any-return, unused-ignore]
