"""`detections=`: the F1 score of a model's objects against float's, after suppression."""

from __future__ import annotations

from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ortquant_fixes.measure.tasks.box_layouts import SCORE_COLUMNS, Layout, are_corners, find_layout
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

_MOST_CANDIDATES, _MOST_OBJECTS = 3000, 300
_DENSE = 64  # With so many candidates an image, most are small and they lie all over it.
_MOST_NORMALIZED, _LEAST_PIXELS = 1.5, 24
_GRID = np.stack(np.meshgrid(*[(np.arange(24) + 0.5) / 24 - 0.5] * 2), -1).reshape(-1, 2) @ [1, 1j]


def _turned_intersections(boxes: Array, box: Array) -> Array:
    """Estimate the area that each oriented box shares with `box`, from a grid of points in the latter."""
    both = np.vstack([box, boxes])
    centres, sizes = (both[:, :2] + both[:, 2:4]) @ [0.5, 0.5j], (both[:, 2:4] - both[:, :2]) @ [1, 1j]
    turns, areas = np.exp(1j * both[:, 4]), np.zeros(len(both))
    points = centres[0] + (_GRID.real * sizes[0].real + 1j * _GRID.imag * sizes[0].imag) * turns[0]
    near = np.abs(centres - centres[0]) < (np.abs(sizes) + np.abs(sizes[0])) / 2
    seen, halves = (points - centres[near, None]) / turns[near, None], sizes[near, None] / 2
    areas[near] = ((np.abs(seen.real) <= halves.real) & (np.abs(seen.imag) <= halves.imag)).mean(1)
    return np.asarray(np.minimum(areas * sizes[0].real * sizes[0].imag, sizes.real * sizes.imag)[1:])


def _why_not_decoded(boxes: Array, has_corners: bool, is_dense: bool) -> str:
    """Return what shows that these are offsets or distances from a cell or an anchor, or else an empty text."""
    if not boxes.size:
        return ""
    first, second, extent = boxes[:, :2], boxes[:, 2:], np.quantile(boxes, 0.99)
    centres, sizes = ((first + second) / 2, second - first) if has_corners else (first, second)
    if (np.hstack([centres, sizes]) < -0.02 * abs(extent)).any(1).mean() > 0.05:
        return "many have a negative centre or size"
    if _MOST_NORMALIZED < extent < _LEAST_PIXELS:
        return f"they reach {extent:.3g}, which suits neither pixels nor shares of the image"
    if is_dense and (np.median(sizes, 0) > 0.7 * np.median(centres, 0)).all():
        return "most of them lie on top of each other"
    return ""


class Objects(NamedTuple):
    """The objects of one image, ordered by falling score."""

    corners: Array = np.empty((0, 4))  # A fifth column has the angle by which a box is turned about its centre.
    labels: Array = np.empty(0)

    def overlaps(self, corners: Array, label: float) -> Array:
        """Return each object's intersection over union with the box, or 0 if it has another class."""
        starts, ends = self.corners[:, :2], self.corners[:, 2:4]
        with np.errstate(all="ignore"):
            if self.corners.shape[1] > 4:
                both = _turned_intersections(self.corners, corners)
            else:
                both = np.maximum(np.minimum(ends, corners[2:4]) - np.maximum(starts, corners[:2]), 0).prod(1)
            areas = (ends - starts).prod(1) + (corners[2:4] - corners[:2]).prod()
            is_same = (self.corners == corners[: self.corners.shape[1]]).all(1)
            shares = np.where(is_same, 1, np.nan_to_num(both / (areas - both)))
        return np.where(self.labels == label, shares, 0)

    def suppressed(self, iou: float) -> Objects:
        kept, is_open = list[int](), np.ones(len(self.labels), bool)
        while is_open.any() and len(kept) < _MOST_OBJECTS:
            kept.append(best := int(is_open.argmax()))
            is_open &= self.overlaps(self.corners[best], self.labels[best]) <= iou
            is_open[best] = False
        return Objects(self.corners[kept], self.labels[kept])

    def matches(self, others: Objects, iou: float) -> int:
        """Count the objects that match one of `others`. Each is matched at most once."""
        is_free = np.ones(len(self.labels), bool)
        for corners, label in zip(*others, strict=True):
            if (shares := self.overlaps(corners, label) * is_free).max(initial=0) > iou:
                is_free[shares.argmax()] = False
        return int(np.count_nonzero(~is_free))


class Detections(Reading):
    NEEDS = (
        "decoded boxes and their scores, and samples in which float finds objects "
        "(`,threshold=` sets the least score, and `,columns=` gives the layout)"
    )
    SETTINGS = (
        *("threshold", "iou", "boxes", "scores", "labels", "objectness", "angle"),
        *("axis", "columns", "box", "activation", "background"),
    )

    def __init__(self, layout: Layout, evidence: Evidence, settings: TargetSettings) -> None:
        self.layout, self.name, rows = layout, layout.boxes, layout.rows(evidence)
        self.places = layout.places(rows.shape[1])
        self.threshold, self.iou = settings.number("threshold", 0.25, 0, 1), settings.number("iou", 0.5, 0, 1)
        boxes = rows[:, self.places["box"]]
        has_corners = "angle" not in self.places and are_corners(boxes)
        self.box = settings.choice("box", ("xyxy", "cxcywh", "xywh"), "xyxy" if has_corners else "cxcywh")
        self.in_degrees = "angle" in self.places and np.abs(rows[:, self.places["angle"]]).max() > 2 * np.pi
        self.scores = next(self.places[key] for key in SCORE_COLUMNS if key in self.places)
        scores = rows[:, self.scores]
        are_logits, count = not are_probabilities([scores[scores != -1]]), scores.shape[1]
        # Where the classes compete, one of them stands for "no object", and wins most rows.
        common = dominant([scores.argmax(1)]) if count > 1 else None
        competes = common is not None and (np.median(scores[:, common]) > 0 if are_logits else add_up_to_one(scores, 1))
        guess = ("softmax" if competes else "sigmoid") if are_logits else "none"
        self.activation = settings.choice("activation", ("none", "sigmoid", "softmax"), guess)
        objectness = rows[:, self.places.get("objectness", self.scores)]
        self.has_objectness_logits = not are_probabilities([objectness[objectness != -1]])
        has_background = competes and "objectness" not in self.places
        self.background = settings.index("background", count, common if has_background else None)
        self.outputs = [name for name in evidence.outputs if self._goes_with_objects(name, evidence)]
        if layout.scores:
            self.is_unmistakable = "box" in self.name.lower() or bool(np.median(boxes) > 1 and not are_logits)
        else:  # Pixels beside probabilities.
            self.is_unmistakable = bool(np.median(boxes) > 1 and len(rows) > len(evidence.feeds))
        self.doubt = layout.doubt or self._doubt(rows, evidence, settings)
        chosen = spelt(
            box=self.box, activation=self.activation, background=self.background, threshold=self.threshold, iou=self.iou
        )
        self.assumed = f"Objects are read with {layout.settings}, {chosen}."
        if others := [repr(name) for name in self.outputs if name not in layout.outputs]:
            self.assumed += f" What else belongs to each object is not judged: {', '.join(others)}."
        if rows.shape[1] > (used := max(place.stop for place in self.places.values())):
            self.assumed += f" The last {rows.shape[1] - used} columns are not judged."

    def _doubt(self, rows: Array, evidence: Evidence, settings: TargetSettings) -> str:
        """Return why the values contradict a part of the layout that the user did not give, or else an empty text."""
        boxes, scores = rows[:, self.places["box"]], self._probabilities(rows[:, self.scores])
        used = boxes[(boxes != boxes[:, :1]).any(1) & (scores.max(1) > 0)]
        is_dense = "label" not in self.places and len(used) >= _DENSE * len(evidence.feeds)
        if "box" not in settings and (reason := _why_not_decoded(used, self.box == "xyxy", is_dense)):
            return (
                f"The boxes in {self.name!r} do not look decoded, as {reason}. If they are, add their form to the "
                "target, as `,box=xyxy`, `,box=cxcywh` or `,box=xywh`. If not, export the model with its decoding, or "
                "use a metric of your own."
            )
        if "boxes" not in settings and (twin := next(iter(self._other_heads(evidence)), None)):
            return (
                f"{twin!r} may hold further objects, beside those in {self.name!r}. Use a metric of your own, or add "
                f"`,boxes={self.name}` to the target to judge only those."
            )
        shares = (scores > self.threshold).mean(0)
        stands_out = shares.max() > 1 / 2 and shares.min() < 1 / 10
        is_plain = "objectness" not in self.places and self.background is None
        if is_dense and is_plain and not settings.keys() & {"columns", "background"} and stands_out:
            return (
                f"With columns={self.layout.columns}, most candidates would be objects of class {shares.argmax()}, "
                "so that column may be something else. Add `,columns=` or `,background=` to the target."
            )
        return ""

    def _other_heads(self, evidence: Evidence) -> list[str]:
        """Return the unread outputs that are shaped like the boxes, but for their number of candidates."""
        boxes, axis = evidence.example(self.name), self.layout.axis
        others = {name: evidence.example(name) for name in evidence.outputs if name not in self.outputs}
        return [
            name
            for name, each in others.items()
            if each.dtype.kind == "f" and each.ndim == boxes.ndim and each.shape[axis] == boxes.shape[axis]
        ]

    def _goes_with_objects(self, name: str, evidence: Evidence) -> bool:
        """Return whether an output holds the objects' count, masks or key points, which change with their order."""
        own, boxes = evidence.example(name), np.moveaxis(evidence.example(self.name), self.layout.axis, -1)
        is_count = own.size <= len(boxes) and own.ndim <= 2 and own.dtype.kind in "iuf" and not (own % 1).any()
        return name in self.layout.outputs or is_count or own.shape[: boxes.ndim - 1] == boxes.shape[:-1]

    @classmethod
    def find(cls, evidence: Evidence, settings: TargetSettings) -> list[Detections]:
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
            objectness = rows[:, self.places["objectness"].start]
            best = best * ((1 + np.tanh(objectness / 2)) / 2 if self.has_objectness_logits else objectness)
        found = np.flatnonzero(best > self.threshold)
        found = found[np.argsort(-best[found], kind="stable")[:_MOST_CANDIDATES]]
        first, second = np.split(rows[found, self.places["box"]].astype(np.float64), 2, 1)
        if self.box != "xyxy":
            first = first - second / 2 if self.box == "cxcywh" else first
            second = first + second
        angles = rows[found, self.places.get("angle", slice(0))]
        corners = np.hstack([first, second, np.radians(angles) if self.in_degrees else angles])
        return Objects(corners, labels[found]).suppressed(self.iou)

    def loss(self, expected: Arrays, actual: Arrays) -> tuple[float, float]:
        sides = (map(self._objects, self.layout.tables(side)) for side in (expected, actual))
        images = list(zip_longest(*sides, fillvalue=Objects()))
        total = sum(len(first.labels) + len(second.labels) for first, second in images)
        return total - 2 * sum(second.matches(first, self.iou) for first, second in images), total
