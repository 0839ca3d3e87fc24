"""Install a catalogue's fixes, report on them, and undo them."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.patching import gate
from ortquant_fixes.patching.fix import Fix, Target
from ortquant_fixes.patching.late_import import AfterImport
from ortquant_fixes.patching.selection import Selection, set_installed
from ortquant_fixes.patching.shims import AttributeShim, FunctionShim, shim

SKIP_VARIABLE = "ORTQUANT_FIXES_SKIP"
Names = Iterable[str] | str | None


class Installer:
    """`twins` maps a module to the other name under which the same file also gets imported."""

    def __init__(self, catalogue: Sequence[Fix], version: Callable[[], str], twins: Mapping[str, str]) -> None:
        self.catalogue, self.version, self.twins = catalogue, version, twins
        self._lock = threading.RLock()
        self._shims: dict[tuple[ModuleType, Target], AttributeShim | FunctionShim] = {}
        self._statuses: list[gate.FixStatus] | None = None
        self._selection = Selection()
        self._watcher = AfterImport(list(twins.values()), self._place_shims)

    def install(self, only: Names = None, skip: Names = None) -> None:
        with self._lock:
            statuses, broken = self._judge(only, skip)
            if broken and statuses != self._statuses:
                reasons = "; ".join(f"{s.name} ({s.reason})" for s in statuses if s.name in broken)
                warn(f"Fixes left out on onnxruntime {self.version()}: {reasons}. Upgrade ortquant-fixes.")
            self._statuses, self._selection = statuses, self._select(statuses)
            set_installed(self._selection)
            self._place_shims()
            if self._watcher not in sys.meta_path:
                sys.meta_path.insert(0, self._watcher)

    def uninstall(self) -> None:
        with self._lock:
            self._statuses, self._selection = None, Selection()
            set_installed(self._selection)
            self._place_shims()
            if self._watcher in sys.meta_path:
                sys.meta_path.remove(self._watcher)

    def status(self) -> list[gate.FixStatus]:
        with self._lock:
            if self._statuses is not None:
                return list(self._statuses)
            statuses, _ = self._judge(None, None)
            return [replace(s, active=False, reason="not installed") if s.active else s for s in statuses]

    def applicable(self) -> Selection:
        """What a plain `install()` would put in force."""
        with self._lock:
            return self._select(self._judge(None, None)[0])

    def _select(self, statuses: Sequence[gate.FixStatus]) -> Selection:
        active = {status.name for status in statuses if status.active}
        return Selection([fix for fix in self.catalogue if fix.name in active], self.version())

    def _known(self, names: Names, source: str) -> set[str]:
        chosen = {name.strip() for name in (names.split(",") if isinstance(names, str) else names or ())} - {""}
        known = [fix.name for fix in self.catalogue]
        if unknown := sorted(chosen.difference(known)):
            raise OrtQuantError(f"Unknown fix {unknown[0]!r} in {source}. The fixes are: {', '.join(known)}.")
        return chosen

    def _judge(self, only: Names, skip: Names) -> tuple[list[gate.FixStatus], set[str]]:
        refused = {}
        if only is not None:
            wanted = self._known(only, "only=")
            for fix in reversed(self.catalogue):
                if fix.name in wanted:
                    wanted.update(fix.needs)
                else:
                    refused[fix.name] = "not in only="
        for names, source in ((skip, "skip="), (os.environ.get(SKIP_VARIABLE), SKIP_VARIABLE)):
            refused.update(dict.fromkeys(self._known(names, source), f"skipped by {source}"))
        statuses, broken = gate.judge(self.catalogue, self.version(), refused)
        return statuses, set(broken)

    def _modules(self, name: str) -> list[ModuleType]:
        module = importlib.import_module(name)
        twin = sys.modules.get(self.twins.get(name, ""))
        same_file = twin is not None and os.path.realpath(twin.__file__ or "") == os.path.realpath(str(module.__file__))
        return [module, twin] if twin is not None and same_file else [module]

    def _place_shims(self) -> None:
        with self._lock:
            wanted = [(module, target) for target in self._selection.arounds for module in self._modules(target.module)]
            for place in set(self._shims).difference(wanted):
                # A shim that someone wrapped stays, idle, and serves again after the next install.
                if self._shims[place].undo():
                    del self._shims[place]
            for place in wanted:
                if place not in self._shims:
                    self._shims[place] = shim(*place)
