"""Find where a detector's outputs hold boxes, scores and labels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.measure.tasks.reading import Array, Arrays, Evidence, TargetSettings, are_probabilities, spelt

SCORE_COLUMNS = ("classes", "score", "objectness")
_MOST_TRIED = 8
_COLUMN = re.compile(r"(box|angle|objectness|score|label|classes|skip)(?::([1-9]\d*))?")
# Tables that have been through suppression. Those that begin with whole numbers always hold corners.
_FINISHED = (
    "box+score+label",  # YOLOv10, and Ultralytics with nms=True.
    "skip+label+box+score",  # PINTO's model zoo.
    "skip+box+label+score",  # YOLOv7.
    "skip+label+score+box",  # OpenVINO.
    "label+score+box",  # PaddleDetection.
    "box+label+score",
    "box+objectness+score+label",  # YOLOX.
    "box+angle+score+label",  # Oriented YOLOv5, and MMRotate with its labels in an output of their own.
)
_HIGH, _QUIET = 0.25, 0.01  # Scores.
_OBJECTNESS_NAMES, _ANGLE_NAMES = re.compile("obj|conf|cent(er|re)ness|score"), re.compile("angle|theta|rot")
_CLASS_NAMES = re.compile("cls|class|logit")
_GIVE_COLUMNS = "Add the layout to the target, as `,columns=box+objectness+classes:{}` or `,columns=box+classes:{}`."


def _places(columns: str, width: int) -> dict[str, slice] | None:
    """Return where each column lies, or None if the text does not fit the width. A bare `classes` takes the rest."""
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
    objectness: str = ""
    angle: str = ""
    doubt: str = ""  # Why the values do not confirm this layout.

    @property
    def outputs(self) -> list[str]:
        return list(filter(None, (self.boxes, self.angle, self.objectness, self.scores, self.labels)))

    @property
    def settings(self) -> str:
        names = {
            key: name for key in ("boxes", "angle", "objectness", "scores", "labels") if (name := getattr(self, key))
        }
        return spelt(**names, axis=self.axis, columns=self.columns)

    def tables(self, outputs: Arrays) -> Array:
        """Join the outputs into one array, with axes for the image, the candidate and the column."""
        boxes = np.moveaxis(outputs[self.boxes], self.axis, -1)
        if not boxes.size:
            return np.empty((0, 0, 0))
        parts = [boxes.reshape(len(boxes) if boxes.ndim > 2 else 1, -1, boxes.shape[-1])]
        parts += [outputs[name] for name in (self.angle, self.objectness) if name]
        if self.scores:
            parts.append(outputs[self.scores].swapaxes(-1, -2) if self.scores_come_first else outputs[self.scores])
        if self.labels:
            parts.append(outputs[self.labels])
        return np.concatenate([part.reshape(*parts[0].shape[:2], -1) for part in parts], -1, dtype=np.float32)

    def rows(self, evidence: Evidence) -> Array:
        """Return the candidates of all samples as one table."""
        samples = ({name: evidence.outputs[name][i] for name in self.outputs} for i in range(len(evidence.feeds)))
        tables = [table.reshape(-1, table.shape[-1]) for table in map(self.tables, samples) if table.size]
        return np.concatenate(tables)

    def places(self, width: int) -> dict[str, slice]:
        return _places(self.columns, width) or {}


def _is_whole(values: Array) -> bool:
    return np.array_equal(values, values.round())


def _are_scores(values: Array) -> bool:
    return are_probabilities([values[values != -1]])  # -1 marks an unused row.


def are_corners(boxes: Array) -> bool:
    """Return whether the second corner lies beyond the first. Rows that only fill the table do not count."""
    used = boxes[(boxes != boxes[:, :1]).any(1)]
    return not used.size or bool((used[:, 2:] >= used[:, :2]).all(1).mean() > 0.95)


def _fits(rows: Array, columns: str) -> bool:
    """Return whether the values are those of a table with these columns that has been through suppression."""
    if not (places := _places(columns, rows.shape[1])):
        return False
    found = {name: rows[:, place] for name, place in places.items()}
    is_ours = "angle" not in found or not _are_scores(found["angle"])
    if columns.startswith(("skip", "label")):
        is_ours = are_corners(found["box"])
    elif columns != _FINISHED[0]:  # Raw heads with a few classes, or with key points, begin alike.
        is_ours &= max(place.stop for place in places.values()) == rows.shape[1]
        if "objectness" in found:
            is_ours &= are_corners(found["box"]) and bool(_is_objectness(found["objectness"][:, 0], found["score"]))
    return (
        is_ours
        and all(_is_whole(found[name]) for name in ("skip", "label") if name in found)
        and all(_are_scores(found[name]) and found[name].any() for name in SCORE_COLUMNS if name in found)
    )


def _is_objectness(first: Array, classes: Array, is_usual: bool = True) -> bool | None:
    """Return whether `first` multiplies the classes' scores, or is one of them. None if the values do not tell.

    Where an objectness is high, some class is high too. `is_usual` is False for a shape that seldom has one.
    """
    best = classes.max(1)
    is_high, has_class = first > _HIGH, best > _HIGH
    if not is_high.any():
        return bool(np.median(best) > _HIGH)
    if is_high.all() and not has_class.all():  # YOLOv6 has a column of ones.
        return True
    share = has_class[is_high].mean()
    if share < 1 / 4:
        return False
    # Beside an objectness, classes are seldom quiet in the background. A last column that never is may be an angle.
    has_loud_end = classes.shape[1] > 1 and np.median(classes[:, -1]) > _HIGH
    rest = classes[:, :-1].max(1) if has_loud_end else best
    stand_alone = np.median(rest) < _QUIET and ((rest > _HIGH) & ~is_high).any()
    return None if share < 3 / 4 or (stand_alone and (has_loud_end or not is_usual)) else True


def _columns_of_table(rows: Array, columns_come_last: bool) -> tuple[str, str]:
    """Return the columns of a table that holds both boxes and scores, and any doubt about them."""
    if columns := next((each for each in _FINISHED if _fits(rows, each)), ""):
        return columns, ""
    width = rows.shape[1]
    count = next((place for place in range(4, width) if not _are_scores(rows[:, place])), width) - 4
    if count < 2:
        return "box+score" if count == 1 else "", ""
    verdict = _is_objectness(rows[:, 4], rows[:, 5 : 4 + count], columns_come_last)
    doubt = f"The fifth column may be an objectness or a class. {_GIVE_COLUMNS.format(count - 1, count)}"
    return f"box+objectness+classes:{count - 1}" if verdict else f"box+classes:{count}", doubt * (verdict is None)


def _with_last_columns(layout: Layout, rows: Array) -> Layout:
    """Read one more column after centres and sizes as their angle, and doubt a layout that leaves out a label."""
    if not (places := layout.places(rows.shape[1])):
        return layout
    rest = rows[:, max(place.stop for place in places.values()) :]
    if "label" not in places and any(_is_whole(each) and 0 <= each.min() < each.max() for each in rest.T[:3]):
        doubt = f"Whole numbers follow the columns {layout.columns}. Add the layout to the target, as `,columns=`."
        return replace(layout, doubt=doubt)
    if rest.shape[1] == 1 and "angle" not in places and not are_corners(rows[:, places["box"]]):
        return replace(layout, columns=f"{layout.columns}+angle")
    return layout


def _named(names: Sequence[str], pattern: re.Pattern[str]) -> str:
    return next((name for name in names if pattern.search(name.lower())), "")


def _partners(evidence: Evidence, boxes: str, axis: int, settings: TargetSettings) -> Layout:
    """Return a layout, without its columns, that names the other outputs with a value for each of these boxes."""
    shape = evidence.example(boxes).shape
    lead, width = shape[:axis] + shape[axis + 1 :], shape[axis]
    lead = lead[:2] if lead[2:] == (1,) else lead  # YOLOv4's boxes have an axis for the classes that share them.
    scores, labels, singles, come_first = [], [], [], {}
    for name in (name for name in evidence.outputs if name != boxes):
        example = evidence.example(name)
        if example.dtype.kind not in "iuf":
            continue
        is_single = example.size == math.prod(lead)
        come_first[name] = not is_single and example.shape[:-1] != lead
        if is_single and all(map(_is_whole, evidence.outputs[name])):
            labels.append(name)
        elif is_single or lead in (example.shape[:-1], example.shape[:-2] + example.shape[-1:]):
            scores.append(name)
            singles += [name] * is_single
    fitting = [*scores, *labels]
    labels.sort(key=lambda name: not re.search("label|class", name))
    label = settings.choice("labels", fitting, labels[0] if labels and width <= 6 else "")
    angle = settings.choice("angle", singles, _named(singles, _ANGLE_NAMES) if width == 4 else "")
    probable = [name for name in scores if are_probabilities(evidence.outputs[name])]
    classes = [name for name in scores if name not in singles and (name in probable or _named([name], _CLASS_NAMES))]
    scores = [name for name in scores if name not in (angle, settings.get("objectness"))]
    scores.sort(
        key=lambda n: (not label and n not in classes, n not in probable, not re.search("scor|logit|conf", n.lower()))
    )
    has_own = width > 5 or (width == 5 and _are_scores(np.take(evidence.example(boxes), 4, axis)))
    is_apart = scores and (not has_own or (width == 5 and not label and scores[0] in classes))
    chosen = settings.choice("scores", fitting, scores[0] if is_apart else "")
    layout = Layout(boxes, axis, "", chosen, label, come_first.get(chosen, False), angle=angle)
    others = [name for name in singles if name not in layout.outputs]
    if "objectness" in settings:
        named = settings.choice("objectness", [*others, "none"], "")
        return replace(layout, objectness="" if named == "none" else named)
    return _with_objectness(layout, evidence, others) if chosen and others and not label and width == 4 else layout


def _with_objectness(layout: Layout, evidence: Evidence, others: Sequence[str]) -> Layout:
    """Take the one further output with a number for each box for the objectness, if its name or values agree."""
    found = replace(layout, objectness=others[0])
    if len(others) == 1:
        values = found.rows(evidence)[:, 4 + bool(layout.angle) :]
        if _named(others, _OBJECTNESS_NAMES) or (_are_scores(values) and _is_objectness(values[:, 0], values[:, 1:])):
            return found
    doubt = (
        f"{others[0]!r} has a number for each box, which may multiply its scores. "
        f"Add `,objectness={others[0]}` or `,objectness=none` to the target."
    )
    return replace(layout, doubt=doubt)


def _with_columns(layout: Layout, evidence: Evidence, rows: Array) -> Layout:
    example = evidence.example(layout.boxes)
    if not layout.scores:
        columns, doubt = _columns_of_table(rows, layout.axis == example.ndim - 1)
        return _with_last_columns(replace(layout, columns=columns, doubt=doubt), rows)
    fifth = ["objectness" if _are_scores(rows[:, 4]) else "angle"] * (example.shape[layout.axis] == 5)
    before = ["box", *fifth, *(key for key in ("angle", "objectness") if getattr(layout, key))]
    count = rows.shape[1] - 3 - len(before) - bool(layout.labels)
    scores = "score" if count == 1 else f"classes:{count}"
    return replace(layout, columns="+".join([*before, scores, *["label"] * bool(layout.labels)]))


def _column_axes(arrays: Sequence[Array], settings: TargetSettings) -> list[int]:
    """Return the axes that may hold the columns. The likeliest is short, and has the same size in all samples."""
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


def _layouts(evidence: Evidence, settings: TargetSettings) -> Iterator[tuple[Layout, bool]]:
    """Yield the layouts that fit, the likeliest first, each with whether its scores are clearly scores."""
    names = sorted(
        evidence.outputs, key=lambda name: ("box" not in name.lower(), evidence.example(name).shape[-1:] != (4,))
    )
    for name in [settings.choice("boxes", names, "")] if "boxes" in settings else names[:_MOST_TRIED]:
        for axis in _column_axes(evidence.outputs[name], settings):
            try:
                layout = _partners(evidence, name, axis, settings)
                rows = layout.rows(evidence)
            except OrtQuantError:
                raise
            except ValueError:  # Their sizes went together in one sample by chance.
                continue
            if "columns" in settings:
                layout = replace(layout, columns=settings["columns"])
            else:
                layout = _with_columns(layout, evidence, rows)
            if places := layout.places(rows.shape[1]):
                are_scores = (_are_scores(rows[:, places[key]]) for key in places.keys() & SCORE_COLUMNS)
                yield layout, bool(layout.scores) or all(are_scores)


def find_layout(evidence: Evidence, settings: TargetSettings) -> Layout | None:
    """Return the likeliest layout. Scores are taken for logits only where no layout has probabilities."""
    first = None
    for layout, is_plain in _layouts(evidence, settings):
        if is_plain:
            return layout
        first = first or layout
    if first is None and "columns" in settings:
        raise settings.refuse("columns", "parts that fit the output's width, such as box+objectness+classes:80")
    return first
