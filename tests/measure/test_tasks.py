"""The targets in a task's own terms. The models pass their inputs on, so that a test writes both models' outputs."""

import numpy as np
import onnx
import pytest
from support import needs_quantizer, refuses

from ortquant_fixes import compare, quantize_to_target
from ortquant_fixes.fixes import probing
from ortquant_fixes.measure import report
from ortquant_fixes.measure.tasks.text import edit_distance
from ortquant_fixes.measure.timing import Speed

TYPES = {"f": "float", "i": "int64", "b": "bool"}


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr("ortquant_fixes.measure.comparison.time_against", lambda *_: Speed(2, 1.9, 2.1))


def judged(target, expected, actual, count=3):
    sides = [side if isinstance(side, dict) else {"y": side} for side in (expected, actual)]
    feed = {
        f"{prefix}_{name}": np.asarray(value, {"f": "f4", "i": "i8", "b": "?"}[np.asarray(value).dtype.kind])
        for prefix, side in zip("ab", sides, strict=True)
        for name, value in side.items()
    }

    def typed(name, array):
        return f"{TYPES[array.dtype.kind]}[{', '.join('?' * array.ndim)}] {name}"

    for prefix in "ab":
        inputs = ", ".join(typed(*each) for each in feed.items())
        outputs = ", ".join(typed(name, feed[f"a_{name}"]) for name in sides[0])
        body = " ".join(f"{name} = Identity({prefix}_{name})" for name in sides[0])
        onnx.save(probing.model(f"g ({inputs}, float[1] n) => ({outputs}) {{ {body} }}"), f"{prefix}.onnx")
    return compare("a.onnx", "b.onnx", [feed | {"n": np.float32([n])} for n in range(count)], target=target)


# Corners, score, class. The second is a weaker twin of the first, and the last is too weak.
OBJECTS = [
    (100, 100, 140, 140, 0.9, 0),
    (102, 100, 142, 140, 0.6, 0),
    (300, 200, 360, 240, 0.8, 1),
    (9, 9, 12, 12, 0.1, 1),
]
MOVED = [OBJECTS[1], (340, 200, 400, 240, 0.8, 1), (100, 100, 140, 140, 0.7, 2)]  # One of three matches one of two.


def parts(objects, rows=12):
    table = np.array([*objects, *[(50, 50, 60, 60, 0.01, 0)] * (rows - len(objects))])
    corners, score, label = table[None, :, :4], table[None, :, 4:5], table[None, :, 5:]
    centred = np.concatenate([corners[..., :2] / 2 + corners[..., 2:] / 2, corners[..., 2:] - corners[..., :2]], -1)
    return corners, centred, score, label, label == np.arange(3)


def join(*columns):
    return np.concatenate(columns, -1)


def logits(probabilities):
    return np.log(probabilities + 1e-3) + 5


LAYOUTS = {
    "yolov8": lambda _, centred, score, __, hot: join(centred, hot * score).swapaxes(1, 2),
    "yolov8-transposed": lambda _, centred, score, __, hot: join(centred / 640, hot * score),
    "yolov8-seg": lambda corners, centred, score, _, hot: join(centred, hot * score, -corners).swapaxes(1, 2),
    "yolov5": lambda _, centred, score, __, hot: join(centred, score, hot * 0.99),
    "yolov10": lambda corners, _, score, label, __: join(corners, score, label),
    "yolov7": lambda corners, _, score, label, __: join(0 * label, corners, label, score)[0],
    "paddle": lambda corners, _, score, label, __: join(label, score, corners)[0],
    "yolov5-channels-first": lambda _, centred, score, __, hot: join(centred, score, hot * 0.99).swapaxes(1, 2),
    "yolov6": lambda _, centred, score, __, hot: join(centred, score**0, hot * score),
    "yolox-suppressed": lambda corners, _, score, label, __: join(corners, score, 0.99 * score**0, label)[0],
    "pinto": lambda corners, _, score, label, __: join(0 * label, label, corners, score)[0],
    "label-before-score": lambda corners, _, score, label, __: join(corners, label, score),
    "yolov4": lambda corners, _, score, __, hot: {"boxes": corners[:, :, None] / 640, "confs": hot * score},
    "objectness-apart": lambda corners, _, score, __, hot: {"p": score, "q": corners, "r": hot * 0.99},
    "objectness-logits": lambda corners, _, score, __, hot: {
        "obj": np.log(score / (1 - score)),
        "boxes": corners,
        "cls": hot * 0.99,
    },
    "classes-apart": lambda corners, _, score, __, hot: {"boxes": join(corners, score), "r": hot * 0.99},
    "mmdet": lambda corners, _, score, label, __: {"dets": join(corners, score), "labels": label[..., 0].astype(int)},
    "torchvision": lambda corners, _, score, label, __: {
        "p": label.ravel().astype(int),
        "q": corners[0],
        "r": score.ravel(),
    },
    "ssd": lambda corners, _, score, __, hot: {"s": join(1 - score, hot * score), "boxes": corners / 640},
    "classes-first": lambda corners, _, score, __, hot: {"s": (hot * score).swapaxes(1, 2), "boxes": corners},
    "detr": lambda _, centred, score, __, hot: {"logits": logits(join(hot * score, 1 - score)), "boxes": centred / 640},
    "rt-detr": lambda _, centred, score, __, hot: {
        "logits": np.log((hot * score + 1e-3) / (1 - hot * score)),
        "boxes": centred / 640,
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_same_objects_score_alike_in_every_layout(name):
    sides = [LAYOUTS[name](*parts(objects)) for objects in (OBJECTS, MOVED)]
    result = judged("detections=0.9", *sides)
    assert (result.outcome, result.score) == ("missed", pytest.approx(2 / 5))
    assert not any(scores["top1"] for scores in result.comparison.agreement.values())
    settings = result.comparison.assumptions[0].partition(" with ")[2].partition(". ")[0].rstrip(".")
    assert judged(f"detections=0.9,{settings}", *sides).score == result.score


ORIENTED = {
    "raw": lambda box, score, label, angle: join(box, (label == np.arange(3)) * score, angle).swapaxes(1, 2),
    "suppressed": lambda box, score, label, angle: np.pad(join(box, score, label, angle), [(0, 0), (0, 288), (0, 0)]),
    "angle-first": lambda box, score, label, angle: join(box, angle, score, label),
    "degrees": lambda box, score, label, angle: join(box, score, label, np.degrees(angle)),
    "mmrotate": lambda box, score, label, angle: {"dets": join(box, angle, score), "labels": label[..., 0].astype(int)},
    "apart": lambda box, score, label, angle: {"boxes": box, "angle": angle, "s": (label == np.arange(3)) * score},
}


@pytest.mark.parametrize("name", ORIENTED)
def test_oriented_boxes_are_matched_with_their_angles(name):
    _, box, score, label, _ = parts(OBJECTS)
    box[..., 3] = 8

    def table(shift=0.0, turn=0.0):
        return ORIENTED[name](box + np.array([shift, shift, 0, 0]), score, label, 0 * score + 1.2 + turn)

    scores = [judged("detections=0.9", table(), other).score for other in (table(0.1), table(0, np.pi), table(0, 1))]
    assert scores == [1, 1, 0]


def dense_head(boxes, classes=3):
    """A table with 200 candidates, of which three are objects."""
    scores = np.full((200, classes), 0.001)
    scores[[3, 50, 120], [0, 1, 2]] = 0.9
    return join(boxes, scores)[None]


def uniform(low, high, columns=4):
    return np.random.default_rng(0).uniform(low, high, (200, columns))


DECODED = uniform([50, 50, 20, 20], [600, 600, 90, 90])


@pytest.mark.parametrize(
    "boxes",
    [uniform([-0.5, -0.5, 0.5, 0.5], [1.5, 1.5, 2, 2]), uniform(-1, 1), uniform(0, 15), uniform(0, 200), uniform(0, 1)],
    ids=["yolox", "anchor-offsets", "distances-in-cells", "distances-in-pixels", "sigmoids"],
)
def test_boxes_that_are_not_decoded_are_refused(boxes):
    table = dense_head(boxes)
    with refuses("do not look decoded.*`,box=xyxy`"):
        judged("detections=0.9", table, np.roll(table, 64, 1))
    assert judged("detections=0.9,box=cxcywh", table, table).score == 1
    assert "F1" not in str(report.facts(judged(None, table, table)))


@pytest.mark.parametrize(
    ("outputs", "setting"),
    [
        (join(DECODED, uniform(0, 0.5, 2))[None], "columns=box+classes:2"),
        (join(dense_head(DECODED), uniform(0.3, 1, 1)[None]), "columns=box+classes:3+angle"),
        ({"p": DECODED[None], "q": dense_head(DECODED)[..., 4:], "r": uniform(-5, 5, 1)[None]}, "objectness=r"),
        ({"p": dense_head(DECODED), "q": dense_head(DECODED)[:, :100]}, "boxes=p"),
    ],
    ids=["objectness-or-class", "angle-or-class", "unknown-output", "several-heads"],
)
def test_a_layout_that_the_values_do_not_confirm_is_refused_until_it_is_given(outputs, setting):
    with refuses(f"cannot tell how to read.*`,{setting.partition('=')[0]}="):
        judged("detections=0.9", outputs, outputs)
    assert judged(f"detections=0.9,{setting}", outputs, outputs).score == 1


def test_a_detector_may_give_any_number_of_objects():
    sides = [LAYOUTS["torchvision"](*parts(objects, len(objects))) for objects in (OBJECTS, MOVED)]
    assert judged("detections=0.9", *sides).score == pytest.approx(2 / 5)
    nothing = {name: value[:0] for name, value in sides[0].items()}
    assert judged("detections=0.9", sides[0], nothing).score == 0


def test_settings_correct_how_objects_are_read():
    sides = [LAYOUTS["yolov8"](*parts(objects)) for objects in (OBJECTS, MOVED)]
    assert judged("detections=0.9, iou=0.1", *sides).score == pytest.approx(4 / 5)
    assert judged("detections=0.9,threshold=0.75", *sides).score == 0
    assert judged("detections=0.9,columns=box+score", *sides).score == 1
    with refuses("samples in which float finds objects.*threshold=0.95"):
        judged("detections=0.9,threshold=0.95", *sides)
    for setting in ("iou=2", "threshold=high", "axis=3", "box=round", "columns=box+classes:20", "boxes=z", "size=3"):
        with refuses(f"setting '?{setting.replace('+', '.')}"):
            judged(f"detections=0.9,{setting}", *sides)


def test_given_columns_go_along_the_axis_that_has_probabilities():
    sides = [
        join(each, np.zeros((1, 6, 9)))
        for each in (LAYOUTS["yolov8-transposed"](*parts(o, 6)) for o in (OBJECTS, MOVED))
    ]
    for side in sides:
        side[..., :4] *= 640
    assert judged("detections=0.9,columns=box+classes", *sides).score == pytest.approx(2 / 5)


def test_a_detector_has_no_top1_whatever_the_target():
    sides = [LAYOUTS["yolov8"](*parts(objects)) for objects in (OBJECTS, MOVED)]
    for target in (None, "cosine=0.9"):
        printed = str(report.facts(judged(target, *sides)))
        assert "F1 of the objects 0.400" in printed and "top-1" not in printed
    with refuses("For a detector use detections="):
        judged("top1=0.9", *sides)


@pytest.mark.parametrize("target", ["detections=0.9", "text=0.9"])
def test_a_target_that_fits_no_output_is_refused(target):
    with refuses("No output can be judged"):
        judged(target, [3.0, 4], [3.0, 4])


@pytest.mark.parametrize(
    ("first", "second", "distance"), [("kitten", "sitting", 3), ("", "abc", 3), ("abc", "", 3), ("ab", "xxabx", 3)]
)
def test_edit_distance(first, second, distance):
    assert edit_distance(*(np.array([ord(letter) for letter in word]) for word in (first, second))) == distance


def steps(text, alphabet="-abc"):
    return np.eye(4)[[alphabet.index(letter) for letter in text]][None]


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        (steps, ""),
        (lambda text: steps(text, "abc-"), ""),
        (lambda text: steps(text).swapaxes(0, 1), ",time=0"),
        (lambda text: steps(text).swapaxes(1, 2), ",axis=1"),
        (lambda text: steps(text).argmax(-1), ""),
    ],
    ids=["plain", "blank-last", "time-first", "classes-first", "indexes"],
)
def test_text_is_compared_after_decoding(form, settings):
    assert judged(f"text=0.9{settings}", form("aa-a--b---c---"), form("-a--a--bb---c-")).score == 1
    assert judged(f"text=0.9{settings}", form("aa-a--b---c---"), form("aaaa--b---c---")).score == 0.75


def test_each_line_of_a_batch_is_decoded_on_its_own():
    lines = np.concatenate([steps("----a"), steps("a----")])
    assert judged("text=0.9", lines, np.concatenate([steps("----a"), steps("-----")])).score == 0.5


def test_maps_overlap_above_their_threshold():
    first, second = np.zeros((2, 1, 1, 9, 9))
    first[..., 0, :4], second[..., 0, 1:5] = 0.9, [0.9, 0.9, 0.4, 0.9]
    result = judged("mask=0.9", first, second)
    assert result.score == 2 / 5 and result.comparison.agreement["y"]["top1"] is None
    assert judged("mask=0.9,threshold=0.3", first, second).score == 3 / 5
    assert judged("mask=0.9", 9 * first - 4, 9 * second - 4).score == 2 / 5
    assert judged("mask=0.9", first > 0.5, second > 0.5).score == 2 / 5


SHADES = np.linspace(0.001, 0.999, 400).reshape(1, 1, 20, 20)


@pytest.mark.parametrize(
    "form",
    [lambda a: a * 255, lambda a: (a * 255).round().astype(int), lambda a: a * 1.06 - 0.03, lambda a: a * 265 - 5],
    ids=["255", "whole", "overshoot", "255-overshoot"],
)
def test_a_map_is_cut_in_the_middle_of_its_range(form):
    assert judged("mask=0.9", form(SHADES), form(1 - SHADES)).score == 0
    assert judged("mask=0.9", form(SHADES), form(SHADES * 0.99)).score > 0.98


@pytest.mark.parametrize(
    ("values", "threshold"),
    [(SHADES * 100, 50), (SHADES / 4 + 0.6, 0.7), (np.concatenate([SHADES * 9 - 7, SHADES * 9 - 8], 1), 0)],
    ids=["percent", "all-above", "separate-logits"],
)
def test_a_map_whose_threshold_does_not_show_is_refused_until_it_is_given(values, threshold):
    with refuses("cannot tell how to read.*`,threshold="):
        judged("mask=0.9", values, values)
    assert judged(f"mask=0.9,threshold={threshold}", values, values - 1000).score == 0


def decoder_verdict(target, tokens, mask, **options):
    """The second model is wrong after the token 3, and right after any other."""
    text = """g (int64[B, T] input_ids, int64[B, S] attention_mask, float[B, P, 4] past_key)
        => (float[B, T, 4] logits, float[B, Q, 4] present_key) {
        h = Gather(table, input_ids)  present_key = Concat<axis = 1>(past_key, h)  logits = MatMul(h, w) }"""
    for name, rows in (("a", [0, 1, 2, 3]), ("b", [0, 1, 2, 0])):
        onnx.save(probing.model(text, table=np.eye(4, dtype="f"), w=np.eye(4, dtype="f")[rows]), f"{name}.onnx")
    feed = {"input_ids": np.int64(tokens), "attention_mask": np.int64(mask)}
    feeds = [feed | {"past_key": np.full((len(tokens), 1, 4), n, "f")} for n in range(3)]
    return compare("a.onnx", "b.onnx", feeds, target=target, **options)


@pytest.mark.parametrize("options", [{}, {"outputs": ["logits"]}])
def test_top1_of_a_decoder_counts_the_last_token_of_each_sequence(options):
    tokens, mask = [[0, 1, 2, 1, 3], [1, 2, 3, 0, 0], [3, 3, 0, 1, 2]], [[1] * 6, [1, 1, 1, 1, 0, 0], [0] * 3 + [1] * 3]
    result = decoder_verdict("top1=0.8", tokens, mask, **options)
    assert result.score == pytest.approx(1 / 3) and "tokens=last" in result.comparison.assumptions[0]
    assert decoder_verdict("top1=0.8,tokens=all", tokens, mask, **options).score == pytest.approx(9 / 11)
    assert decoder_verdict("top1=0.8", [[0, 1, 3]], [[1] * 4], **options).score == 0


@pytest.mark.parametrize(
    "form", [lambda a: a, lambda a: np.eye(3)[a], lambda a: np.eye(3)[a].transpose(0, 3, 1, 2) * 7]
)
def test_a_background_does_not_hide_the_classes(form):
    first, second = np.full((2, 1, 9, 9), 2)
    first[0, 0, :4], second[0, 0, :4] = [0, 0, 1, 1], [0, 1, 1, 2]
    assert judged("mask=0.9", form(first), form(second)).score == 2 / 5
    assert judged("mask=0.9,background=none", form(first), form(second)).score == pytest.approx(79 / 83)


def test_flawless_samples_show_only_as_much_as_their_number_allows():
    table = LAYOUTS["yolov8"](*parts(OBJECTS))
    few, enough = (judged("detections=0.9", table, table, count) for count in (20, 40))
    assert (few.outcome, enough.outcome) == ("not shown", "met") and "1 in 13 " in enough.verdict
    assert few.bound == pytest.approx(0.05 ** (1 / 20), abs=0.01)
    assert judged(few.verdict.split()[-1].rstrip("."), table, table, 20).ok


@needs_quantizer
@pytest.mark.parametrize(
    ("target", "tail"),
    [
        ("mask=0.8", "y = Conv(h, v)"),
        ("text=0.8", "y = Conv(h, v)"),
        (
            "detections=0.7",
            """b = Conv(h, v)  u = Sigmoid(b)  boxes = Mul(u, size)  c = Conv(h, t)  scores = Sigmoid(c)
            y = Concat<axis = 1>(boxes, scores)""",
        ),
    ],
    ids=["mask", "text", "detections"],
)
def test_the_search_meets_each_target(target, tail):
    text = f"g (float[1, 16, 24] x) => (float[1, C, 24] y) <float size = {{64}}> {{ h = Conv(x, w)  {tail} }}"
    random = np.random.default_rng(0)
    weight = random.standard_normal((64, 16, 1), "f") / 32
    onnx.save(probing.model(text, w=weight, v=(4, 64, 1), t=(2, 64, 1)), "in.onnx")
    data = random.standard_normal((80, 16, 24), "f")
    result = quantize_to_target("in.onnx", "out.onnx", {"x": data}, target=target, profile="tensorrt")
    assert result.ok and result.target_value <= result.bound < result.score < 1 and result.comparison.assumptions
