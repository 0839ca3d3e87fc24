"""Decide which fixes the installed release needs, and whether its functions still fit their patches."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ortquant_fixes.patching.fix import Fix, Host, Part, Patch, Seam, Step
from ortquant_fixes.patching.foreign import own_function
from ortquant_fixes.patching.late_import import imported, source_file


@dataclass(frozen=True)
class FixStatus:
    """Whether one fix is on, and the reason.

    `differs` names the upstream functions that the fix relies on, and that a later release or another program changed.
    """

    name: str
    fault: str
    releases: str
    active: bool
    reason: str
    kind: str = ""
    differs: tuple[str, ...] = ()


@functools.cache
def covers(releases: str, version: str) -> bool:
    """Return whether a version is in a range such as ">=1.24,<1.28".

    A pre-release or local build counts as its release.
    """
    return Version(version).base_version in SpecifierSet(releases)


def hosts_of(parts: Iterable[Part]) -> list[Host]:
    hosts: list[Host] = []
    for part in parts:
        if isinstance(part, Step):
            hosts += part.stage.hosts
        elif isinstance(part, Host):
            hosts.append(part)
    return hosts


def patches_in(parts: Iterable[Part], version: str) -> list[Patch]:
    return [part for part in parts if isinstance(part, Patch) and covers(part.releases, version)]


def patches_of(fix: Fix, version: str) -> list[Patch]:
    """Return all patches that a fix may need on a release: those of its cure, of its fallback and of their hosts."""
    parts = [*fix.cure, *(fix.fallback or ())]
    return patches_in([*(patch for host in hosts_of(parts) for patch in host.patches), *parts], version)


def modules_of(seam: Seam, aliases: Mapping[str, str]) -> list[ModuleType]:
    """Return the imported copies of the seam's module: the one under its own name, and the one under its alias."""
    module = imported(seam.module) if seam.is_late else importlib.import_module(seam.module)
    copy = imported(aliases.get(seam.module, ""))
    # The alias is a bare name, which a module of the user's may have too.
    file = getattr(copy, "__file__", None)
    is_copy = file and os.path.realpath(file) == os.path.realpath(source_file(seam.module))
    return [each for each in (module, copy if is_copy else None) if each is not None]


def mismatch(seam: Seam, aliases: Mapping[str, str]) -> str | None:
    """Return how upstream's function differs from what its patches were written for, or None if it does not."""
    try:
        modules = modules_of(seam, aliases)
        function = own_function(modules[0], seam.path) if modules else None
    except (ImportError, AttributeError):
        return f"{seam.path} is gone"
    if function is None:
        return None  # It is not imported yet, or another patcher has put its own in that place and ours never runs.
    if function.__closure__:
        return f"{seam.path} is no longer a plain function"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    names = [p.name for p in parameters]
    expected = seam.parameters.split()
    return None if names[: len(expected)] == expected else f"{seam.path} has another signature"


def judge(
    catalogue: Sequence[Fix], version: str, refused: dict[str, str], aliases: Mapping[str, str]
) -> tuple[list[FixStatus], set[str]]:
    """Return each fix's status, and the names of those whose seam does not fit.

    `refused` maps each fix that the user does not want to the reason. A fix is also off when one that it needs is.
    """
    statuses: dict[str, FixStatus] = {}
    broken, mismatch_once = set(), functools.cache(functools.partial(mismatch, aliases=aliases))
    for fix in catalogue:
        off = refused.get(fix.name)
        if not covers(fix.releases, version):
            off = f"onnxruntime {version} is outside {fix.releases}"
        off = off or next((f"needs {name}, which is off" for name in fix.needs if not statuses[name].active), None)
        if not off:
            off = next(filter(None, (mismatch_once(patch.seam) for patch in patches_of(fix, version))), None)
            if off:
                broken.add(fix.name)
        reason = off or f"onnxruntime {version} is within {fix.releases}"
        statuses[fix.name] = FixStatus(fix.name, fix.fault, fix.releases, not off, reason, fix.kind.value)
    return list(statuses.values()), broken
