"""A subclass whose methods run with the fixes, whether or not those are installed."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from ortquant_fixes.patching.installer import Installer


def _with_fixes(base: type, name: str, installer: Installer) -> Callable[..., Any]:
    @wraps(getattr(base, name))
    def method(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        return installer.call_with_fixes(getattr(base, name), subject, *args, **kwargs)

    return method


def fixed_subclass(base: type, installer: Installer, *only: str) -> type:
    """It overrides the methods `only` or, without any, all of them."""
    names = only or [name for name in dir(base) if inspect.isfunction(inspect.getattr_static(base, name))]
    methods = {name: _with_fixes(base, name, installer) for name in names}
    return type(base.__name__, (base,), {**methods, "__module__": __name__})
