"""What a fix is made of, and the hosts that it plugs into."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

Signature = TypeVar("Signature", bound=Callable[..., Any])
# Most faults are in every release since the quantizer got its present structure.
DEFAULT_RELEASES = ">=1.18"


class Seam(NamedTuple):
    """An upstream function (`name`) or method (`Class.name`) to patch, with the first parameters that it must have.

    `is_helper` marks a small function that other programs call in their own loops. It is patched only inside our calls.
    `is_late` marks one in a module that we never import. It is patched when the program imports that module.
    """

    module: str
    path: str
    parameters: str = ""
    is_helper: bool = False
    is_late: bool = False


class Code(NamedTuple):
    """A part of upstream: these modules, or only the functions and methods in them that have one of these names."""

    modules: tuple[str, ...]
    names: tuple[str, ...] = ()

    def only(self, *names: str) -> Code:
        return Code(self.modules, names)


@dataclass(frozen=True)
class Patch:
    """Code that runs around a seam, as `around(proceed, *args, **kwargs)`.

    `releases` narrows the fix's own range, for a seam that only some releases have. A patch that `replaces` may do
    the seam's work itself. It is placed inside all those that only wrap, so that it never cuts one off.
    """

    seam: Seam
    around: Callable[..., Any]
    releases: str = ""
    replaces: bool = False


@dataclass(frozen=True, eq=False)
class Host:
    """Patches that several fixes share, and that run their steps. They are in place while an active fix uses them."""

    name: str
    patches: tuple[Patch, ...]


# Gets a step's arguments before it runs. Returns a function that gets the step's result, and names what it changed.
Observer = Callable[..., Callable[[Any], Iterable[str]]]


class Stage(Generic[Signature]):
    """A point in the work of one or more hosts, at which fixes add steps of one signature."""

    def __init__(self, name: str, *hosts: Host, observer: Observer | None = None) -> None:
        self.name, self.hosts, self.observer = name, hosts, observer


@dataclass(frozen=True)
class Step(Generic[Signature]):
    stage: Stage[Signature]
    run: Signature


Part = Patch | Step[Any] | Host


class Kind(Enum):
    CORRECTNESS = "correctness"  # Upstream crashes, writes a wrong model or harms a file.
    DIAGNOSIS = "diagnosis"  # Upstream does not say what is wrong.
    SPEED = "speed"  # Upstream wastes time or memory. The bytes stay the same.


@dataclass(frozen=True, eq=False)
class Fix:
    """One fault and its cure. `probe` shows the fault by returning True or by raising.

    `relies_on` is the upstream code that the cure skips or imitates. When someone has overridden that code or a
    function that the fix replaces, or a later release has changed it, the fix steps aside. A speed fix is then off. Any
    other fix runs its `fallback`, which only wraps upstream's code. Without a fallback it stays on.

    `yields_to` is upstream code that the cure neither skips nor imitates, but cannot act beside once someone else has
    taken it over. The fix then steps aside too. A later release's changes to that code do not count.

    `needs` names the fixes without which this one is off.

    `options` are the extra options that this fix reads, and that upstream does not know.
    """

    name: str
    kind: Kind = field(default=Kind.CORRECTNESS, kw_only=True)
    fault: str
    releases: str = field(default=DEFAULT_RELEASES, kw_only=True)
    probe: Callable[[], bool]
    cure: tuple[Part, ...]
    relies_on: tuple[Code, ...] = ()
    yields_to: tuple[Code, ...] = ()
    fallback: tuple[Part, ...] | None = None
    needs: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    report: str = ""

    @property
    def can_step_aside(self) -> bool:
        return self.kind is Kind.SPEED or self.fallback is not None
