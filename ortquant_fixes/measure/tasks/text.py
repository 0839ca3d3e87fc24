"""`text=`: one less the edit distance between the sequences that greedy CTC decoding gives, per character."""

from __future__ import annotations

from itertools import zip_longest

import numpy as np

from ortquant_fixes.accuracy.error import choices
from ortquant_fixes.accuracy.pairing import batch_sizes
from ortquant_fixes.measure.tasks.reading import Array, Arrays, Evidence, Reading, TargetSettings, dominant, spelt


def edit_distance(first: Array, second: Array) -> int:
    if np.array_equal(first, second):
        return 0
    row = places = np.arange(len(second) + 1)
    for count, item in enumerate(first, 1):
        row = np.append(count, np.minimum(row[1:] + 1, row[:-1] + (second != item)))
        row = np.minimum.accumulate(row - places) + places  # Insertions.
    return int(row[-1])


class Text(Reading):
    NEEDS = "a score for each step and character, or a character for each step"
    SETTINGS = ("axis", "time", "blank")
    UNSEEN_SHARE = 1 / 2  # Misread lines keep much of their text.

    def __init__(self, name: str, evidence: Evidence, settings: TargetSettings) -> None:
        self.name, self.outputs, example = name, [name], evidence.example(name)
        self.axis = evidence.class_axis(name, settings) if example.dtype.kind == "f" else None
        others = [axis for axis in range(example.ndim) if axis != self.axis]
        # Time comes last, unless that axis is as long as the batch and an earlier one is not.
        shapes = [
            (each.shape, {1} | batch_sizes(f)) for f, each in zip(evidence.feeds, evidence.outputs[name], strict=True)
        ]
        unlike_batch = [axis for axis in others if any(shape[axis] not in sizes for shape, sizes in shapes)]
        self.time = settings.index("time", example.ndim, (unlike_batch or others)[-1]) or 0
        if self.time == self.axis:
            raise settings.refuse("time", "another axis than that of the characters")
        common = dominant(self._steps(each) for each in evidence.outputs[name])
        count = 2**31 if self.axis is None else example.shape[self.axis]
        self.blank = settings.index("blank", count, common or 0)
        layout = spelt(**({} if self.axis is None else {"axis": self.axis}), time=self.time, blank=self.blank)
        self.assumed = f"{name!r} is read as CTC text, with {layout}."

    @classmethod
    def find(cls, evidence: Evidence, settings: TargetSettings) -> list[Text]:
        def has_steps(name: str) -> bool:
            if (example := evidence.example(name)).dtype.kind != "f":
                return example.ndim > 0 and example.size > 1
            is_embedding = name in evidence.pairing.embeddings
            return example.ndim > 1 and not is_embedding and evidence.class_axis(name, settings) is not None

        return [cls(name, evidence, settings) for name in evidence.of_most_axes() if has_steps(name)]

    def _steps(self, output: Array) -> Array:
        """Return the class at each step, with a row for each line of text."""
        if not output.size:
            return np.empty((0, 0), int)
        if self.axis is None:
            return np.moveaxis(output, self.time, -1).reshape(-1, output.shape[self.time])
        return choices(np.moveaxis(output, (self.time, self.axis), (-2, -1))).reshape(-1, output.shape[self.time])

    def _lines(self, output: Array) -> list[Array]:
        merged = (row[np.append(True, row[1:] != row[:-1])] for row in self._steps(output))
        return [line if self.blank is None else line[line != self.blank] for line in merged]

    def loss(self, expected: Arrays, actual: Arrays) -> tuple[float, float]:
        lines = list(zip_longest(*(self._lines(side[self.name]) for side in (expected, actual)), fillvalue=np.empty(0)))
        return sum(edit_distance(*each) for each in lines), sum(max(map(len, each)) for each in lines)
