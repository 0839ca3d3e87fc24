"""Tell upstream's own code from what subclasses and other patchers have put into its classes and modules."""

from __future__ import annotations

import dataclasses
import functools
import gc
import inspect
import os
import sys
from collections.abc import Iterator
from enum import Enum
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ortquant_fixes.patching.late_import import imported

_UPSTREAM = frozenset({"onnxruntime", "symbolic_shape_infer"})  # onnxruntime.transformers imports the second by itself.
_OURS = __name__.partition(".")[0]
# Where the other names in upstream's modules come from.
_IMPORTED = frozenset({"onnx", "numpy", "ml_dtypes", "abc", "collections", "dataclasses", "enum", "pathlib", "typing"})
_KNOWN_PACKAGES = _UPSTREAM | _IMPORTED | {_OURS}
# A wrapper of one of these runs before and after the whole job, and so sees nothing of what happens in it.
_ENTRY_POINTS = frozenset({"quantize_static", "quantize_dynamic"})
_IS_FOREIGN = "_ortquant_fixes_is_foreign"
SHIM_HOOK = "_ortquant_fixes_call"  # The keyword by which a function that we have patched reaches us.


class Difference(NamedTuple):
    """A place in upstream that is not what the fixes were written for."""

    module: str
    path: str


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_foreign(value: Any) -> bool:
    """Return whether a function, class or other callable comes from neither upstream nor this package.

    functools.wraps copies a function's names, so a function is judged by its globals and by its code.
    """
    value = getattr(value, "__func__", value)
    if not isinstance(value, FunctionType):
        is_named = isinstance(value, type) or _package(type(value).__module__) == "typing"
        return not is_named or _package(value.__module__) not in _KNOWN_PACKAGES
    package, code = _package(value.__globals__.get("__name__")), value.__code__
    if package not in _UPSTREAM:
        return package not in _KNOWN_PACKAGES
    is_swapped = os.path.basename(code.co_filename) != f"{value.__globals__['__name__'].rpartition('.')[2]}.py"
    return is_swapped and SHIM_HOOK not in code.co_varnames


def is_upstream(frame: FrameType) -> bool:
    return _package(frame.f_globals.get("__name__")) in _UPSTREAM


def is_ours_or_a_library(frame: FrameType) -> bool:
    """Return whether a frame runs this package or a library that it uses, and not upstream's or the user's code."""
    package = _package(frame.f_globals.get("__name__"))
    return package in (_OURS, "google", "sympy") or package in _IMPORTED or package in sys.stdlib_module_names


def mark_as_foreign(error: Exception) -> None:
    """Mark an error as raised by the user's or another patcher's code, so that no fix catches it."""
    vars(error)[_IS_FOREIGN] = True


def is_foreign_error(error: Exception) -> bool:
    return _IS_FOREIGN in vars(error)


def _foreign_members(owner: Any) -> Iterator[str]:
    for name, value in list(vars(owner).items()):
        is_method = callable(value) or hasattr(value, "__func__")
        if is_method and not isinstance(value, type) and is_foreign(value):
            yield name


@functools.cache
def _names_in_use(module: ModuleType) -> frozenset[str]:
    """Return the names that a module's functions look up. Rebinding any other name does not affect them."""

    def nested(code: CodeType) -> Iterator[str]:
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from (*inner.co_names, *nested(inner))

    loader: Any = module.__spec__ and module.__spec__.loader
    return frozenset(nested(loader.get_code(module.__name__))) - _ENTRY_POINTS


def in_module(module_name: str) -> list[Difference]:
    """Return what others have changed in a module: rebound names, assigned methods, and classes in its registries."""
    module = imported(module_name)
    if module is None:  # This release does not have it, or nobody has imported it.
        return []
    paths = []
    for name, value in list(vars(module).items()):
        if name.endswith("Registry"):
            paths += [f"{name}.{key}" for key, entry in value.items() if is_foreign(entry)]
        elif callable(value) and is_foreign(value):
            paths += [name] if name in _names_in_use(module) else []
        elif isinstance(value, type) and value.__module__ == module_name and not _is_generated(value):
            paths += [f"{name}.{member}" for member in _foreign_members(value)]
    return [Difference(module_name, path) for path in paths]


def _is_generated(kind: type) -> bool:
    """Return whether this is a dataclass or an enum, most of whose methods Python itself writes."""
    return dataclasses.is_dataclass(kind) or issubclass(kind, Enum)


def _overrides(subject: object) -> list[Difference]:
    kinds = type(subject).__mro__
    upstream = [kind for kind in kinds if _package(kind.__module__) in _UPSTREAM]
    if not upstream or not hasattr(subject, "__dict__"):
        return []
    owners = [subject, *(kind for kind in kinds[:-1] if is_foreign(kind))]
    return [
        Difference(upstream[0].__module__, f"{type(subject).__name__}.{name}")
        for owner in owners
        for name in _foreign_members(owner)
        if hasattr(upstream[0], name)
    ]


def in_object(subject: object) -> list[Difference]:
    """Return the upstream methods that an object overrides, by its class or by its own attributes.

    The objects in its attributes count too, as a quantizer may hold someone's subclass of ONNXModel.
    """
    held = list(getattr(subject, "__dict__", {}).values())
    return [difference for each in (subject, *held) for difference in _overrides(each)]


IS_COPY = "_ortquant_fixes_is_copy"  # Marks the copy that holds the code of a function while we patch it.


def own_function(module: ModuleType, path: str) -> FunctionType | None:
    """Return the function that `module` defined as `path`, or None if a patcher replaced it and nobody kept it.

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
