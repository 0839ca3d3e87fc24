"""Find where a detector's outputs hold boxes, scores and labels."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ortquant_fixes.measure.tasks.reading import Array, Arrays, Evidence, Settings, are_probabilities, spelt

SCORE_COLUMNS = ("classes", "score", "objectness")
_MOST_TRIED = 8
_COLUMN = re.compile(r"(box|objectness|score|label|classes|skip)(?::([1-9]\d*))?")
# Of tables that have been through suppression: YOLOv10's, YOLOv7's, OpenVINO's and PaddleDetection's.
_FINISHED = ("box+score+label", "skip+box+label+score", "skip+label+score+box", "label+score+box")


def _places(columns: str, width: int) -> dict[str, slice] | None:
    """None unless the text is well formed and fits the width. `classes` without a number takes all that is left."""
    places, start = {}, 0
    for match in map(_COLUMN.fullmatch, columns.split("+")):
        if match is None:
            return None
        stop = start + (4 if match[1] == "box" else int(match[2] or (width - start if match[1] == "classes" else 1)))
        if not start < stop <= width:
            return None
        places[match[1]], start = slice(start, stop), stop
    return places if "box" in places and places.keys() & SCORE_COLUMNS else None


@dataclass(frozen=True)
class Layout:
    """The outputs, side by side, make a table with a row for each candidate object."""

    boxes: str
    axis: int  # That of the columns, in `boxes`.
    columns: str = ""
    scores: str = ""
    labels: str = ""
    scores_come_first: bool = False  # Whether their classes lie before their boxes.

    @property
    def outputs(self) -> list[str]:
        return list(filter(None, (self.boxes, self.scores, self.labels)))

    @property
    def settings(self) -> str:
        names = {key: name for key in ("boxes", "scores", "labels") if (name := getattr(self, key))}
        return spelt(**names, axis=self.axis, columns=self.columns)

    def tables(self, outputs: Arrays) -> Array:
        """Image, row, column."""
        boxes = np.moveaxis(outputs[self.boxes], self.axis, -1)
        if not boxes.size:
            return np.empty((0, 0, 0))
        parts = [boxes.reshape(len(boxes) if boxes.ndim > 2 else 1, -1, boxes.shape[-1])]
        if self.scores:
            parts.append(outputs[self.scores].swapaxes(-1, -2) if self.scores_come_first else outputs[self.scores])
        if self.labels:
            parts.append(outputs[self.labels])
        return np.concatenate([part.reshape(*parts[0].shape[:2], -1) for part in parts], -1, dtype=np.float32)

    def rows(self, evidence: Evidence) -> Array:
        """Those of all the samples."""
        samples = ({name: evidence.outputs[name][i] for name in self.outputs} for i in range(len(evidence.feeds)))
        tables = [table.reshape(-1, table.shape[-1]) for table in map(self.tables, samples) if table.size]
        return np.concatenate(tables)

    def places(self, width: int) -> dict[str, slice]:
        return _places(self.columns, width) or {}


def _is_whole(values: Array) -> bool:
    return np.array_equal(values, values.round())


def _are_scores(values: Array) -> bool:
    return are_probabilities([values[values != -1]])  # -1 marks an unused row.


def _columns_of_table(rows: Array, columns_come_last: bool) -> str:
    width = rows.shape[1]
    for columns in _FINISHED:
        if places := _places(columns, width):
            whole = (rows[:, places[name]] for name in ("skip", "label") if name in places)
            if all(map(_is_whole, whole)) and _are_scores(scores := rows[:, places["score"]]) and scores.any():
                return columns
    count = next((place for place in range(4, width) if not _are_scores(rows[:, place])), width) - 4
    if count < 2:
        return "box+score" if count == 1 else ""
    # YOLOv5 and its kin have their columns last. Where the first score is high, that of some class is too.
    likely = rows[rows[:, 4] > rows[:, 4].max() / 2, 5 : 4 + count]
    if columns_come_last and likely.size and np.median(likely.max(1)) > rows[:, 4].max() / 4:
        return f"box+objectness+classes:{count - 1}"
    return f"box+classes:{count}"


def _partners(evidence: Evidence, boxes: str, axis: int, settings: Settings) -> tuple[str, str, bool]:
    """The outputs with the scores and the labels of these boxes, and whether the scores' classes come first."""
    shape = evidence.example(boxes).shape
    lead = shape[:axis] + shape[axis + 1 :]
    scores, labels, come_first = [], [], {}
    for name in (name for name in evidence.outputs if name != boxes):
        example = evidence.example(name)
        if example.dtype.kind not in "iuf":
            continue
        is_single = example.size == np.prod(lead)
        come_first[name] = not is_single and example.shape[:-1] != lead
        if is_single and all(map(_is_whole, evidence.outputs[name])):
            labels.append(name)
        elif is_single or lead in (example.shape[:-1], example.shape[:-2] + example.shape[-1:]):
            scores.append(name)
    scores.sort(
        key=lambda name: (not are_probabilities(evidence.outputs[name]), not re.search("scor|logit|conf", name))
    )
    labels.sort(key=lambda name: not re.search("label|class", name))
    fitting = [*scores, *labels]
    chosen = settings.choice("scores", fitting, scores[0] if scores and shape[axis] == 4 else "")
    label = settings.choice("labels", fitting, labels[0] if labels and shape[axis] <= 5 else "")
    return chosen, label, come_first.get(chosen, False)


def _column_axes(arrays: Sequence[Array], settings: Settings) -> list[int]:
    """The likeliest comes first: there are more candidates than columns, and the columns' number never changes."""
    example = max(arrays, key=np.size)
    if (
        example.dtype.kind != "f"
        or example.ndim < 2
        or not example.size
        or any(a.ndim != example.ndim for a in arrays if a.size)
    ):
        return []
    axes = [settings.index("axis", example.ndim, 0) or 0] if "axis" in settings else [example.ndim - 1, 1]
    fixed = (axis for axis in axes if all(a.shape[axis] == example.shape[axis] >= 4 for a in arrays if a.size))
    return sorted(dict.fromkeys(fixed), key=lambda axis: max(example.shape[axis], 7))


def _layouts(evidence: Evidence, settings: Settings) -> Iterator[tuple[Layout, bool]]:
    """Those that fit, the likeliest first, and whether its scores are probabilities or an output of their own."""
    names = sorted(
        evidence.outputs, key=lambda name: ("box" not in name.lower(), evidence.example(name).shape[-1:] != (4,))
    )
    for name in [settings.choice("boxes", names, "")] if "boxes" in settings else names[:_MOST_TRIED]:
        for axis in _column_axes(evidence.outputs[name], settings):
            scores, labels, come_first = _partners(evidence, name, axis, settings)
            try:
                rows = Layout(name, axis, "", scores, labels, come_first).rows(evidence)
            except ValueError:  # Their sizes went together in one sample by chance.
                continue
            width, example = rows.shape[1], evidence.example(name)
            if "columns" in settings:
                columns = settings["columns"]
            elif scores:
                count = width - 4 - bool(labels)
                columns = ("box+score" if count == 1 else f"box+classes:{count}") + "+label" * bool(labels)
            else:
                columns = _columns_of_table(rows, axis == example.ndim - 1)
            if places := _places(columns, width):
                are_scores = (_are_scores(rows[:, places[key]]) for key in places.keys() & SCORE_COLUMNS)
                yield Layout(name, axis, columns, scores, labels, come_first), bool(scores) or all(are_scores)


def find_layout(evidence: Evidence, settings: Settings) -> Layout | None:
    """The user's columns may fit either axis, so scores are taken for logits only where none has probabilities."""
    first = None
    for layout, is_plain in _layouts(evidence, settings):
        if is_plain:
            return layout
        first = first or layout
    if first is None and "columns" in settings:
        raise settings.refuse("columns", "parts that fit the output's width, such as box+objectness+classes:80")
    return first
