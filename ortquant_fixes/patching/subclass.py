"""Give a subclass the patches of its base, without touching the base."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import wraps
from typing import Any

from ortquant_fixes.patching.fix import Target
from ortquant_fixes.patching.originals import own_function
from ortquant_fixes.patching.selection import Selection, call, current, entering
from ortquant_fixes.patching.shims import is_shimmed


def _override(base: type, target: Target, select: Callable[[], Selection]) -> Callable[..., Any]:
    name = target.path.rpartition(".")[2]
    original = own_function(sys.modules[target.module], target.path)

    @wraps(getattr(base, name))
    def method(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if current().subject is subject else entering(subject, select()):
            inherited = getattr(base, name)
            if original and is_shimmed(original):  # The shim runs the patches.
                return inherited(subject, *args, **kwargs)
            return call(target, inherited, subject, *args, **kwargs)

    return method


def fixed_subclass(base: type, targets: Iterable[Target], select: Callable[[], Selection]) -> type:
    """A subclass whose methods run the patches of `select()` once, whether or not shims are installed."""
    owners = {kind.__name__ for kind in base.__mro__}
    methods = {}
    for target in targets:
        owner, _, name = target.path.rpartition(".")
        if owner in owners and not isinstance(inspect.getattr_static(base, name), staticmethod):
            methods[name] = _override(base, target, select)
    return type(base.__name__, (base,), {**methods, "__module__": __name__})
