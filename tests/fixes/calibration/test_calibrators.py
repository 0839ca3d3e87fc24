"""Tests of the fixes in `fixes/calibration/calibrators.py`."""

import inspect
import json
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from fix_support import FIRST_NODES, ROW_VALUES, calibrate, every_method, ignores_warnings
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod
from support import assert_close, dense, needs_quantizer, upstream

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.calibration import calibrators
from ortquant_fixes.runtime import release

pytestmark = [needs_quantizer, ignores_warnings]
STATIC_ARGUMENTS = inspect.signature(quantization.quantize_static).parameters


@every_method
@pytest.mark.parametrize("first_node", FIRST_NODES)
@pytest.mark.skipif("calibration_providers" not in STATIC_ARGUMENTS, reason="the argument came later")
@pytest.mark.usefixtures("unchecked")
def test_calibration_runs_on_the_given_providers(method, first_node, monkeypatch):
    source = probing.model(
        f"g (float[N, 4] x) => (float[M, 4] y) {{ {first_node}  y = MatMul(a, w) }}", w=(4, 4), keep=np.array([True])
    )
    wanted, used, run = [("CPUExecutionProvider", {})], [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda self, *rest: used.append(self._given) or run(self, *rest)
    )
    construct = onnxruntime.InferenceSession.__init__

    def remember(self, *arguments, providers, **more):
        self._given = providers
        construct(self, *arguments, providers=providers, **more)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", remember)
    probing.static(source, calibrate_method=method, calibration_providers=wanted)
    assert used and all(providers == wanted for providers in used)


@every_method
@pytest.mark.skipif("calibration_cache_path" not in STATIC_ARGUMENTS, reason="the argument came later")
def test_the_calibration_cache_is_upstreams_and_needs_no_samples(method, tmp_path):
    with upstream():
        theirs = probing.static(dense(), calibrate_method=method, calibration_cache_path="theirs.json")
    assert probing.static(dense(), calibrate_method=method, calibration_cache_path="ours.json") == theirs
    assert json.loads((tmp_path / "ours.json").read_text()) == json.loads((tmp_path / "theirs.json").read_text())
    with upstream():
        cached = probing.static(dense(), [], calibrate_method=method, calibration_cache_path="theirs.json")
    assert probing.static(dense(), [], calibrate_method=method, calibration_cache_path="ours.json") == cached


@every_method
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_samples_may_vary_in_shape_and_be_empty(method, dtype):
    kind = "float" if dtype is np.float32 else "float16"
    source = probing.model(f"g ({kind}[N, 4] x) => ({kind}[N, 4] y) {{ y = MatMul(x, w) }}", w=np.eye(4, dtype=dtype))
    feeds = [{"x": np.random.default_rng(rows).standard_normal((rows, 4)).astype(dtype)} for rows in (0, 30, 7, 0)]
    assert_close(source, probing.static(source, feeds, calibrate_method=method), feed=feeds[1])


@every_method
def test_memory_does_not_grow_with_the_samples(method):
    def peak(count):
        tracemalloc.start()
        try:
            probing.static(
                dense(),
                ({"x": np.random.default_rng(i).random((5000, 4), "f")} for i in range(count)),
                calibrate_method=method,
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # The first call also fills caches.
    assert peak(200) < 1.5 * peak(40)  # The check keeps 32.


@pytest.mark.parametrize("method", list(CalibrationMethod), ids=str)
def test_the_calibration_table_is_written(method, tmp_path):
    quantization.write_calibration_table(
        calibrate([[{"x": np.linspace(-1, 3, 400, dtype="f").reshape(-1, 4)}]], method)
    )
    assert json.loads((tmp_path / "calibration.json").read_text())
    table = dict(line.split() for line in (tmp_path / "calibration.cache").read_text().splitlines())
    assert float(table["x"]) == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize(
    "method", [quantization.CalibrationMethod.MinMax, quantization.CalibrationMethod.Percentile], ids=str
)
def test_the_repair_of_the_table_leaves_the_callers_ranges_alone(method, monkeypatch):
    onnx.save(dense(), "model.onnx")
    tool = quantization.create_calibrator("model.onnx", calibrate_method=method)
    tool.collect_data(probing.Reader([{"x": ROW_VALUES}]))
    ranges, written = tool.compute_data(), []
    ranges["x"].lowest = scalar = np.float32(-2)
    for version, table in (("1.19.0", ranges), ("1.20.0", ranges), ("1.20.0", ranges.data), ("1.19.0", {"x": [1, 2]})):
        monkeypatch.setattr(release, "version", lambda version=version: version)
        calibrators._write_table(lambda table, folder, *, more: written.append(table), table, ".", more=1)
    assert written[0]["x"] == [-2, ranges["x"].highest.item()] and written[3] == {"x": [1, 2]}
    assert [type(each["x"].lowest) for each in written[1:3]] == [np.ndarray] * 2 and ranges["x"].lowest is scalar
