"""Run a callback once a module has been imported, and leave it to the program whether that ever happens."""

from __future__ import annotations

import ast
import importlib
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_MAIN_GUARD = ast.dump(ast.parse('__name__ == "__main__"', mode="eval").body)
_TAKE_IMPORTED_NAMES = (
    "globals().update(each for each in vars(__import__('importlib').import_module({!r})).items() if each[0][0] != '_')"
)
_unfinished: set[str] = set()


def imported(name: str) -> ModuleType | None:
    """Return the module if the program has imported it and its code has run to the end, and otherwise None."""
    return None if name in _unfinished else sys.modules.get(name)


def source_file(name: str) -> Path:
    """Return where a module's source file would be, importing only its top-level package."""
    if file := getattr(sys.modules.get(name), "__file__", None):
        return Path(file).with_suffix(".py")
    top, *rest = name.split(".")
    package = importlib.import_module(top)
    return Path(package.__path__[0], *rest).with_suffix(".py") if rest else source_file(top)


class _Loader:
    """Wraps a module's real loader, and runs the callback after the module's code."""

    def __init__(self, loader: Any, name: str, callback: Callable[[], None]) -> None:
        self._loader, self._name, self._callback = loader, name, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        _unfinished.add(self._name)
        try:
            self._loader.exec_module(module)
        finally:
            _unfinished.discard(self._name)
        self._callback()

    def get_code(self, name: str) -> Any:
        """Return the code for `python -m`, changed so that it calls the patched functions.

        A module that is run defines its functions and calls them in one go, which leaves no moment to patch them. So
        its block under `if __name__ == "__main__"` first swaps them for those of the imported module. A module outside
        a package is left alone, as it may be a script of the user's.
        """
        source = self._loader.get_source(name) if "." in name else None
        if source is None:
            return self._loader.get_code(name)
        tree = ast.parse(source)
        for statement in tree.body:
            if isinstance(statement, ast.If) and ast.dump(statement.test) == _MAIN_GUARD:
                statement.body[:0] = ast.parse(_TAKE_IMPORTED_NAMES.format(name)).body
        return compile(tree, self._loader.get_filename(name), "exec", dont_inherit=True)


class AfterImport(MetaPathFinder):
    """A finder for `sys.meta_path` that reports the import of the modules in `names`. Other finders still load them."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback = callback
        self.names: Collection[str] = ()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = list(sys.meta_path) if fullname in self.names else []
        if self not in finders:
            return None
        behind = (finder for finder in finders[finders.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(fullname, path, target) for finder in behind)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, fullname, self.callback)  # type: ignore[assignment]
        return spec
