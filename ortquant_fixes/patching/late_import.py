"""Run a callback once a module has been imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class AfterImport(MetaPathFinder):
    """For `sys.meta_path`. It watches the top-level names in `names`."""

    def __init__(self, names: Sequence[str], callback: Callable[[], None]) -> None:
        self.names, self.callback = names, callback

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname in self.names else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        callback = self.callback

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                callback()

        spec.loader = Loader(fullname, spec.loader.path)
        return spec
