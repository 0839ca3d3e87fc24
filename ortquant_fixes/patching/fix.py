"""What a fix is made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Target(NamedTuple):
    """A seam: a function (`name`) or a method (`Class.name`), with the parameters that we rely on."""

    module: str
    path: str
    parameters: str = ""


@dataclass(frozen=True)
class Patch:
    """Code that runs around a target, as `around(proceed, *args, **kwargs)`.

    `releases` narrows the fix's own range, for a target that only some releases have.
    """

    target: Target
    around: Callable[..., Any]
    releases: str = ""


class Stage:
    """A point of the work at which fixes add steps. Its patches are what runs those steps."""

    def __init__(self, *patches: Patch) -> None:
        self.patches = patches


@dataclass(frozen=True)
class Step:
    stage: Stage
    run: Callable[..., Any]


@dataclass(frozen=True)
class Fix:
    """One fault and its cure. `probe` shows the fault by returning True or by raising."""

    name: str
    fault: str
    releases: str
    probe: Callable[[], bool]
    patches: tuple[Patch, ...] = ()
    steps: tuple[Step, ...] = ()
    needs: tuple[str, ...] = ()
    report: str = ""
