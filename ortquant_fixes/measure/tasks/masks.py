"""`mask=`: the intersection over the union of thresholded maps, or of each class's pixels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortquant_fixes.accuracy.error import choices
from ortquant_fixes.measure.tasks.reading import (
    Array,
    Arrays,
    Evidence,
    Reading,
    TargetSettings,
    add_up_to_one,
    are_probabilities,
    dominant,
    spelt,
)

_OVERSHOOT = 0.1  # Cubic resizing takes a map a little beyond its range.
_MOST_CLASSES = 160  # A map of whole numbers up to 255 with more levels than this holds shades.


def _full_scale(arrays: Sequence[Array], low: float, high: float) -> float | None:
    """Return the value that stands for certainty, 1 or 255, or None if the values show neither range."""
    if arrays[0].dtype.kind == "f" and are_probabilities(arrays):
        return 1
    return next((top for top in (1, 255) if low >= -_OVERSHOOT * top and 0.8 <= high / top <= 1 + _OVERSHOOT), None)


def _are_labels(arrays: Sequence[Array], top: float | None) -> bool:
    if not all(array.dtype.kind != "f" or np.array_equal(array, array.round()) for array in arrays):
        return False
    return top != 255 or len(np.unique(np.concatenate([np.unique(array) for array in arrays]))) <= _MOST_CLASSES


def _may_be_separate_maps(logits: Array, axis: int) -> bool:
    """Return whether most pixels are negative in every channel, which is unusual for classes that compete."""
    return bool((logits.max(axis) < 0).mean() > 1 / 2) and not (
        logits.max() <= 0 and add_up_to_one(np.exp(logits), axis)
    )


class Masks(Reading):
    NEEDS = "a score or a class for each pixel, and some pixels that are not background (see `,threshold=`)"
    SETTINGS = ("threshold", "axis", "background")

    def __init__(self, name: str, evidence: Evidence, settings: TargetSettings) -> None:
        self.name, self.outputs, arrays, example = name, [name], evidence.outputs[name], evidence.example(name)
        self.axis: int | None = None
        self.threshold: float | None = None
        low, high = (float(pick([pick(a) for a in arrays if a.size] or [0])) for pick in (np.min, np.max))
        top = _full_scale(arrays, low, high)
        if example.dtype.kind == "f":
            self._find_class_axis(evidence, settings, top)
        is_unit = top == 1 and example.dtype.kind == "f"
        if self.axis is None and ("threshold" in settings or is_unit or not _are_labels(arrays, top)):
            self.threshold = settings.number("threshold", top / 2 if top else 0)
            are_logits = low < -_OVERSHOOT * high
            if "threshold" not in settings and (low > self.threshold or not (top or are_logits)):
                self.doubt = (
                    f"{name!r} runs from {low:.3g} to {high:.3g}, which does not show where its mask begins. "
                    "Add your application's threshold to the target, as `,threshold=`."
                )
        self.background: int | None = 0
        if self.threshold is not None:
            self.assumed = f"{name!r} is read as a map, with threshold={self.threshold:g}."
            return
        count = 2**31 if self.axis is None else example.shape[self.axis]
        common = 0 if example.dtype.kind == "b" else dominant(map(self._classes, arrays))
        self.background = settings.index("background", count, common)
        layout = spelt(**({} if self.axis is None else {"axis": self.axis}), background=self.background)
        self.assumed = f"{name!r} is read as a class for each pixel, with {layout}."

    def _find_class_axis(self, evidence: Evidence, settings: TargetSettings, top: float | None) -> None:
        axis, example = evidence.class_axis(self.name, settings), evidence.example(self.name)
        if axis is None:
            return
        if "axis" in settings:
            self.axis = axis if example.shape[axis] > 1 else None
        elif "threshold" in settings:
            return
        elif top:
            self.axis = axis if add_up_to_one(example / top, axis) else None
        # Without the graph's word for it, three axes are a batch of images.
        elif example.ndim > 3 or (example.ndim == 3 and any(evidence.pairing.channels[self.name])):
            self.axis = axis
            if _may_be_separate_maps(example, axis):
                self.doubt = (
                    f"The channels of {self.name!r} may be classes or separate masks. Add `,axis={axis}` to the "
                    "target for classes, or `,threshold=0` for separate masks."
                )

    @classmethod
    def find(cls, evidence: Evidence, settings: TargetSettings) -> list[Masks]:
        names = [name for name in evidence.of_most_axes() if name not in evidence.pairing.embeddings]
        return [cls(name, evidence, settings) for name in names]

    def _classes(self, output: Array) -> Array:
        if self.axis is not None:
            return choices(np.moveaxis(output, self.axis, -1))
        return (output if self.threshold is None else choices(output, self.threshold)).ravel()

    def loss(self, expected: Arrays, actual: Arrays) -> tuple[float, float]:
        """Return the pixels that differ, and the union. A pixel that changes its class counts in both classes."""
        first, second = (self._classes(side[self.name]) for side in (expected, actual))
        shown = [np.full(a.shape, True) if self.background is None else a != self.background for a in (first, second)]
        both = np.count_nonzero((first == second) & shown[0]) if first.shape == second.shape else 0
        union = sum(map(np.count_nonzero, shown)) - both
        return float(union - both), float(union)
