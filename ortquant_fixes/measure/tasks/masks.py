"""`mask=`: the intersection over the union of thresholded maps, or of each class's pixels."""

from __future__ import annotations

import numpy as np

from ortquant_fixes.accuracy.error import choices
from ortquant_fixes.measure.tasks.reading import (
    Array,
    Arrays,
    Evidence,
    Reading,
    Settings,
    add_up_to_one,
    are_probabilities,
    dominant,
    spelt,
)


class Masks(Reading):
    NEEDS = "a score or a class for each pixel, and some pixels that are not background (`,threshold=` moves the line)"
    SETTINGS = ("threshold", "axis", "background")

    def __init__(self, name: str, evidence: Evidence, settings: Settings) -> None:
        self.name, self.outputs, arrays, example = name, [name], evidence.outputs[name], evidence.example(name)
        self.axis: int | None = None
        self.threshold: float | None = None
        if example.dtype.kind == "f":
            axis, is_unit = evidence.class_axis(name, settings), are_probabilities(arrays)
            if "axis" in settings:
                has_classes = example.shape[axis or 0] > 1
            elif axis is None or "threshold" in settings:
                has_classes = False
            elif is_unit:
                has_classes = add_up_to_one(example, axis)
            else:  # Without the graph's word for it, three axes are a batch of images.
                has_classes = example.ndim > 3 or (example.ndim == 3 and any(evidence.pairing.channels[name]))
            if has_classes:
                self.axis = axis
            elif is_unit or "threshold" in settings or not all(np.array_equal(a, a.round()) for a in arrays):
                self.threshold = settings.number("threshold", 0.5 if is_unit else 0)
        self.background: int | None = 0
        if self.threshold is not None:
            self.assumed = f"{name!r} is read as a map, with threshold={self.threshold:g}."
            return
        count = 2**31 if self.axis is None else example.shape[self.axis]
        common = 0 if example.dtype.kind == "b" else dominant(map(self._classes, arrays))
        self.background = settings.index("background", count, common)
        layout = spelt(**({} if self.axis is None else {"axis": self.axis}), background=self.background)
        self.assumed = f"{name!r} is read as a class for each pixel, with {layout}."

    @classmethod
    def find(cls, evidence: Evidence, settings: Settings) -> list[Masks]:
        names = [name for name in evidence.of_most_axes() if name not in evidence.pairing.embeddings]
        return [cls(name, evidence, settings) for name in names]

    def _classes(self, output: Array) -> Array:
        if self.axis is not None:
            return choices(np.moveaxis(output, self.axis, -1))
        return (output if self.threshold is None else choices(output, self.threshold)).ravel()

    def loss(self, expected: Arrays, actual: Arrays) -> tuple[float, float]:
        """A pixel that changes its class is in the union of both classes."""
        first, second = (self._classes(side[self.name]) for side in (expected, actual))
        shown = [np.full(a.shape, True) if self.background is None else a != self.background for a in (first, second)]
        both = np.count_nonzero((first == second) & shown[0]) if first.shape == second.shape else 0
        union = sum(map(np.count_nonzero, shown)) - both
        return float(union - both), float(union)
