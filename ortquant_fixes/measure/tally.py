"""Add up one model's losses over the samples, for each output and part."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortquant_fixes.accuracy.error import Pair
from ortquant_fixes.accuracy.pairing import as_array
from ortquant_fixes.accuracy.reference import Outputs
from ortquant_fixes.accuracy.ruin import Damage, SampleError, damage_of
from ortquant_fixes.errors import OrtQuantError, listing
from ortquant_fixes.measure.bounds import Losses
from ortquant_fixes.measure.metrics import METRICS, Loss, Metric, class_count, counted_labels
from ortquant_fixes.measure.output_layout import OutputLayout

# An output's ruin is hidden if its error is half of what tells inputs apart, and its score shows a quarter of that.
_HIDDEN_NOISE, _HIDDEN_FACTOR = 0.25, 16


class Tally:
    def __init__(self, layout: OutputLayout, metrics: Sequence[Metric]) -> None:
        self.layout, self.metrics = layout, metrics
        self.resized = Counter[str]()  # In how many samples an output's shape is not float's.
        self._rows: dict[str, dict[Metric, list[tuple[Any, Any]]]] = defaultdict(lambda: defaultdict(list))
        self._errors = defaultdict[str, list[SampleError]](list)
        self._labels = defaultdict[str, LabelCheck](LabelCheck)
        self._small = set(layout.small)

    def _add(self, key: str, metric: Metric, loss: Loss) -> None:
        if loss and (np.any(loss[0]) or np.any(loss[1])):
            self._rows[key][metric].append(loss)

    def add_pair(self, key: str, pair: Pair, metrics: Sequence[Metric], suffix: str = "") -> None:
        """Add one output's losses by those metrics, and its error for the judge of ruin."""
        if key not in self.layout.read:
            self._errors[key + suffix].append(self.layout.judge.error(key, pair))
            metrics = list(dict.fromkeys([*metrics, METRICS["sqnr" if pair.is_float else "top1"]]))
        if key in self._small:
            self._small.add(key + suffix)
        for metric in metrics:
            is_answerless = key in self.layout.read or (pair.is_float and key in self.layout.answerless)
            if not (metric.are_counts and is_answerless):
                self._add(key + suffix, metric, metric.loss(pair))
        if METRICS["accuracy_drop"] in metrics:
            self._labels[key + suffix].add(pair)

    def add(self, pairs: Mapping[str, Pair | None], expected: Outputs, actual: Outputs, suffix: str = "") -> None:
        """Add the losses of one run of both models. `suffix` marks a sample's second step."""
        for key, pair in pairs.items():
            if pair:
                self.add_pair(key, pair, self.metrics, suffix)
            elif key not in self.layout.read:
                self.resized[key + suffix] += 1
        if (task := self.layout.task) and task in self.metrics:
            for reading in self.layout.readings:
                sides = ({name: as_array(side[name]) for name in reading.outputs} for side in (expected, actual))
                self._add(reading.name + suffix, task, reading.loss(*sides))

    def fits(self, metric: Metric) -> bool:
        return any(metric in rows for rows in self._rows.values())

    def _losses(self, key: str, metric: Metric) -> Losses | None:
        rows = self._rows.get(key, {}).get(metric)
        return metric.losses(rows, evens_out=key not in self._small) if rows else None

    def agreement(self, left_out: Sequence[str]) -> dict[str, dict[str, float | None]]:
        def score(key: str, metric: Metric) -> float | None:
            losses = None if key in self.resized and not metric.reading else self._losses(key, metric)
            return None if losses is None else metric.score(losses.mean)

        return {
            key: {m.name: score(key, m) for m in self.metrics if not m.reading or m in self._rows.get(key, ())}
            for key in dict.fromkeys([*self._rows, *self.resized])
            if key not in left_out
        }

    def judged(self, metric: Metric, left_out: Sequence[str]) -> dict[str, Losses]:
        """Return the losses of the outputs that the metric fits. Refuse labels that fit none of them."""
        found = {key: each for key in self._rows if key not in left_out and (each := self._losses(key, metric))}
        unfit = [key for key in found if self._labels[key].fails]
        if unfit and len(unfit) == len(found):
            accuracies = listing([f"{self._labels[key].accuracy:.0%} for {key!r}" for key in unfit])
            raise OrtQuantError(
                f"The labels do not fit the float model, whose accuracy on them is {accuracies}, so no drop can show. "
                "Check that they count from 0, in the model's order of classes, or use the target top1."
            )
        return {key: losses for key, losses in found.items() if key not in unfit}

    def damages(self) -> dict[str, Damage]:
        """Return the damage of each output and part that no task metric scores."""
        return {key: damage_of(key, errors) for key, errors in self._errors.items()}

    def hides(self, damage: Damage, allowed: float) -> bool:
        """Return whether a few large values, or an offset, give a ruined output a good cosine and SQNR."""
        overall = self._losses(damage.output, METRICS["sqnr"])
        return overall is not None and damage.noise > max(_HIDDEN_NOISE, _HIDDEN_FACTOR * max(overall.mean, allowed))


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
        """Return whether the labels count from 1, or the float model is hardly better than chance on them."""
        if self.has_one_too_high and not self.labels[0]:
            return True
        if (total := self.labels.total()) < _LEAST_ANSWERS:
            return False
        chance = sum(count * self.answers[label] for label, count in self.labels.items()) / total**2
        return self.accuracy < min(chance + _LEAST_SKILL * (1 - chance), _SURELY_RIGHT)
