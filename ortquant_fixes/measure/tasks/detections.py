"""`detections=`: the F1 score of a model's objects against float's, after suppression."""

from __future__ import annotations

from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ortquant_fixes.measure.tasks.box_layouts import SCORE_COLUMNS, Layout, find_layout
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

_MOST_CANDIDATES, _MOST_OBJECTS = 3000, 300


class Objects(NamedTuple):
    """The surest comes first."""

    corners: Array = np.empty((0, 4))
    labels: Array = np.empty(0)

    def overlaps(self, corners: Array, label: float) -> Array:
        """Each one's intersection over union with that box, or 0 for another class."""
        with np.errstate(all="ignore"):
            sides = np.minimum(self.corners[:, 2:], corners[2:]) - np.maximum(self.corners[:, :2], corners[:2])
            both = np.maximum(sides, 0).prod(1)
            areas = (self.corners[:, 2:] - self.corners[:, :2]).prod(1) + (corners[2:] - corners[:2]).prod()
            shares = np.where((self.corners == corners).all(1), 1, np.nan_to_num(both / (areas - both)))
        return np.where(self.labels == label, shares, 0)

    def suppressed(self, iou: float) -> Objects:
        kept, is_open = list[int](), np.ones(len(self.labels), bool)
        while is_open.any() and len(kept) < _MOST_OBJECTS:
            kept.append(best := int(is_open.argmax()))
            is_open &= self.overlaps(self.corners[best], self.labels[best]) <= iou
            is_open[best] = False
        return Objects(self.corners[kept], self.labels[kept])

    def matches(self, others: Objects, iou: float) -> int:
        """Each of these is matched at most once."""
        is_free = np.ones(len(self.labels), bool)
        for corners, label in zip(*others, strict=True):
            if (shares := self.overlaps(corners, label) * is_free).max(initial=0) > iou:
                is_free[shares.argmax()] = False
        return int(np.count_nonzero(~is_free))


class Detections(Reading):
    NEEDS = (
        "decoded boxes and their scores, and samples in which float finds objects "
        "(`,threshold=` lowers the line, and `,columns=` gives the layout)"
    )
    SETTINGS = ("threshold", "iou", "boxes", "scores", "labels", "axis", "columns", "box", "activation", "background")

    def __init__(self, layout: Layout, evidence: Evidence, settings: Settings) -> None:
        self.layout, self.name, rows = layout, layout.boxes, layout.rows(evidence)
        self.places = layout.places(rows.shape[1])
        self.threshold, self.iou = settings.number("threshold", 0.25, 0, 1), settings.number("iou", 0.5, 0, 1)
        boxes = rows[:, self.places["box"]]
        is_ordered = (boxes[:, 2:] >= boxes[:, :2]).all(1).mean() > 0.95
        self.box = settings.choice("box", ("xyxy", "cxcywh", "xywh"), "xyxy" if is_ordered else "cxcywh")
        self.scores = next(self.places[key] for key in SCORE_COLUMNS if key in self.places)
        scores = rows[:, self.scores]
        are_logits, count = not are_probabilities([scores[scores != -1]]), scores.shape[1]
        # Where the classes compete, one of them stands for "no object", and wins most rows.
        common = dominant([scores.argmax(1)]) if count > 1 else None
        competes = common is not None and (np.median(scores[:, common]) > 0 if are_logits else add_up_to_one(scores, 1))
        guess = ("softmax" if competes else "sigmoid") if are_logits else "none"
        self.activation = settings.choice("activation", ("none", "sigmoid", "softmax"), guess)
        has_background = competes and "objectness" not in self.places
        self.background = settings.index("background", count, common if has_background else None)
        self.outputs = [name for name in evidence.outputs if self._goes_with_objects(name, evidence)]
        if layout.scores:
            self.is_unmistakable = "box" in self.name.lower() or bool(np.median(boxes) > 1 and not are_logits)
        else:  # Pixels beside probabilities.
            self.is_unmistakable = bool(np.median(boxes) > 1 and len(rows) > len(evidence.feeds))
        chosen = spelt(
            box=self.box, activation=self.activation, background=self.background, threshold=self.threshold, iou=self.iou
        )
        self.assumed = f"Objects are read with {layout.settings}, {chosen}."
        if others := [repr(name) for name in self.outputs if name not in layout.outputs]:
            self.assumed += f" What else belongs to each object is not judged: {', '.join(others)}."
        if rows.shape[1] > (used := max(place.stop for place in self.places.values())):
            self.assumed += f" The last {rows.shape[1] - used} columns are not judged."

    def _goes_with_objects(self, name: str, evidence: Evidence) -> bool:
        """Their count, masks or key points. These change with the objects' order and number, so cannot be compared."""
        own, boxes = evidence.example(name), np.moveaxis(evidence.example(self.name), self.layout.axis, -1)
        is_count = own.size <= len(boxes) and own.ndim <= 2 and own.dtype.kind in "iuf" and not (own % 1).any()
        return name in self.layout.outputs or is_count or own.shape[: boxes.ndim - 1] == boxes.shape[:-1]

    @classmethod
    def find(cls, evidence: Evidence, settings: Settings) -> list[Detections]:
        layout = find_layout(evidence, settings)
        return [cls(layout, evidence, settings)] if layout else []

    def _probabilities(self, scores: Array) -> Array:
        with np.errstate(all="ignore"):
            if self.activation == "softmax":
                powers = np.exp(scores - scores.max(1, keepdims=True))
                return np.asarray(powers / powers.sum(1, keepdims=True))
            return 1 / (1 + np.exp(-scores)) if self.activation == "sigmoid" else scores.copy()

    def _objects(self, rows: Array) -> Objects:
        scores = self._probabilities(rows[:, self.scores])
        if self.background is not None:
            scores[:, self.background] = 0
        labels = rows[:, self.places["label"].start] if "label" in self.places else scores.argmax(1)
        best = scores.max(1)
        if self.places.get("objectness", self.scores) != self.scores:
            best = best * self._probabilities(rows[:, self.places["objectness"]])[:, 0]
        found = np.flatnonzero(best > self.threshold)
        found = found[np.argsort(-best[found], kind="stable")[:_MOST_CANDIDATES]]
        first, second = np.split(rows[found, self.places["box"]].astype(np.float64), 2, 1)
        if self.box != "xyxy":
            first = first - second / 2 if self.box == "cxcywh" else first
            second = first + second
        return Objects(np.hstack([first, second]), labels[found]).suppressed(self.iou)

    def loss(self, expected: Arrays, actual: Arrays) -> tuple[float, float]:
        sides = (map(self._objects, self.layout.tables(side)) for side in (expected, actual))
        images = list(zip_longest(*sides, fillvalue=Objects()))
        total = sum(len(first.labels) + len(second.labels) for first, second in images)
        return total - 2 * sum(second.matches(first, self.iou) for first, second in images), total
