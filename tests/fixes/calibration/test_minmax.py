"""Tests of the fixes in `fixes/calibration/minmax.py`."""

import tempfile
import tracemalloc
from unittest import mock

import numpy as np
import onnx
import pytest
from fix_support import (
    EMPTY,
    FIRST_NODES,
    NAN,
    between,
    calibrate,
    calibrator,
    draw,
    ignores_warnings,
    pretend_release,
    seeds,
)
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.quantization import CalibrationMethod
from support import assert_close, assert_parity, dense, needs_quantizer, op_types, upstream

import ortquant_fixes
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.calibration import minmax
from ortquant_fixes.fixes.calibration.minmax import Extremes, MeanMinMax
from ortquant_fixes.fixes.speed import direct_minmax
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


def test_an_old_release_calibrates_an_empty_tensor(monkeypatch):
    pretend_release(monkeypatch, minmax, "1.20")
    source = probing.model("g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }")
    with probing.saved(source) as (path, augmented):
        seams.upstream().create_calibrator(path, ["Neg"], augmented_model_path=augmented)
        result = onnx.load(augmented)

    def extremes(values):
        outputs = probing.run(result, {"x": np.float32(values).reshape(-1, 2)})
        return [array.item() for array in outputs[1:3]]

    assert "Concat" in op_types(result) and extremes([2, 5]) == [2, 5] and extremes([]) == [np.inf, -np.inf]


@given(
    seeds,
    st.sampled_from([np.float32, np.float16]),
    st.sampled_from(FIRST_NODES),
    st.sampled_from([0, 2048]),
    st.booleans(),
    st.booleans(),
    st.integers(1, 20) | st.sampled_from([64, 65, 128, 200]),
)
@pytest.mark.usefixtures("unchecked")
def test_minmax_gives_upstreams_bytes(seed, dtype, first_node, few_outputs, average, symmetric, count):
    random, kind = np.random.default_rng(seed), "float" if dtype is np.float32 else "float16"
    text = f"g ({kind}[N, 4] x) => ({kind}[M, 4] y) {{ {first_node}  h = MatMul(a, w)  t = Tanh(h)  y = Add(t, h) }}"
    source = probing.model(text, 19, 9, w=random.standard_normal((4, 4)).astype(dtype), keep=np.array([True, True]))
    feeds = [{"x": draw(random, 2 + index % 7)["x"].astype(dtype)} for index in range(count)]
    extra = {"CalibMovingAverage": average, "CalibTensorRangeSymmetric": symmetric}
    with mock.patch.object(direct_minmax, "_FEW_OUTPUTS", few_outputs):
        assert_parity(lambda: probing.static(source, feeds, extra_options=extra))


@pytest.mark.skipif(release_is("<1.19"), reason="per-channel calibrators came later")
@pytest.mark.parametrize("average", [False, True])
def test_ranges_per_channel_are_upstreams(average):
    batches = [[draw(np.random.default_rng(index), 3) for index in range(70)]]
    options = {"per_channel": True, "moving_average": average}
    with upstream():
        theirs = calibrate(batches, CalibrationMethod.MinMax, **options)
    ours = calibrate(batches, CalibrationMethod.MinMax, **options)
    assert ours["x"].lowest.shape == (4,)
    np.testing.assert_equal({name: vars(ours[name]) for name in ours}, {name: vars(theirs[name]) for name in theirs})


def test_a_moving_average_holds_a_bounded_number_of_samples():
    def peak(count):
        with tempfile.TemporaryFile() as spool:
            fold, row = MeanMinMax(spool), Extremes({}, np.zeros(1000, "f"), np.ones(1000, "f"))
            tracemalloc.start()
            for _ in range(count):
                fold.add(row)
            assert fold.range_of(slice(7, 8), np.float32) == (0, 1)
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return most

    assert peak(2000) < 1.1 * peak(200)


def test_minmax_moves_to_the_augmented_graph_for_a_large_sample():
    feeds = [draw(np.random.default_rng(rows), rows) for rows in (2, 600_000, 3)]
    assert_parity(lambda: probing.static(dense(), feeds))


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_no_sample_is_forgotten_within_or_across_batches(limit):
    feeds = [{"x": np.full((1, 4), value, "f")} for value in (-7, 1, 2, 9, 3, 4)]
    ranges = calibrate([feeds[:3], feeds[3:]], CalibrationMethod.MinMax, max_intermediate_outputs=limit)
    assert [bound.item() for bound in ranges["x"].range_value] == [-7, 9]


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
