"""Histogram calibration of tensors that cannot have a histogram, of samples that are no arrays, and its table."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from support import dense, needs_quantizer

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.calibration import calibrators
from ortquant_fixes.runtime import release

pytestmark = needs_quantizer
ROWS = np.linspace(-1, 3, 400, dtype="f").reshape(-1, 4)


def range_of_x(*batches, model=None):
    onnx.save(model or dense(), "model.onnx")
    method = quantization.CalibrationMethod.Percentile
    tool = quantization.create_calibrator("model.onnx", calibrate_method=method, extra_options={"symmetric": False})
    for batch in batches:
        tool.collect_data(probing.Reader([{"x": value} for value in batch]))
    bounds = tool.compute_data()["x"].range_value
    assert [bound.dtype for bound in bounds] == [np.float32] * 2
    return np.ravel(bounds).tolist()


def test_a_tensor_without_a_histogram_has_a_range_that_says_why():
    empty, mask, nan = ROWS[:0], np.full((1, 4), -3e38, "f"), np.full((1, 4), np.nan, "f")
    assert range_of_x([empty]) == [0, 0]
    assert range_of_x([mask, ROWS]) == range_of_x([mask], [ROWS]) == [np.float32(-3e38), 3]
    assert range_of_x([ROWS], [mask])[0] == np.float32(-3e38)
    assert range_of_x([empty], [ROWS], [empty], [nan]) == range_of_x([ROWS]) == pytest.approx([-1, 3], abs=0.01)


@pytest.mark.parametrize(
    "wrap", [np.ndarray.tolist, onnxruntime.OrtValue.ortvalue_from_numpy], ids=["list", "ort-value"]
)
def test_samples_need_not_be_arrays(wrap):
    assert range_of_x([wrap(ROWS), wrap(ROWS / 2)]) == range_of_x([ROWS, ROWS / 2])


def test_without_the_diagnosis_no_samples_are_upstreams_error():
    ortquant_fixes.install(skip="bad-samples")
    for method in (quantization.CalibrationMethod.MinMax, quantization.CalibrationMethod.Entropy):
        with pytest.raises(ValueError, match=r"^No data is collected\.$"):
            probing.static(dense(), [], calibrate_method=method)


@pytest.mark.parametrize(
    "method", [quantization.CalibrationMethod.MinMax, quantization.CalibrationMethod.Percentile], ids=str
)
def test_the_repair_of_the_table_leaves_the_callers_ranges_alone(method, monkeypatch):
    onnx.save(dense(), "model.onnx")
    tool = quantization.create_calibrator("model.onnx", calibrate_method=method)
    tool.collect_data(probing.Reader([{"x": ROWS}]))
    ranges, written = tool.compute_data(), []
    ranges["x"].lowest = scalar = np.float32(-2)
    for version, table in (("1.19.0", ranges), ("1.20.0", ranges), ("1.20.0", ranges.data), ("1.19.0", {"x": [1, 2]})):
        monkeypatch.setattr(release, "version", lambda version=version: version)
        calibrators._write_table(lambda table, folder, *, more: written.append(table), table, ".", more=1)
    assert written[0]["x"] == [-2, ranges["x"].highest.item()] and written[3] == {"x": [1, 2]}
    assert [type(each["x"].lowest) for each in written[1:3]] == [np.ndarray] * 2 and ranges["x"].lowest is scalar
