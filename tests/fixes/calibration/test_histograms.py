"""Tests of the fixes in `fixes/calibration/histograms.py`."""

from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from fix_support import METHODS, ROW_VALUES, calibrate, draw, rows_of_width, seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod
from support import assert_parity, dense, needs_quantizer, upstream, warns

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.calibration import histograms
from ortquant_fixes.fixes.hosts import first_pass
from ortquant_fixes.fixes.speed import percentile_tail
from ortquant_fixes.runtime.release import release_is

float_types = st.sampled_from([np.float16, np.float32])


@settings(max_examples=200)
@given(
    seeds,
    float_types,
    st.sampled_from([np.float16, np.float32, np.float64]),
    st.sampled_from([1, 2, 7, 128, 2048]),
    st.sampled_from([(-1, 1), (0, 1), (0.3, 0.9), (-5, -2), (1, 1.001)]),
    st.sampled_from([1e-42, 1e-6, 1, 3.7, 1e4, 1e29]),
    st.booleans(),
)
def test_counts_are_numpys(seed, value_type, edge_type, bins, ends, scale, with_strays):
    random = np.random.default_rng(seed)
    if np.float16 in (value_type, edge_type):
        scale = min(scale, 1e4)
    low, high = ends[0] * scale, ends[1] * scale
    edges = np.linspace(low, high, bins + 1).astype(edge_type)
    on_edges = edges.astype(value_type)
    beside_edges = [np.nextafter(on_edges, value_type(towards)) for towards in (-np.inf, np.inf)]
    values = np.concatenate([random.uniform(low, high, 1500).astype(value_type), on_edges, *beside_edges])
    if with_strays:
        values = np.append(values, np.array([np.nan, np.inf, -np.inf, 0, -0.0, 6e4, -6e4], value_type))
    values = random.permutation(values).reshape(1, -1)
    # In float64, which holds them exactly: with AVX-512, numpy's float16 sort can turn the tiniest values into zero.
    wanted = np.histogram(values.astype(np.float64), edges.astype(np.float64))[0]
    with mock.patch.object(first_pass, "_BLOCK", 700):
        np.testing.assert_array_equal(first_pass.histogram(values, edges), wanted)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_even_bins_are_counted_without_sorting(dtype):
    values, edges = np.arange(1001, dtype=dtype), np.array([0, 250, 500, 750, 1000], dtype)
    with mock.patch.object(np, "histogram", side_effect=AssertionError):
        assert first_pass.histogram(values, edges).tolist() == [250, 250, 250, 251]


def test_uneven_bins_are_counted_too():
    assert first_pass.histogram(np.arange(1001, dtype="f"), np.array([0, 1, 10, 1000], "f")).tolist() == [1, 9, 991]


def quantized(feeds, method, **options):
    """Its tensors are of either sign, never negative, and never positive."""
    text = "g (float[N, 4] x) => (float[N, 4] z) { a = Abs(x)  b = MatMul(a, v)  y = MatMul(b, w)  z = Add(x, y) }"
    source = probing.model(text, v=-np.eye(4, dtype="f"), w=(4, 4))
    return probing.static(source, feeds, calibrate_method=method, extra_options=options)


def samples(seed, rows, count=3):
    """Some have long tails, and some are full of equal values."""
    random = np.random.default_rng(seed)
    drawn = [random.standard_t(3, (rows, 4)) + random.choice([0, 2]) for _ in range(count)]
    return [{"x": (values.round() if random.random() < 0.3 else values).astype("f")} for values in drawn]


@needs_quantizer
@given(seeds, st.sampled_from([99.999, 99, 97.3, 95, 50, 100]), st.sampled_from([1, 2, 3, 25, 101]), st.booleans())
@pytest.mark.usefixtures("unchecked")
def test_the_tails_of_a_percentile_give_upstreams_bytes(seed, percentile, rows, symmetric):
    options = {"CalibPercentile": percentile, "CalibTensorRangeSymmetric": symmetric}
    with mock.patch.object(percentile_tail, "_TAIL_LENGTH", 20):
        assert_parity(lambda: quantized(samples(seed, rows), CalibrationMethod.Percentile, **options))


@needs_quantizer
@settings(max_examples=5)
@given(seeds)
@pytest.mark.usefixtures("unchecked")
def test_entropy_in_one_pass_gives_upstreams_bytes(seed):
    assert_parity(lambda: quantized(samples(seed, 50), CalibrationMethod.Entropy))


ASYMMETRIC = {"CalibTensorRangeSymmetric": False}
# Each tensor has 12,000 values, and a tail keeps 4,096.
PASSES = {
    "entropy": (CalibrationMethod.Entropy, {}, 1),
    "entropy with a real search": (CalibrationMethod.Entropy, {"CalibNumBins": 130}, 2),
    "percentile": (CalibrationMethod.Percentile, {}, 1),
    "asymmetric percentile": (CalibrationMethod.Percentile, ASYMMETRIC, 1),
    "a whole number of values is clipped": (CalibrationMethod.Percentile, {"CalibPercentile": 99}, 2),
    "more than a tail is clipped": (CalibrationMethod.Percentile, {"CalibPercentile": 60.001}, 2),
    "as much, but from two tails": (CalibrationMethod.Percentile, {"CalibPercentile": 60.001, **ASYMMETRIC}, 1),
}


@needs_quantizer
@pytest.mark.parametrize(("method", "options", "passes"), PASSES.values(), ids=PASSES)
def test_the_second_pass_runs_only_where_it_can_change_a_range(method, options, passes):
    if "CalibPercentile" in options and release_is("<1.20"):
        pytest.skip("the option came later")
    with mock.patch.object(histograms, "run", wraps=histograms.run) as run:
        quantized(samples(0, 1000), method, **options)
    assert run.call_count == 3 * passes


@pytest.mark.parametrize(
    ("has_low_tail", "expected"), [(True, [1, 1, 6, 0, 0, 0, 0, 0, 1, 1]), (False, [8, 0, 0, 0, 0, 0, 0, 0, 1, 1])]
)
def test_the_second_pass_stops_telling_apart_the_values_between_the_tails(has_low_tail, expected):
    counter, values = percentile_tail._TailCounter(np.arange(11, dtype="f"), 2, has_low_tail), np.arange(10, dtype="f")
    assert counter.count(values).tolist() == [1] * 10
    assert counter.count(np.append(values, np.nan)).tolist() == expected


@needs_quantizer
@pytest.mark.parametrize("method", [CalibrationMethod.Percentile, CalibrationMethod.Entropy])
def test_histogram_ranges_of_all_positive_tensors_are_upstreams(method):
    source = rows_of_width("a = Exp(x)  y = MatMul(a, w)", w=np.ones((4, 4), "f"))
    assert_parity(
        lambda: onnx.GraphProto(initializer=probing.static(source, calibrate_method=method).graph.initializer)
    )


@needs_quantizer
@given(seeds, st.sampled_from([*METHODS[1:], CalibrationMethod.Distribution]), st.booleans(), st.integers(1, 3))
def test_histograms_are_upstreams_batch_by_batch(seed, method, symmetric, count):
    random = np.random.default_rng(seed)
    batches = [[draw(random, 20) for _ in range(2)] for _ in range(count)]
    options = {"symmetric": symmetric, "num_bins": 20, "num_quantized_bins": 8} if method in METHODS else {}
    with upstream():
        theirs = calibrate(batches, method, **options)
    ours = calibrate(batches, method, **options)
    np.testing.assert_equal({name: vars(ours[name]) for name in ours}, {name: vars(theirs[name]) for name in theirs})


@needs_quantizer
@settings(max_examples=10)
@given(seeds, st.sampled_from([99.999, 99.9, 90, 100]), st.sampled_from([10, 1250, 3001]))
@pytest.mark.usefixtures("unchecked")
def test_the_tail_of_a_percentile_gives_upstreams_bytes(seed, percentile, rows):
    feeds = [draw(np.random.default_rng(seed + index), rows) for index in range(4)]
    options = {"calibrate_method": CalibrationMethod.Percentile, "extra_options": {"CalibPercentile": percentile}}
    assert_parity(lambda: probing.static(dense(), feeds, **options))


@needs_quantizer
def test_the_number_of_bins_is_not_dropped_in_silence():
    ortquant_fixes.install(skip=["histogram-bins"])
    with warns("CalibNumBins"):
        probing.static(dense(), extra_options={"CalibNumBins": 256})


def histogram_range_of_x(*batches, model=None):
    onnx.save(model or dense(), "model.onnx")
    method = quantization.CalibrationMethod.Percentile
    tool = quantization.create_calibrator("model.onnx", calibrate_method=method, extra_options={"symmetric": False})
    for batch in batches:
        tool.collect_data(probing.Reader([{"x": value} for value in batch]))
    bounds = tool.compute_data()["x"].range_value
    assert [bound.dtype for bound in bounds] == [np.float32] * 2
    return np.ravel(bounds).tolist()


@needs_quantizer
def test_a_tensor_without_a_histogram_has_a_range_that_says_why():
    empty, mask, nan = ROW_VALUES[:0], np.full((1, 4), -3e38, "f"), np.full((1, 4), np.nan, "f")
    assert histogram_range_of_x([empty]) == [0, 0]
    assert (
        histogram_range_of_x([mask, ROW_VALUES]) == histogram_range_of_x([mask], [ROW_VALUES]) == [np.float32(-3e38), 3]
    )
    assert histogram_range_of_x([ROW_VALUES], [mask])[0] == np.float32(-3e38)
    assert (
        histogram_range_of_x([empty], [ROW_VALUES], [empty], [nan])
        == histogram_range_of_x([ROW_VALUES])
        == pytest.approx([-1, 3], abs=0.01)
    )


@needs_quantizer
@pytest.mark.parametrize(
    "wrap", [np.ndarray.tolist, onnxruntime.OrtValue.ortvalue_from_numpy], ids=["list", "ort-value"]
)
def test_samples_need_not_be_arrays(wrap):
    assert histogram_range_of_x([wrap(ROW_VALUES), wrap(ROW_VALUES / 2)]) == histogram_range_of_x(
        [ROW_VALUES, ROW_VALUES / 2]
    )


@needs_quantizer
def test_without_the_diagnosis_no_samples_are_upstreams_error():
    ortquant_fixes.install(skip="bad-samples")
    for method in (quantization.CalibrationMethod.MinMax, quantization.CalibrationMethod.Entropy):
        with pytest.raises(ValueError, match=r"^No data is collected\.$"):
            probing.static(dense(), [], calibrate_method=method)
