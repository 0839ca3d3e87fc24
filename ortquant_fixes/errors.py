"""The errors and the one warning category of this package."""

from __future__ import annotations

import difflib
import functools
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate, takewhile

_NOT_THE_USER = ("ortquant_fixes", "onnxruntime", "contextlib")
_MOST_SUGGESTIONS = 5
_CHARACTERS_PER_ITEM, _LONGEST_ITEM, _LONGEST_WARNING = 40, 600, 950
_LOG = logging.getLogger("ortquant_fixes")


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def one_line(error: BaseException, most: int = 500) -> str:
    return " ".join(str(error).split())[:most] or type(error).__name__


def _shortened(text: str, most: int) -> str:
    """Cut out the middle of a long text, as its start says what happened and its end what to do."""
    return text if len(text) <= most else f"{text[: most // 2 - 3]} ... {text[3 - most // 2 :]}"


def listing(items: Sequence[str], most: int = 5) -> str:
    """Join up to `most` items, or fewer if they are long, and count the others. The debug log gets them all."""
    lengths = accumulate(len(item) + len(", ") for item in items[:most])
    count = max(1, sum(length <= most * _CHARACTERS_PER_ITEM for length in lengths))
    text = _shortened(", ".join(items[:count]), _LONGEST_ITEM)
    if len(items) > count:
        text += f" and {len(items) - count} more"
    if _LOG.isEnabledFor(logging.DEBUG) and text != (whole := ", ".join(items)):
        _LOG.debug("The whole list: %s", printable(whole))
    return text


class OrtQuantError(ValueError):
    """The input cannot be used, or the result must not be written."""

    def __str__(self) -> str:
        return printable(super().__str__())


class MissingFileError(OrtQuantError, FileNotFoundError):
    """A file does not exist. This is a FileNotFoundError too, which is what callers of onnxruntime catch."""


def explained(cause: Exception, message: str) -> OrtQuantError:
    """Return an error with our message. It also has the class of `cause`, so that a caller's `except` still works."""
    is_onnxruntimes = type(cause).__module__.startswith("onnxruntime") or type(cause) is RuntimeError
    kind: type = type(cause)
    return _also(kind)(message) if is_onnxruntimes else OrtQuantError(message)


@functools.cache
def _also(kind: type) -> type[OrtQuantError]:
    def as_plain_error(error: OrtQuantError) -> tuple[type, tuple[object, ...]]:
        return OrtQuantError, error.args  # Pickle cannot find a class that is made here.

    return type("OrtQuantError", (OrtQuantError, kind), {"__reduce__": as_plain_error})


class OrtQuantWarning(UserWarning):
    """Something was done differently from what was asked, or the result needs the user's attention."""


_COLLECTED: ContextVar[list[str] | None] = ContextVar("ortquant_fixes.warnings", default=None)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Collect this thread's warnings from this package in a list, instead of issuing them."""
    token = _COLLECTED.set(messages := list[str]())
    try:
        yield messages
    finally:
        _COLLECTED.reset(token)


def _abridged(message: str) -> str:
    """Shorten a long warning to its first sentence and as many of the last as fit, which describe the final result."""
    if len(message) <= _LONGEST_WARNING:
        return message
    _LOG.debug("The whole warning: %s", message)
    first, *others = re.split(r"(?<=\.) (?=[A-Z0-9])", message)
    first, pointer = _shortened(first, _LONGEST_WARNING // 3), "The debug log of 'ortquant_fixes' has the rest."
    room = _LONGEST_WARNING - len(first) - len(pointer)
    while len(others) > 1 and len(" ".join(others)) > room:
        del others[0]
    return " ".join(filter(None, [first, _shortened(" ".join(others), room), pointer]))


def warn(message: str) -> None:
    """Issue an OrtQuantWarning that points at the user's line which called onnxruntime or this package."""
    if (messages := _COLLECTED.get()) is not None:
        messages.append(printable(message))
        return
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = sum(1 for _ in takewhile(lambda name: name.partition(".")[0] in _NOT_THE_USER, modules))
    warnings.warn(_abridged(printable(message)), OrtQuantWarning, stacklevel=ours + 1)


def warn_of_unknown(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    """Warn of each name in `given` that is not in `known`, and suggest the most similar one that is."""
    unknown = [str(name) for name in dict.fromkeys(given) if name not in known]
    if not unknown:
        return
    by_lower = {name.lower(): name for name in known}
    entries = [repr(name) for name in unknown]
    for index, name in enumerate(unknown[:_MOST_SUGGESTIONS]):
        if nearest := difflib.get_close_matches(name.lower(), by_lower, 1):
            entries[index] += f" (did you mean {by_lower[nearest[0]]!r}?)"
    warn(f"Unknown {kind}, which has no effect: {listing(entries, _MOST_SUGGESTIONS)}.")
