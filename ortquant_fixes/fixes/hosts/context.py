"""State that a fix keeps for a while: during a `with` block, or between its steps in one quantization."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


@contextmanager
def bound(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def swapped(owner: Any, **attributes: Any) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)


class StateKey(Generic[T]):
    """Identifies one entry in a `PlanState`. Its type parameter is the type of that entry."""


class PlanState:
    """Holds what fixes keep between their steps, each value under a `StateKey` that its fix defines."""

    def __init__(self) -> None:
        self._values: dict[object, object] = {}

    def __getitem__(self, key: StateKey[T]) -> T:
        return cast(T, self._values[key])

    def __setitem__(self, key: StateKey[T], value: T) -> None:
        self._values[key] = value

    def get(self, key: StateKey[T]) -> T | None:
        return cast("T | None", self._values.get(key))

    def setdefault(self, key: StateKey[T], default: T) -> T:
        return cast(T, self._values.setdefault(key, default))
