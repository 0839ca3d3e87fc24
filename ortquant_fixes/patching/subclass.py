"""Give a subclass the patches of its base, without touching the base."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from ortquant_fixes.patching.fix import Target
from ortquant_fixes.patching.selection import Selection, call, using
from ortquant_fixes.patching.shims import unshimmed


def _override(base: type, name: str, target: Target, selection: Selection) -> Callable[..., Any]:
    @wraps(getattr(base, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        with using(selection):
            return call(target, unshimmed(getattr(base, name)), *args, **kwargs)

    return method


def fixed_subclass(base: type, selection: Selection) -> type:
    """A subclass whose methods run the selection's patches once, whether or not shims are installed."""
    methods: dict[str, Any] = {}
    for target in selection.arounds:
        owner, _, name = target.path.rpartition(".")
        if owner == base.__name__:
            method = _override(base, name, target, selection)
            static = isinstance(inspect.getattr_static(base, name), staticmethod)
            methods[name] = staticmethod(method) if static else method
    return type(base.__name__, (base,), methods)
