"""Put one wrapper on a function or a method, and take it off exactly."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType, ModuleType
from typing import Any

from ortquant_fixes.patching.fix import Target
from ortquant_fixes.patching.selection import call

_ORIGINAL = "_ortquant_fixes_original"


def unshimmed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function behind our wrapper. functools.wraps copies attributes, so the wrapper names itself too."""
    wrapper, original = getattr(function, _ORIGINAL, (None, None))
    return original if wrapper is function else function  # type: ignore[return-value]


class AttributeShim:
    def __init__(self, owner: Any, name: str, target: Target) -> None:
        self.owner, self.name = owner, name
        self.before = vars(owner).get(name)
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # An inherited method is looked up late, as someone may patch the base class after us.
            method = original if self.before else getattr(super(owner, owner), name)
            return call(target, method, *args, **kwargs)

        setattr(wrapper, _ORIGINAL, (wrapper, original))
        static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        self.ours = staticmethod(wrapper) if static else wrapper
        setattr(owner, name, self.ours)

    def undo(self) -> bool:
        """Return False when another patcher has since taken the place, which then stays theirs."""
        if vars(self.owner).get(self.name) is not self.ours:
            return False
        if self.before is None:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.before)
        return True


def _trampoline(*args: Any, _ortquant_fixes_call: Any = None, **kwargs: Any) -> Any:
    return _ortquant_fixes_call(*args, **kwargs)


class FunctionShim:
    """Swaps a function's code, as rebinding its name would miss every `from module import function`."""

    def __init__(self, function: Any, target: Target) -> None:
        self.function = function
        self.attributes = dict(vars(function))
        self.original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.code = _trampoline.__code__.replace(co_name=function.__name__)
        function.__signature__ = inspect.signature(function)
        setattr(function, _ORIGINAL, (function, self.original))
        hook = partial(call, target, self.original)
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_ortquant_fixes_call": hook}
        function.__code__ = self.code

    def undo(self) -> bool:
        if self.function.__code__ is not self.code:
            return False
        self.function.__code__ = self.original.__code__
        self.function.__kwdefaults__ = self.original.__kwdefaults__
        for name in {"__signature__", _ORIGINAL} - set(self.attributes):
            delattr(self.function, name)
        return True


def shim(module: ModuleType, target: Target) -> AttributeShim | FunctionShim:
    owner, _, name = target.path.rpartition(".")
    if owner:
        return AttributeShim(getattr(module, owner), name, target)
    if getattr(module, name).__closure__:  # Another patcher's wrapper: code with free variables cannot be swapped.
        return AttributeShim(module, name, target)
    return FunctionShim(getattr(module, name), target)
