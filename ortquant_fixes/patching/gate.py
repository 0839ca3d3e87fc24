"""Decide which fixes are on for a release, and why."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ortquant_fixes.patching.fix import Fix, Patch, Target


@dataclass(frozen=True)
class FixStatus:
    """Whether one fix is on, and the reason."""

    name: str
    fault: str
    releases: str
    active: bool
    reason: str


@functools.cache
def covers(releases: str, version: str) -> bool:
    """A dev, candidate or local build counts as the release that it leads to or comes from."""
    return Version(version).base_version in SpecifierSet(releases)


def patches_of(fix: Fix, version: str) -> list[Patch]:
    patches = [*(patch for step in fix.steps for patch in step.stage.patches), *fix.patches]
    return [patch for patch in patches if covers(patch.releases, version)]


def mismatch(target: Target) -> str | None:
    """Say how a target differs from what its patches were written for."""
    try:
        found: object = importlib.import_module(target.module)
        for name in target.path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        return f"{target.path} is gone"
    if not inspect.isfunction(found):
        return f"{target.path} is no longer a plain function"
    parameters = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None  # Another patcher's wrapper, which forwards everything.
    expected = target.parameters.split()
    same_start = [p.name for p in named[: len(expected)]] == expected
    rest_optional = all(p.default is not p.empty for p in named[len(expected) :])
    return None if same_start and rest_optional else f"{target.path} has another signature"


def judge(catalogue: Sequence[Fix], version: str, refused: dict[str, str]) -> tuple[list[FixStatus], Collection[str]]:
    """Return each fix's status, and the names of those whose target has changed.

    `refused` maps the fixes that the user does not want to the reason. A fix follows those that it needs.
    """
    statuses: dict[str, FixStatus] = {}
    broken, mismatch_once = [], functools.cache(mismatch)
    for fix in catalogue:
        off = refused.get(fix.name)
        if not covers(fix.releases, version):
            off = f"onnxruntime {version} is outside {fix.releases}"
        off = off or next((f"needs {name}, which is off" for name in fix.needs if not statuses[name].active), None)
        if not off:
            off = next(filter(None, (mismatch_once(patch.target) for patch in patches_of(fix, version))), None)
            broken += [fix.name] if off else []
        reason = off or f"onnxruntime {version} is within {fix.releases}"
        statuses[fix.name] = FixStatus(fix.name, fix.fault, fix.releases, not off, reason)
    return list(statuses.values()), broken
