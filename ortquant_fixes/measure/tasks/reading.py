"""What the tasks share: the float outputs that show a layout, and the settings with which the user corrects it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.accuracy.pairing import Pairing
from ortquant_fixes.errors import OrtQuantError, listing
from ortquant_fixes.runtime.sessions import Feed

Array = NDArray[Any]
Arrays = Mapping[str, Array]
_ROUNDING = 1e-3


class TargetSettings(dict[str, str]):
    """What follows a target's value, as in `mask=0.9,threshold=0.3`."""

    def refuse(self, key: str, wanted: str) -> OrtQuantError:
        return OrtQuantError(f"The target's setting {key}={self[key]} does not fit. Give {wanted}.")

    def number(self, key: str, default: float, low: float = -math.inf, high: float = math.inf) -> float:
        try:
            value = float(self.get(key, default))
        except ValueError:
            value = math.nan
        if not low < value < high:
            raise self.refuse(key, "a number" + (f" between {low:g} and {high:g}" if math.isfinite(low) else ""))
        return value

    def index(self, key: str, count: int, default: int | None) -> int | None:
        """Return a setting that names one of `count` axes or classes. It may be negative, or `none`."""
        if key not in self:
            return default
        if self[key].lower() == "none" and key != "axis":
            return None
        if not (self[key].removeprefix("-").isdecimal() and -count <= int(self[key]) < count):
            raise self.refuse(key, f"a whole number from {-count} to {count - 1}")
        return int(self[key]) % count

    def choice(self, key: str, choices: Sequence[str], default: str) -> str:
        if key in self and self[key] not in choices:
            raise self.refuse(key, f"one of {listing(choices, 10)}")
        return self.get(key, default)


@dataclass(frozen=True)
class Evidence:
    """The float model's outputs on a few samples."""

    pairing: Pairing
    feeds: Sequence[Feed]
    outputs: Mapping[str, Sequence[Array]]

    def example(self, name: str) -> Array:
        return max(self.outputs[name], key=np.size)

    def class_axis(self, name: str, settings: TargetSettings) -> int | None:
        arrays = self.outputs[name]
        feed, array = max(zip(self.feeds, arrays, strict=True), key=lambda each: each[1].size)
        return settings.index("axis", array.ndim, self.pairing.class_axis(name, feed, array))

    def of_most_axes(self) -> list[str]:
        """Return the numeric outputs with the most axes, or at least three. The others hold lengths or counts."""
        ranks = {name: min(a.ndim, 3) for name in self.outputs if (a := self.example(name)).dtype.kind in "biuf"}
        return [name for name, rank in ranks.items() if rank == max(ranks.values())]


def are_probabilities(arrays: Iterable[Array]) -> bool:
    return all(array.min(initial=0) >= -_ROUNDING and array.max(initial=0) <= 1 + _ROUNDING for array in arrays)


def add_up_to_one(scores: Array, axis: int) -> bool:
    return are_probabilities([scores]) and np.allclose(scores.sum(axis, np.float64), 1, atol=10 * _ROUNDING)


def dominant(classes: Iterable[Array]) -> int | None:
    """Return the class that is over twice as common as any other, as a blank or a background is, or else None."""
    values, counts = np.unique(np.concatenate([each.ravel() for each in classes]), return_counts=True)
    order = np.argsort(-counts)
    return (
        int(values[order[0]]) if len(order) == 1 or (order.size and counts[order[0]] > 2 * counts[order[1]]) else None
    )


def spelt(**settings: object) -> str:
    """Return the settings as the user would write them after a target."""
    return ", ".join(f"{key}={'none' if value is None else value}" for key, value in settings.items())


class Reading(ABC):
    """One task's way to read some outputs. `assumed` says in words and in settings how it reads them."""

    NEEDS: ClassVar[str]
    SETTINGS: ClassVar[tuple[str, ...]]
    UNSEEN_SHARE: ClassVar[float] = 1
    name: str  # Of the output under which the score is shown.
    outputs: list[str]  # The outputs that it scores.
    assumed: str
    doubt = ""  # If the values do not confirm the guessed layout: why, and which setting settles it.

    @classmethod
    @abstractmethod
    def find(cls, evidence: Evidence, settings: TargetSettings) -> Sequence[Reading]:
        """Return a reading for each output, or group of outputs, that has this task's form."""

    @abstractmethod
    def loss(self, expected: Arrays, actual: Arrays) -> tuple[float, float]:
        """Return the number of objects, characters or pixels that differ in one sample, and their total."""
