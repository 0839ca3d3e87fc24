"""The fixes in force for one call into upstream, and the order in which their patches and steps run.

A `Selection` is the set of fixes that the user installed. Each call of a patched onnxruntime function from the user's
code starts an `Entry`, which keeps that selection until the call returns.

A fix "steps aside" for a call when the upstream code that it relies on has been overridden by someone else, or has
changed in a later release. It then runs its fallback, or nothing. The `Entry` decides that, once for each fix.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec

from ortquant_fixes.patching import foreign
from ortquant_fixes.patching.fingerprints import Fingerprints
from ortquant_fixes.patching.fix import Code, Fix, Part, Patch, Seam, Signature, Stage, Step
from ortquant_fixes.patching.foreign import Difference
from ortquant_fixes.patching.gate import hosts_of, patches_in
from ortquant_fixes.patching.late_import import imported
from ortquant_fixes.patching.runner import name_patch, run_step

P = ParamSpec("P")


class Selection:
    """An immutable set of fixes. `fingerprints` is None on releases before the newest tested one."""

    def __init__(self, fixes: Sequence[Fix] = (), version: str = "0", fingerprints: Fingerprints | None = None) -> None:
        self.fixes, self.version, self.fingerprints = {fix.name: fix for fix in fixes}, version, fingerprints
        owned = [(fix, part) for fix in fixes for part in (*fix.cure, *(fix.fallback or ()))]  # Parts with their fix.
        self.hosts = list(dict.fromkeys(hosts_of(part for _, part in owned)))
        self.steps: dict[Stage[Any], list[tuple[Fix, Step[Any]]]] = {}
        for fix, part in dict.fromkeys(owned):
            if isinstance(part, Step):
                self.steps.setdefault(part.stage, []).append((fix, part))
        patches: list[tuple[Fix | None, Patch]] = [
            *((None, patch) for host in self.hosts for patch in patches_in(host.patches, version)),
            *((fix, patch) for fix, part in dict.fromkeys(owned) for patch in patches_in([part], version)),
        ]
        # From the outside in: the hosts' patches, those of the fixes in catalogue order, and last the replacements.
        self.patches: dict[Seam, list[tuple[Fix | None, Patch]]] = {}
        for owner, patch in sorted(patches, key=lambda pair: pair[1].replaces):
            self.patches.setdefault(patch.seam, []).append((owner, patch))

    def changed_in(self, module: str) -> list[Difference]:
        paths = self.fingerprints.changed_in(module) if self.fingerprints else []
        return [Difference(module, path) for path in paths]

    def has_changed(self, seam: Seam) -> bool:
        return Difference(seam.module, seam.path) in self.changed_in(seam.module)

    def changed_replacements(self, parts: Sequence[Part]) -> list[str]:
        replaced = (patch.seam for patch in patches_in(parts, self.version) if patch.replaces)
        in_use = (seam for seam in replaced if not seam.is_late or imported(seam.module))
        return [seam.path for seam in in_use if self.has_changed(seam)]


def _within(code: Code, differences: Sequence[Difference]) -> list[str]:
    inside = (each.path for each in differences if each.module in code.modules)
    return [path for path in inside if not code.names or path.rpartition(".")[2] in code.names]


class Entry:
    """One call into upstream, with the fixes that apply to it. `subject` is the object whose method was called.

    Answers are cached, so a fix is either on or off for the whole call.
    """

    def __init__(self, selection: Selection, subject: object = None, outer: Entry | None = None) -> None:
        self.selection, self.subject, self._outer = selection, subject, outer
        self._in_modules: dict[str, list[Difference]] = outer._in_modules if outer else {}
        self._in_objects: list[Difference] | None = None
        self._parts: dict[Fix, tuple[Part, ...]] = {}
        self._steps: dict[Stage[Any], list[Any]] = {}
        self._arounds: dict[Seam, list[Callable[..., Any]]] = {}

    def _overrides(self) -> list[Difference]:
        if self._in_objects is None:
            self._in_objects = [*(self._outer._overrides() if self._outer else ()), *foreign.in_object(self.subject)]
        return self._in_objects

    def foreign_in(self, code: Code) -> list[str]:
        """Return the places in this code that a subclass, another patcher or a registered class has overridden."""
        for module in code.modules:
            if module not in self._in_modules:
                self._in_modules[module] = foreign.in_module(module)
        in_modules = (each for module in code.modules for each in self._in_modules[module])
        return _within(code, [*in_modules, *self._overrides()])

    def differences_in(self, code: Code) -> list[str]:
        """Return the places in this code that are overridden, or that have changed since the newest tested release."""
        changed = [each for module in code.modules for each in self.selection.changed_in(module)]
        return [*self.foreign_in(code), *_within(code, changed)]

    def differences_for(self, fix: Fix) -> list[str]:
        relied_on = (path for code in fix.relies_on for path in self.differences_in(code))
        taken_over = (path for code in fix.yields_to for path in self.foreign_in(code))
        return list(dict.fromkeys([*self.selection.changed_replacements(fix.cure), *relied_on, *taken_over]))

    def parts_of(self, fix: Fix) -> tuple[Part, ...]:
        """Return the parts of a fix that run in this call: its cure, its fallback, or none."""
        if fix not in self._parts:
            needed = (self.selection.fixes[name] for name in fix.needs)
            steps_aside = fix.can_step_aside and (
                self.differences_for(fix) or any(self.parts_of(other) is not other.cure for other in needed)
            )
            self._parts[fix] = (fix.fallback or ()) if steps_aside else fix.cure
        return self._parts[fix]

    def steps(self, stage: Stage[Signature]) -> list[Signature]:
        if stage not in self._steps:
            owned = self.selection.steps.get(stage, ())
            self._steps[stage] = [partial(run_step, fix, step) for fix, step in owned if step in self.parts_of(fix)]
        return self._steps[stage]

    def arounds(self, seam: Seam) -> list[Callable[..., Any]]:
        """Return the patches that run around a seam in this call, innermost first."""
        if seam not in self._arounds:
            owned = reversed(self.selection.patches.get(seam, ()))
            arounds = [patch.around for fix, patch in owned if fix is None or patch in self.parts_of(fix)]
            if self.selection.has_changed(seam):
                arounds = [partial(_if_arguments_are_known, around) for around in arounds]
            self._arounds[seam] = arounds
        return self._arounds[seam]


def _if_arguments_are_known(around: Callable[..., Any], proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the patch, unless the call has an argument that a later release added. Then call upstream directly."""
    try:
        inspect.signature(around).bind(proceed, *args, **kwargs)
    except TypeError:
        return proceed(*args, **kwargs)
    return around(proceed, *args, **kwargs)


class InForce:
    """The installed selection, and the count of running calls, which need their shims until they return."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.installed = Selection()
        self.running = 0
        self.when_idle: Callable[[], None] | None = None


IN_FORCE = InForce()
_entry: ContextVar[Entry | None] = ContextVar("ortquant_fixes.entry", default=None)


@contextmanager
def entering(subject: object = None, selection: Selection | None = None) -> Iterator[Entry]:
    """Start a call on this thread. Inside another call, it keeps that one's selection."""
    outer = _entry.get()
    with IN_FORCE.lock:
        IN_FORCE.running += 1
        entry = Entry(selection or (outer.selection if outer else IN_FORCE.installed), subject, outer)
    token = _entry.set(entry)
    try:
        yield entry
    finally:
        _entry.reset(token)
        with IN_FORCE.lock:
            IN_FORCE.running -= 1
            if IN_FORCE.when_idle and not IN_FORCE.running:
                IN_FORCE.when_idle()


def current() -> Entry:
    return _entry.get() or Entry(IN_FORCE.installed)


def steps(stage: Stage[Signature]) -> Sequence[Signature]:
    return current().steps(stage)


def run_steps(stage: Stage[Callable[P, Any]], *args: P.args, **kwargs: P.kwargs) -> None:
    for step in steps(stage):
        step(*args, **kwargs)


def call(seam: Seam, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an upstream function inside its patches. Every shim comes through here."""
    entry = _entry.get()
    subject = args[0] if args and "." in seam.path else None
    if entry is None and seam.is_helper:
        return original(*args, **kwargs)
    if entry is None or (subject is not None and subject is not entry.subject):
        with entering(subject):
            return call(seam, original, *args, **kwargs)
    for around in entry.arounds(seam):
        original = partial(around, original)
    try:
        return original(*args, **kwargs)
    except Exception as error:
        name_patch(error)
        raise


def original_of(proceed: Callable[..., Any]) -> Callable[..., Any]:
    """Return the upstream function that `proceed` leads to."""
    while isinstance(proceed, partial):
        proceed = proceed.args[-1]
    return proceed


def bind(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Return the arguments of a call by name, with the defaults of the upstream function that `proceed` leads to."""
    arguments = inspect.signature(original_of(proceed)).bind(*args, **kwargs)
    arguments.apply_defaults()
    return arguments
