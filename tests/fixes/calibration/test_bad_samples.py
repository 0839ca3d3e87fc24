"""Tests of the fixes in `fixes/calibration/bad_samples.py`."""

import numpy as np
import onnxruntime
import pytest
from fix_support import NAN, between, calibrator, every_method, ignores_warnings
from support import dense, needs_quantizer, refuses

from ortquant_fixes.fixes import probing

pytestmark = [needs_quantizer, ignores_warnings]
GOOD_SAMPLE = {"x": np.ones((1, 4), "f")}
BAD_SAMPLES = {
    "none": ([], "no samples.*'x'"),
    "misnamed": ([GOOD_SAMPLE, {"image": GOOD_SAMPLE["x"]}], "sample 1 lacks the input 'x'.*got 'image'"),
    "type": ([GOOD_SAMPLE, GOOD_SAMPLE, {"x": np.ones((1, 4))}], "sample 2.*'x': expected float32, got float64"),
    "rank": ([{"x": np.ones(4, "f")}], "sample 0.*rank.*'x': expected 2.*got 1"),
    "size": ([{"x": np.ones((1, 5), "f")}], r"'x': expected \['N', 4\], got \[1, 5\]"),
    "nan": ([{"x": np.full((1, 4), np.nan, "f")}], "'x' is all NaN.*sample 0"),
    "no-dict": ([GOOD_SAMPLE["x"]], "sample 0 is a ndarray"),
}


@every_method
@pytest.mark.parametrize(("feeds", "message"), BAD_SAMPLES.values(), ids=BAD_SAMPLES)
def test_a_bad_sample_is_named(method, feeds, message):
    with refuses(message):
        probing.static(dense(), feeds, calibrate_method=method)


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
