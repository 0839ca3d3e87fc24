"""Route the calls of an upstream function through our patches, and undo that exactly.

A shim keeps the function object and swaps its code for a trampoline, which calls our patches. Assigning a new function
to the name would miss every `from module import function`, and would wrap the wrapper of any program that patched it
before us. With a shim, our patches run inside all other wrappers, whichever program was imported first.
"""

from __future__ import annotations

from functools import partial
from types import FunctionType
from typing import Any

from ortquant_fixes.patching.fix import Target
from ortquant_fixes.patching.foreign import SHIM_HOOK
from ortquant_fixes.patching.originals import IS_COPY
from ortquant_fixes.patching.selection import call


def _trampoline(*args: Any, _ortquant_fixes_call: Any = None, **kwargs: Any) -> Any:
    return _ortquant_fixes_call(*args, **kwargs)


class Shim:
    def __init__(self, function: Any, target: Target) -> None:
        self.function = function
        self.original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.original.__annotations__ = function.__annotations__
        self.original.__qualname__ = function.__qualname__
        setattr(self.original, IS_COPY, True)
        self.code = _trampoline.__code__.replace(co_name=function.__name__)
        function.__wrapped__ = self.original  # So that `inspect` still finds upstream's signature and source.
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), SHIM_HOOK: partial(call, target, self.original)}
        function.__code__ = self.code

    def undo(self) -> bool:
        """Return False when another patcher has since swapped the code too, which then stays theirs."""
        if self.function.__code__ is not self.code:
            return False
        self.function.__code__ = self.original.__code__
        self.function.__kwdefaults__ = self.original.__kwdefaults__
        del self.function.__wrapped__
        return True
