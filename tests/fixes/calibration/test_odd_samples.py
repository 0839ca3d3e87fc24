"""Samples that hold NaN, are empty or do not fit the model."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from support import assert_close, dense, needs_quantizer, refuses, upstream

import ortquant_fixes
from ortquant_fixes.fixes import probing, seams

pytestmark = needs_quantizer
NAN, EMPTY = np.full((1, 4), np.nan, "f"), np.zeros((0, 4), "f")


def between(low, high):
    return np.float32([[low, high, low, high]])


def calibrator(model=None, **options):
    onnx.save(model or dense(), "model.onnx")
    return quantization.create_calibrator("model.onnx", extra_options=options)


def range_of_x(*batches, **options):
    tool = calibrator(**options)
    for batch in batches:
        tool.collect_data(probing.Reader([{"x": value} for value in batch]))
    return [bound.item() for bound in tool.compute_data()["x"].range_value]


@pytest.mark.parametrize("skip", [[], ["direct-minmax"]], ids=["in-numpy", "in-the-graph"])
@pytest.mark.parametrize(("average", "expected"), [(False, [-3, 4]), (True, [-2, 3])], ids=["widest", "average"])
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("odd", [NAN, EMPTY], ids=["nan", "empty"])
def test_one_odd_sample_does_not_spoil_a_range(odd, position, average, expected, skip):
    ortquant_fixes.install(skip=skip)
    samples = [between(-1, 4), between(-3, 2)]
    samples.insert(position, odd)
    assert range_of_x(samples, moving_average=average) == expected


def test_ranges_across_batches():
    first, second = [between(-1, 4)], [between(-3, 2)]
    assert range_of_x(first, [NAN], second) == [-3, 4]
    assert range_of_x(second, symmetric=True) == [-3, 3]
    assert range_of_x(first, second, moving_average=True, averaging_constant=0.25) == [-1.5, 3.5]
    assert range_of_x([EMPTY]) == [0, 0]
    assert range_of_x([EMPTY], [between(1, 2)], [EMPTY], [between(2, 3)], []) == [1, 3]


def test_a_moving_average_of_many_samples_is_their_mean():
    assert range_of_x([between(-index, index) for index in range(131)], moving_average=True) == [-65, 65]


def test_a_tensor_that_is_only_ever_nan_or_empty_is_not_taken_for_empty():
    source = probing.model("g (float[N, 4] x) => (float[N, 4] y) { r = Sqrt(x)  y = MatMul(r, w) }", w=(4, 4))
    tool = calibrator(source)
    tool.collect_data(probing.Reader([{"x": value} for value in (EMPTY, between(-2, -1), EMPTY)]))
    assert np.isnan(tool.compute_data()["r"].range_value).all()


def several_inputs():
    text = """g (float[N, 4] x, int64[1] i, float[4, 4] w, float[1] unused) => (float[1, 4] y) {
        h = MatMul(x, w)  y = Gather(h, i) }"""
    return probing.model(text, w=(4, 4))


GOOD = {"x": between(0, 1), "i": np.int64([0]), "unused": np.float32([np.nan])}
EXPECTED = "expected 'i', 'unused', 'x', got "
BAD = {
    "missing": ({"unused": GOOD["unused"]}, f"lacks the input 'i': {EXPECTED}'unused'"),
    "unknown": (GOOD | {"z": NAN}, f"has the unknown input 'z': {EXPECTED}'x', 'i', 'unused', 'z'"),
    "no-array": (GOOD | {"i": "0"}, "has the wrong type for input 'i': expected a numpy array of int64, got str"),
    "type": (GOOD | {"i": np.int32([0])}, "has the wrong type for input 'i': expected int64, got int32"),
    "rank": (GOOD | {"i": [[0]]}, "has the wrong rank for input 'i': expected 1 [1], got 2 [1, 1]"),
    "size": (GOOD | {"i": np.int64([0, 0])}, "has the wrong shape for input 'i': expected [1], got [2]"),
    "after-an-ort-value": (
        GOOD | {"x": onnxruntime.OrtValue.ortvalue_from_numpy(GOOD["x"]), "i": np.int32([0])},
        "has the wrong type for input 'i': expected int64, got int32",
    ),
    "list": ([1], "is a list: expected a dict of input name to array"),
}


@pytest.mark.parametrize(("sample", "problem"), BAD.values(), ids=BAD)
def test_a_bad_sample_is_counted_across_batches(sample, problem):
    tool = calibrator(several_inputs())
    tool.collect_data(probing.Reader([GOOD, GOOD]))
    with refuses("sample") as caught:
        tool.collect_data(probing.Reader([GOOD, sample]))
    assert str(caught.value) == f"Calibration sample 3 {problem}. Correct the reader's samples."


def test_a_sample_that_makes_a_node_fail():
    with refuses("^Calibration sample 0 makes the model fail: .*out of data bounds"):
        calibrator(several_inputs()).collect_data(probing.Reader([GOOD | {"i": np.int64([9])}]))


def test_an_error_of_the_reader_is_not_blamed_on_a_sample():
    def feeds():
        yield {"x": between(0, 1)}
        raise KeyError("the reader's")

    with pytest.raises(KeyError):
        calibrator().collect_data(probing.Reader(feeds()))
    with refuses(r"needs a get_next\(\); got a list"):
        calibrator().collect_data([])


def test_names_that_calibration_would_generate_are_avoided_also_under_a_patcher(monkeypatch):
    kind = seams.upstream("quantization.calibrate").MinMaxCalibrater
    original = kind.compute_data
    monkeypatch.setattr(kind, "compute_data", lambda self: original(self))
    text = "g (float[N, 4] x) => (float[N, 4] y) { x_ReduceMin = MatMul(x, w)  y = Tanh(x_ReduceMin) }"
    tool = calibrator(probing.model(text, w=np.eye(4, dtype="f") * 2))
    tool.collect_data(probing.Reader([{"x": between(-1, 3)}]))
    assert np.ravel(tool.compute_data()["x_ReduceMin"].range_value).tolist() == [-2, 6]
    with upstream():
        theirs = [node.op_type for node in calibrator().model.graph.node]
    assert [node.op_type for node in calibrator().model.graph.node] == theirs


def test_the_augmented_model_is_valid_and_keeps_the_results():
    calibrator()
    augmented = onnx.load("augmented_model.onnx")
    for value in augmented.graph.output[1:]:
        assert value.name.endswith(("_ReduceMin", "_ReduceMax"))
    del augmented.graph.output[1:]
    assert_close(dense(), augmented, 0)
