"""The fixes in force, and the order in which their patches and steps run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from ortquant_fixes.patching.fix import Fix, Stage, Target
from ortquant_fixes.patching.gate import patches_of


class Selection:
    """An immutable set of fixes. At a seam, stages' patches run outermost, then the others in catalogue order."""

    def __init__(self, fixes: Sequence[Fix] = (), version: str = "0") -> None:
        self.steps: dict[Stage, list[Callable[..., Any]]] = {}
        self.arounds: dict[Target, list[Callable[..., Any]]] = {}
        for step in (step for fix in fixes for step in fix.steps):
            self.steps.setdefault(step.stage, []).append(step.run)
        of_stages = {patch for stage in self.steps for patch in stage.patches}
        patches = dict.fromkeys(patch for fix in fixes for patch in patches_of(fix, version))
        for patch in sorted(patches, key=lambda patch: patch not in of_stages):
            self.arounds.setdefault(patch.target, []).append(patch.around)


_installed = Selection()
_local: ContextVar[Selection | None] = ContextVar("ortquant_fixes.selection", default=None)


def set_installed(selection: Selection) -> None:
    global _installed
    _installed = selection


@contextmanager
def using(selection: Selection) -> Iterator[None]:
    """Put a selection in force for this thread or task alone."""
    token = _local.set(selection)
    try:
        yield
    finally:
        _local.reset(token)


def current() -> Selection:
    return _local.get() or _installed


def steps(stage: Stage) -> Sequence[Callable[..., Any]]:
    return current().steps.get(stage, ())


def call(target: Target, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The one wrapper of every seam."""
    for around in reversed(current().arounds.get(target, ())):
        original = partial(around, original)
    return original(*args, **kwargs)
