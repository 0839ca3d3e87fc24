import inspect
import json
import tempfile
import tracemalloc
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod
from support import assert_close, assert_parity, dense, needs_quantizer, refuses, upstream, warns

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.calibration.minmax import Extremes, MeanMinMax
from ortquant_fixes.fixes.speed import direct_minmax
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer
METHODS = [CalibrationMethod.MinMax, CalibrationMethod.Entropy, CalibrationMethod.Percentile]
every_method = pytest.mark.parametrize("method", METHODS, ids=str)
STATIC_ARGUMENTS = inspect.signature(quantization.quantize_static).parameters
seeds = st.integers(0, 2**32 - 1)


def calibrate(batches, method, model=None, **options):
    onnx.save(model or dense(), "model.onnx")
    calibrator = quantization.create_calibrator("model.onnx", calibrate_method=method, extra_options=options)
    for batch in batches:
        calibrator.collect_data(probing.Reader(batch))
    return calibrator.compute_data()


def draw(random, rows):
    """A random sample. Every other one is rounded, so that it has many equal values and zeros."""
    values = random.standard_normal((rows, 4)) * random.choice([0.5, 1, 3])
    return {"x": (values if random.random() < 0.5 else values.round()).astype("f")}


@given(seeds, st.sampled_from([*METHODS[1:], CalibrationMethod.Distribution]), st.booleans(), st.integers(1, 3))
def test_histograms_are_upstreams_batch_by_batch(seed, method, symmetric, count):
    random = np.random.default_rng(seed)
    batches = [[draw(random, 20) for _ in range(2)] for _ in range(count)]
    options = {"symmetric": symmetric, "num_bins": 20, "num_quantized_bins": 8} if method in METHODS else {}
    with upstream():
        theirs = calibrate(batches, method, **options)
    ours = calibrate(batches, method, **options)
    np.testing.assert_equal({name: vars(ours[name]) for name in ours}, {name: vars(theirs[name]) for name in theirs})


@settings(max_examples=10)
@given(seeds, st.sampled_from([99.999, 99.9, 90, 100]), st.sampled_from([10, 1250, 3001]))
@pytest.mark.usefixtures("unchecked")
def test_the_tail_of_a_percentile_gives_upstreams_bytes(seed, percentile, rows):
    feeds = [draw(np.random.default_rng(seed + index), rows) for index in range(4)]
    options = {"calibrate_method": CalibrationMethod.Percentile, "extra_options": {"CalibPercentile": percentile}}
    assert_parity(lambda: probing.static(dense(), feeds, **options))


# The size of Compress's output depends on the data, so MinMax cannot tell that it is small, and augments the graph.
FIRST_NODES = ["a = Identity(x)", "a = Compress<axis = 0>(x, keep)"]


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


def test_the_number_of_bins_is_not_dropped_in_silence():
    ortquant_fixes.install(skip=["histogram-bins"])
    with warns("CalibNumBins"):
        probing.static(dense(), extra_options={"CalibNumBins": 256})


def test_minmax_moves_to_the_augmented_graph_for_a_large_sample():
    feeds = [draw(np.random.default_rng(rows), rows) for rows in (2, 600_000, 3)]
    assert_parity(lambda: probing.static(dense(), feeds))


@every_method
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_samples_may_vary_in_shape_and_be_empty(method, dtype):
    kind = "float" if dtype is np.float32 else "float16"
    source = probing.model(f"g ({kind}[N, 4] x) => ({kind}[N, 4] y) {{ y = MatMul(x, w) }}", w=np.eye(4, dtype=dtype))
    feeds = [{"x": np.random.default_rng(rows).standard_normal((rows, 4)).astype(dtype)} for rows in (0, 30, 7, 0)]
    assert_close(source, probing.static(source, feeds, calibrate_method=method), feed=feeds[1])


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_no_sample_is_forgotten_within_or_across_batches(limit):
    feeds = [{"x": np.full((1, 4), value, "f")} for value in (-7, 1, 2, 9, 3, 4)]
    ranges = calibrate([feeds[:3], feeds[3:]], CalibrationMethod.MinMax, max_intermediate_outputs=limit)
    assert [bound.item() for bound in ranges["x"].range_value] == [-7, 9]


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


GOOD = {"x": np.ones((1, 4), "f")}
BAD = {
    "none": ([], "no samples.*'x'"),
    "misnamed": ([GOOD, {"image": GOOD["x"]}], "sample 1 lacks the input 'x'.*got 'image'"),
    "type": ([GOOD, GOOD, {"x": np.ones((1, 4))}], "sample 2.*'x': expected float32, got float64"),
    "rank": ([{"x": np.ones(4, "f")}], "sample 0.*rank.*'x': expected 2.*got 1"),
    "size": ([{"x": np.ones((1, 5), "f")}], r"'x': expected \['N', 4\], got \[1, 5\]"),
    "nan": ([{"x": np.full((1, 4), np.nan, "f")}], "'x' is all NaN.*sample 0"),
    "no-dict": ([GOOD["x"]], "sample 0 is a ndarray"),
}


@every_method
@pytest.mark.parametrize(("feeds", "message"), BAD.values(), ids=BAD)
def test_a_bad_sample_is_named(method, feeds, message):
    with refuses(message):
        probing.static(dense(), feeds, calibrate_method=method)


@pytest.mark.parametrize("method", list(CalibrationMethod), ids=str)
def test_the_calibration_table_is_written(method, tmp_path):
    quantization.write_calibration_table(
        calibrate([[{"x": np.linspace(-1, 3, 400, dtype="f").reshape(-1, 4)}]], method)
    )
    assert json.loads((tmp_path / "calibration.json").read_text())
    table = dict(line.split() for line in (tmp_path / "calibration.cache").read_text().splitlines())
    assert float(table["x"]) == pytest.approx(3, abs=0.05)
