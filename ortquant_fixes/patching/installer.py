"""Install a catalogue's fixes, report on them, undo them, or apply them to the methods of a subclass only."""

from __future__ import annotations

import difflib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from ortquant_fixes.errors import OrtQuantError, listing, warn
from ortquant_fixes.patching import gate
from ortquant_fixes.patching.fingerprints import Fingerprints
from ortquant_fixes.patching.fix import Fix, Seam
from ortquant_fixes.patching.foreign import IS_COPY, SHIM_HOOK, own_function
from ortquant_fixes.patching.late_import import AfterImport
from ortquant_fixes.patching.selection import IN_FORCE, Entry, Selection, call, current, entering

SKIP_VARIABLE = "ORTQUANT_FIXES_SKIP"
T = TypeVar("T")
Names = Iterable[str] | str | None


class Installer:
    """Puts a catalogue's fixes in place.

    `aliases` maps a module to a second name under which the same file gets imported. That copy is patched too.
    """

    def __init__(
        self,
        catalogue: Sequence[Fix],
        version: Callable[[], str],
        fingerprints: Fingerprints,
        aliases: Mapping[str, str],
    ) -> None:
        self.catalogue, self.version, self.fingerprints, self.aliases = catalogue, version, fingerprints, aliases
        self._shims: dict[tuple[ModuleType, Seam], Shim] = {}
        self._statuses: list[gate.FixStatus] | None = None
        self._skipped: dict[str, str] = {}
        self._refused: dict[str, str] = {}  # The skipped fixes, and those that are not in `only`.
        self._for_subclasses: dict[object, Selection] = {}
        self._warned = ""
        self._complaints: set[str] = set()  # Those that were told since the last `install`.
        self._watcher = AfterImport(self._after_import)

    def install(self, only: Names = None, skip: Names = None) -> None:
        with IN_FORCE.lock:
            self._complaints.clear()
            skipped = self._skipped_by(skip, "skip=")
            self._install_all_but({**self._not_in_only(only), **skipped, **self._skipped_by_environment()})
            self._skipped = skipped
            if self._watcher not in sys.meta_path:
                sys.meta_path.insert(0, self._watcher)

    def _install_all_but(self, refused: dict[str, str]) -> None:
        statuses, broken = self._judge(refused)
        selection = self._select(statuses)
        self._warn_of_changes(selection, [status for status in statuses if status.name in broken])
        self._statuses, self._refused, IN_FORCE.installed = statuses, refused, selection
        self._watcher.names = {*self.aliases.values(), *(each.module for each in selection.patches if each.is_late)}
        self._place_shims()

    def _after_import(self) -> None:
        """Install again now that a watched module is imported, as only now can its functions be checked and patched."""
        with IN_FORCE.lock:
            if self._statuses is not None:
                self._install_all_but(self._refused)

    def _judge(self, refused: dict[str, str]) -> tuple[list[gate.FixStatus], set[str]]:
        return gate.judge(self.catalogue, self.version(), refused, self.aliases)

    def uninstall(self) -> None:
        with IN_FORCE.lock:
            self._statuses, self._skipped, self._warned, IN_FORCE.installed = None, {}, "", Selection()
            self._place_shims()
            if self._watcher in sys.meta_path:
                sys.meta_path.remove(self._watcher)

    def status(self) -> list[gate.FixStatus]:
        """Return whether each fix would be on in a call that started now, and why."""
        with IN_FORCE.lock:
            if self._statuses is None:
                statuses, _ = self._judge(self._skipped_by_environment())
                return [replace(s, active=False, reason="not installed") if s.active else s for s in statuses]
            entry = Entry(IN_FORCE.installed)
            return [_in_a_call(status, entry) if status.active else status for status in self._statuses]

    def call_with_fixes(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call the function with every fix for this release that the user has not skipped, installed or not.

        Missing shims are in place only for the length of the call. In other threads they pass every call straight on.
        """
        if current().selection in self._for_subclasses.values():
            return function(*args, **kwargs)
        with IN_FORCE.lock:
            refused = {**self._skipped, **self._skipped_by_environment()}
            key = self.version(), frozenset(refused)
            if key not in self._for_subclasses:
                self._for_subclasses[key] = self._select(self._judge(refused)[0])
        with entering(selection=self._for_subclasses[key]) as entry:
            self._place_shims(entry.selection)
            return function(*args, **kwargs)

    def _select(self, statuses: Sequence[gate.FixStatus]) -> Selection:
        active, version = {status.name for status in statuses if status.active}, self.version()
        fingerprints = self.fingerprints if self.fingerprints.apply_to(version) else None
        return Selection([fix for fix in self.catalogue if fix.name in active], version, fingerprints)

    def _warn_of_changes(self, selection: Selection, broken: Sequence[gate.FixStatus]) -> None:
        staying = [fix.cure for fix in selection.fixes.values() if not fix.can_step_aside]
        staying += [host.patches for host in selection.hosts]
        replaced = [path for parts in staying for path in selection.changed_replacements(parts)]
        news = []
        if broken:
            news.append("These fixes are left out: " + "; ".join(f"{s.name} ({s.reason})" for s in broken) + ".")
        if replaced:
            news.append(
                f"These functions have changed, and our versions still run in their place: {', '.join(replaced)}."
            )
        message = " ".join(news)
        if message and message != self._warned:
            warn(f"onnxruntime {self.version()} differs from the tested releases. {message} Upgrade ortquant-fixes.")
        self._warned = message

    def _resolve(self, names: Names, source: str) -> tuple[set[str], list[str]]:
        """Return those of the names that belong to fixes, and a message for each of the others."""
        chosen = {name.strip() for name in (names.split(",") if isinstance(names, str) else names or ())} - {""}
        known = [fix.name for fix in self.catalogue]
        complaints = [
            f"Unknown fix {name!r} in {source}; the nearest is {difflib.get_close_matches(name, known, 1, 0)[0]!r}."
            for name in sorted(chosen.difference(known))
        ]
        return chosen.intersection(known), complaints

    def _skipped_by(self, names: Names, source: str) -> dict[str, str]:
        """Return the reason for each fix to skip. An unknown name only warns, so that a fix can be retired."""
        known, complaints = self._resolve(names, source)
        for complaint in set(complaints) - self._complaints:
            warn(f"{complaint} It has no effect. `ortquant-fixes status` lists the fixes.")
        self._complaints.update(complaints)
        return dict.fromkeys(known, f"skipped by {source}")

    def _skipped_by_environment(self) -> dict[str, str]:
        return self._skipped_by(os.environ.get(SKIP_VARIABLE), SKIP_VARIABLE)

    def _not_in_only(self, only: Names) -> dict[str, str]:
        if only is None:
            return {}
        wanted, complaints = self._resolve(only, "only=")
        if complaints:
            raise OrtQuantError(f"{complaints[0]} `ortquant-fixes status` lists the fixes.")
        for fix in reversed(self.catalogue):
            if fix.name in wanted:
                wanted.update(fix.needs)
        return {fix.name: "not in only=" for fix in self.catalogue if fix.name not in wanted}

    def _place_shims(self, selection: Selection | None = None) -> None:
        """Shim the functions that these fixes patch, by default the installed ones, and restore all others."""
        with IN_FORCE.lock:
            seams = (selection or IN_FORCE.installed).patches
            wanted = [(module, seam) for seam in seams for module in gate.modules_of(seam, self.aliases)]
            for module, seam in wanted:
                if (module, seam) not in self._shims and (function := own_function(module, seam.path)):
                    self._shims[module, seam] = Shim(function, seam)
            # A running call keeps the selection that it started with, so its shims stay until it returns.
            IN_FORCE.when_idle = self._place_shims if IN_FORCE.running else None
            if not IN_FORCE.running:
                for place in set(self._shims).difference(wanted):
                    if self._shims[place].undo():
                        del self._shims[place]


def _in_a_call(status: gate.FixStatus, entry: Entry) -> gate.FixStatus:
    """Return the status of an installed fix, allowing for overridden functions and those that a release has changed."""
    fix = entry.selection.fixes[status.name]
    differs, parts = tuple(entry.differences_for(fix)), entry.parts_of(fix)
    if parts is fix.cure and not differs:
        return status
    cause = f"{listing(differs)} changed" if differs else f"{' or '.join(fix.needs)} steps aside"
    if parts is fix.cure:
        effect = "stays on, though"
    elif parts:
        effect = "only wraps, as"
    else:
        effect = "steps aside, as"
    return replace(status, active=bool(parts), reason=f"{effect} {cause}", differs=differs)


def _trampoline(*args: Any, _ortquant_fixes_call: Any = None, **kwargs: Any) -> Any:
    return _ortquant_fixes_call(*args, **kwargs)


class Shim:
    """Routes the calls of an upstream function through our patches, until `undo`.

    It keeps the function object, and swaps its code for a trampoline that calls the patches. Assigning a new function
    to the name would miss every `from module import function`, and would wrap the wrapper of any program that patched
    it before us. With a shim, our patches run inside all other wrappers, whichever program was imported first.
    """

    def __init__(self, function: Any, seam: Seam) -> None:
        self.function = function
        self.original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.original.__annotations__ = function.__annotations__
        self.original.__qualname__ = function.__qualname__
        setattr(self.original, IS_COPY, True)
        self.code = _trampoline.__code__.replace(co_name=function.__name__)
        function.__wrapped__ = self.original  # So that `inspect` still finds upstream's signature and source.
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), SHIM_HOOK: partial(call, seam, self.original)}
        function.__code__ = self.code

    def undo(self) -> bool:
        """Restore the function's code. Return False, and leave it, if another patcher has swapped the code since."""
        if self.function.__code__ is not self.code:
            return False
        self.function.__code__ = self.original.__code__
        self.function.__kwdefaults__ = self.original.__kwdefaults__
        del self.function.__wrapped__
        return True


def _with_fixes(base: type, name: str, installer: Installer) -> Callable[..., Any]:
    @wraps(getattr(base, name))
    def method(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        return installer.call_with_fixes(getattr(base, name), subject, *args, **kwargs)

    return method


def fixed_subclass(base: type, installer: Installer, *only: str) -> type:
    """Return a subclass whose methods run with the fixes, installed or not. `only` limits that to some methods."""
    names = only or [name for name in dir(base) if inspect.isfunction(inspect.getattr_static(base, name))]
    methods = {name: _with_fixes(base, name, installer) for name in names}
    return type(base.__name__, (base,), {**methods, "__module__": __name__})
