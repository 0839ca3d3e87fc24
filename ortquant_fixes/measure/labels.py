"""Whether labels name a model's classes. If they do not, a ruined model loses no accuracy."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from ortquant_fixes.accuracy.error import Pair
from ortquant_fixes.measure.metrics import class_count, counted_labels

_LEAST_ANSWERS = 20
_LEAST_SKILL, _SURELY_RIGHT = 0.1, 0.9


class LabelCheck:
    """Collects the float model's answers for one output."""

    def __init__(self) -> None:
        self.answers, self.labels, self.right = Counter[Any](), Counter[Any](), 0
        self.has_one_too_high = False

    def add(self, pair: Pair) -> None:
        if pair.labels is not None and (counted := counted_labels(pair)) is not None:
            answers, labels = pair.answers[0][counted], pair.labels.ravel()[counted]
            self.answers.update(answers.tolist())
            self.labels.update(labels.tolist())
            self.has_one_too_high |= pair.is_float and bool((pair.labels == class_count(pair)).any())
            self.right += int(np.count_nonzero(answers == labels))

    @property
    def accuracy(self) -> float:
        return self.right / max(self.labels.total(), 1)

    @property
    def fails(self) -> bool:
        """Whether the labels count from 1, or float does hardly better than answers that are unrelated to them."""
        if self.has_one_too_high and not self.labels[0]:
            return True
        if (total := self.labels.total()) < _LEAST_ANSWERS:
            return False
        chance = sum(count * self.answers[label] for label, count in self.labels.items()) / total**2
        return self.accuracy < min(chance + _LEAST_SKILL * (1 - chance), _SURELY_RIGHT)
