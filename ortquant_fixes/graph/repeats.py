"""Remove what a tool has written into a graph more than once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from ortquant_fixes.graph.edit import remove_where


def remove_repeats(field: Any, key: Callable[[Any], Hashable | None]) -> list[Any]:
    """Keep the first item with each key, and all those whose key is None. Return the keys of the removed ones."""
    seen, repeated = set(), []

    def is_repeat(item: Any) -> bool:
        found = key(item)
        if found is not None and found in seen:
            repeated.append(found)
            return True
        seen.add(found)
        return False

    remove_where(field, is_repeat)
    return repeated
