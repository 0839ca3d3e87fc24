"""Each slip in samples, targets and metrics is either mended with a notice or refused in words that name it."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.measure import verdict
from ortquant_fixes.measure.targets import Observation, OwnMetric, parse_target
from ortquant_fixes.measure.timing import Speed
from ortquant_fixes.samples.inputs import Inputs, Sample
from ortquant_fixes.samples.sources import read_samples

ROW = np.ones((1, 2), "f")


def inputs(text="float[N, 2] x"):
    return Inputs(probing.model(f"g ({text}) => () {{}}"))


def read(data, text="float[N, 2] x"):
    """The samples, and the notices."""
    samples = read_samples(data, wanted := inputs(text), Path())
    return [samples.load(index) for index in samples.indexes], list(wanted.notices)


@pytest.mark.parametrize(
    ("sample", "notice"),
    [
        ({"x": ROW, "label": 1}, None),
        ({"image": ROW}, "The array 'image' was taken for the only input, 'x'."),
        ({"x": ROW, "a": 1, "b": 2}, "Ignored, as the model has no such input: 'a', 'b'."),
        ({"x": ROW.astype("f8")}, "The input 'x' was cast from float64 to float32."),
        ({"x": ROW[0]}, "The input 'x' got a batch axis."),
    ],
)
def test_a_slip_with_one_meaning_is_mended_and_told_once(sample, notice):
    samples, notices = read([sample, sample])
    assert notices == ([notice] if notice else []) and [each.name for each in samples] == ["Sample 0", "Sample 1"]
    assert np.array_equal(samples[1].feed["x"], ROW)


@pytest.mark.parametrize(
    ("text", "value", "message"),
    [
        ("float[2] x", [1e300, 0], "Sample 0 holds float64 for the input 'x', which takes float32"),
        ("uint8[2] x", np.int32([-1, 0]), "Sample 0 holds int32 for the input 'x', which takes uint8"),
        ("float[0] x", [1.0], r"Sample 0 has the shape \[1\] for the input 'x', which takes \[0\]"),
        ("seq(float[2]) x", [1.0], "The input 'x' is not a tensor, so Sample 0 cannot hold it"),
        ("float x, float z", 1.0, "Sample 0 lacks the input 'x'; it holds no named array. .* each of 'x', 'z'"),
    ],
)
def test_a_sample_that_cannot_be_mended(text, value, message):
    with refuses(f"^{message}"):
        read([np.asarray(value)], text)


def test_text_and_booleans():
    (sample,), notices = read(["a word"], "string[1] x")
    assert sample.feed["x"].dtype == object and sample.feed["x"].tolist() == ["a word"]
    assert read([np.array([True])], "int64[1] x")[1] == ["The input 'x' was cast from bool to int64."]
    assert notices == ["The input 'x' got a batch axis."]


def test_an_input_that_is_called_label_is_no_label():
    (sample,), _ = read([{"label": ROW, "labels": 3}], "float[N, 2] label")
    assert list(sample.feed) == ["label"] and sample.label == 3


def test_stacked_rows_are_cut_into_the_models_batches():
    samples, notices = read({"x": np.arange(12, dtype="f").reshape(6, 2), "label": range(6)}, "float[3, 2] x")
    assert [(each.name, each.feed["x"][0, 0], each.label.tolist()) for each in samples] == [
        ("Sample 0 of the data", 0, [0, 1, 2]),
        ("Sample 1 of the data", 6, [3, 4, 5]),
    ]
    assert notices == []
    samples, notices = read({"x": np.ones((2, 2), "f"), "label": range(3)})
    assert samples[0].label is None and notices == ["Ignored, as it does not have a row for each sample: 'label'."]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": 1.0, "z": ROW}, "the data holds one number for the input 'x'"),
        ({"x": np.ones((3, 2)), "z": ROW}, "the data has 3 rows for 'x', which takes 2 at a time"),
        (
            {"x": np.ones((4, 2)), "z": ROW},
            "the data has different numbers of samples for its inputs: {'x': 2, 'z': 1}",
        ),
        ("absent", "The data 'absent' does not exist"),
    ],
)
def test_stacked_data_that_does_not_fit(data, message):
    with refuses(f"^{message}"):
        read(data, "float[2, 2] x, float[N, 2] z")


def test_a_folder_of_npy_files_and_one_folder_of_named_tensors():
    Path("rows").mkdir(), Path("set").mkdir()
    for number in (10, 9):
        np.save(f"rows/{number}.npy", ROW * number)
    samples, _ = read("rows")
    assert [(each.name, each.feed["x"][0, 0]) for each in samples] == [
        (f"'{Path('rows', f'{n}.npy')}'", n) for n in (9, 10)
    ]
    for index, name in enumerate("zxq"):
        onnx.save_tensor(onnx.numpy_helper.from_array(ROW * index, name), f"set/input_{index}.pb")
    (sample,), notices = read("set", "float[N, 2] x, float[N, 2] z")
    assert (sample.name, sample.feed["x"][0, 0], sample.feed["z"][0, 0]) == ("'set'", 1, 0) and "'q'" in notices[0]


def test_a_stacked_file_of_objects_is_never_unpickled():
    np.savez("objects.npz", x=np.array([{}], object))
    np.save("objects.npy", np.array([{}], object))
    for name in ("objects.npz", "objects.npy"):
        with refuses(f"^'{name}' does not hold plain arrays .*objects"):
            read(name)


def test_a_target_may_be_spelt_loosely():
    target = parse_target(" Accuracy-Drop = 0.25")
    assert (target.name, target.value, target.own) == ("accuracy_drop", 0.25, None)
    assert 0.25 < target.allowed_loss < 0.25 + 1e-9 and target.score(math.inf) is None
    with refuses(r"^A metric needs a target: the number that it must reach\.$"):
        parse_target(None, max)
    with refuses("^The metric 'mine' is not understood"):
        parse_target(1, "mine")


SEEN = [Observation({"y": index}, {"y": -index}, Sample({"x": 10 * index}, 100 * index, "")) for index in (1, 2)]


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda expected, actual, scale=5: scale * expected[1]["y"] + actual[0]["y"], 9),
        (lambda _, __, labels: labels[1], 200),
        (lambda _, __, first, second: first[0]["x"] + second[1], 210),
        (lambda _, __, feeds, other, **more: feeds[0]["x"] + other[1], 210),
    ],
)
def test_a_metric_gets_feeds_and_labels_by_name_or_in_order(function, value):
    assert OwnMetric(function)(SEEN) == value


def test_a_metric_with_more_arguments_is_refused():
    with refuses("^The metric <lambda> may take expected, actual, feeds and labels, no more"):
        OwnMetric(lambda a, b, c, d, e: 0)


@pytest.mark.parametrize(
    ("speed", "outcome", "ending"),
    [
        (Speed(0.99, 0.9, 1.1), "missed", "0.99x the speed of float (0.90 to 1.10), so it is slower than float."),
        (Speed(1, 0.99, 1.1), "not shown", "1.00x the speed of float (0.99 to 1.10), so it may be no faster."),
        (Speed(1.5, 1, 2), "met", "1.50x the speed of float (1.00 to 2.00)."),
    ],
)
def test_the_verdict_on_speed(speed, outcome, ending):
    assert verdict.judge_speed(speed) == (outcome, f"It runs at {ending}")


def test_a_verdict_without_a_score_says_why():
    target = parse_target("top1=0.9")
    nothing = verdict.judge_accuracy(target, SimpleNamespace(losses=[], resized={}))
    assert nothing.text == "Target not shown: no sample could be judged by top1."
    infinite = verdict.judge_accuracy(target, SimpleNamespace(losses=[1], loss=math.inf, bound=math.inf))
    assert infinite.text == "Target missed: top1 is not a finite number."
