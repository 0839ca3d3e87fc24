"""Find upstream's own function, also when another patcher has taken its place."""

from __future__ import annotations

import gc
import inspect
from types import FunctionType, ModuleType
from typing import Any

IS_COPY = "_ortquant_fixes_is_copy"  # Marks the copy that holds the code of a function while we patch it.


def own_function(module: ModuleType, path: str) -> FunctionType | None:
    """The function that `module` defined as `path`. None if a patcher replaced it and nobody kept it.

    Raises AttributeError if the module has no such name.
    """

    def is_it(value: Any) -> bool:
        is_own = isinstance(value, FunctionType) and value.__globals__ is vars(module)
        return is_own and value.__qualname__ == path and not hasattr(value, IS_COPY)

    found: Any = module
    for name in path.split("."):
        found = inspect.getattr_static(found, name)
    found = getattr(found, "__func__", found)
    if is_it(found):
        return found  # type: ignore[no-any-return]
    # A wrapper may keep the original anywhere, but each function refers to the globals of its module.
    return next(filter(is_it, gc.get_referrers(vars(module))), None)
