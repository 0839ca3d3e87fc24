"""Progress bars, which show on a terminal and never in a pipe."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], what: str) -> Iterable[T]:
    return tqdm(items, desc=what, disable=None, leave=False, delay=0.3)  # type: ignore[no-any-return, unused-ignore]
