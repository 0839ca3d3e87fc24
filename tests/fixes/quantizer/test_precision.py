"""Values that 8 bits cannot hold stay exact, without a run of the result. Near misses keep upstream's bytes."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import assert_close, assert_parity, every_mode, needs_quantizer, op_types, run, static_modes, warns

from ortquant_fixes.fixes import probing

pytestmark = [
    needs_quantizer,
    pytest.mark.usefixtures("unchecked"),
    pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning"),
]
RATES = (10000 ** (-np.arange(8) / 8)).astype("f")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f")


def is_quantized(result, name):
    return name not in {tensor.name for tensor in result.graph.initializer}


def by_a_client(source, feeds):
    """Calibrate and quantize as Optimum does."""
    onnx.save(source, "in.onnx")
    op_types = ["MatMul", "Mul", "Add"]
    calibrator = quantization.create_calibrator("in.onnx", op_types)
    calibrator.collect_data(probing.Reader(feeds))
    ranges, unsigned = calibrator.compute_data(), quantization.QuantType.QUInt8
    quantizer = quantization.QDQQuantizer(
        onnx.load("in.onnx"), False, False, unsigned, unsigned, ranges, [], [], op_types, {}
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return quantizer.model.model


calibrating = pytest.mark.parametrize(
    "quantize", [probing.static, probing.operators, by_a_client], ids=["qdq", "operators", "client"]
)
POSITIONS = {
    "rotary": "p = Unsqueeze(real, last)  a = MatMul(p, row)  e = Sin(a)",
    "sinusoid": "p = Unsqueeze(real, last)  a = Mul(p, rates)  e = Cos(a)",
    "slopes": "p = Unsqueeze(real, last)  a = Mul(p, rates)  e = Mul(a, rates)",
}


@calibrating
@pytest.mark.parametrize("nodes", POSITIONS.values(), ids=POSITIONS)
def test_positions_beyond_the_longest_sample(nodes, quantize):
    text = f"""g (float[S, 8] x) => (float[S, 8] e, float[S, 8] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}}> {{
        shape = Shape(x)  n = Gather(shape, zero)  steps = Range(zero, n, one)  real = Cast<to = 1>(steps)
        {nodes}  y = MatMul(x, w) }}"""
    source = probing.model(text, w=(8, 8), **({"row": RATES[None]} if "row" in nodes else {"rates": RATES}))
    result, feed = quantize(source, feeds=probing.samples(source)), {"x": normal(100, 8)}
    np.testing.assert_allclose(run(result, feed, optimize=True)[0], run(source, feed)[0], atol=1e-4)
    assert is_quantized(result, "w")


@calibrating
@pytest.mark.parametrize("kind", ["int64", "float"])
def test_a_length_that_is_computed_in_float(kind, quantize):
    text = f"""g ({kind}[1] n, float[2, 8] x) => (int64[1] left, float[2, 8] y) <float third = {{0.334}}> {{
        real = Cast<to = 1>(n)  part = Mul(real, third)  whole = Floor(part)  left = Cast<to = 7>(whole)
        scaled = Mul(x, third)  y = MatMul(scaled, w) }}"""
    source = probing.model(text, w=(8, 8))
    feeds = [{"n": np.array([n], "i8" if kind == "int64" else "f"), "x": normal(2, 8)} for n in range(101, 3000, 381)]
    result = quantize(source, feeds=feeds)
    assert [run(result, feed)[0] for feed in feeds] == [run(source, feed)[0] for feed in feeds]


@static_modes
def test_integer_features_and_masks_keep_their_bytes(quantize):
    text = """g (int64[N, 8] counts, int64[N, 8] mask) => (float[N, 8] y) <float half = {0.5}> {
        c = Cast<to = 1>(counts)  m = Cast<to = 1>(mask)  h = Mul(c, half)  k = Mul(h, m)  y = MatMul(k, w) }"""
    feeds = [{"counts": np.arange(16, dtype="i8").reshape(2, 8), "mask": np.eye(2, 8, dtype="i8")}]
    assert_parity(lambda: quantize(probing.model(text, w=(8, 8)), feeds=feeds))


@every_mode
@pytest.mark.parametrize(
    "nodes", ["a = MatMul(t, row)", "a = Gemm(t, row, rates)", "h = MatMul(t, row)  a = Add(h, rates)"]
)
def test_the_angles_of_a_time_step(nodes, quantize):
    text = f"g (float[N, 1] t) => (float[N, 8] y) {{ {nodes}  s = Sin(a)  y = MatMul(s, w) }}"
    source = probing.model(text, row=RATES[None], w=(8, 8), **({"rates": RATES} if "rates" in nodes else {}))
    feed = {"t": np.linspace(0, 999, 32, dtype="f")[:, None]}
    result = quantize(source) if quantize is probing.dynamic else quantize(source, feeds=[feed])
    assert_close(source, result, feed=feed)
    assert is_quantized(result, "w")


@every_mode
def test_a_sine_of_small_angles_keeps_its_bytes(quantize):
    text = "g (float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)  a = Mul(h, gains)  y = Sin(a) }"
    assert_parity(lambda: quantize(probing.model(text, w=(8, 8), gains=np.linspace(0.5, 1, 8, dtype="f"))))


SPECTRA = {
    "power": "p = Mul(f, f)  l = Log(p)",
    "magnitude": "p = Pow(f, two)  m = Sqrt(p)  c = Max(m, tiny)  l = Log(c)",
    "mel": "p = Abs(f)  m = MatMul(p, bank)  c = Add(m, tiny)  l = Log(c)",
    "squared twice": "p = Mul(f, f)  m = Sqrt(p)  q = Mul(m, m)  l = Log(q)",
    "root": "p = Mul(f, f)  l = Pow(p, tenth)",
}


@pytest.mark.parametrize("nodes", SPECTRA.values(), ids=SPECTRA)
def test_a_spectrogram_before_a_log(nodes):
    text = f"""g (float[N, 16] x) => (float[N, 16] l, float[N, 8] y)
        <float two = {{2}}, float tiny = {{0.000001}}, float tenth = {{0.1}}> {{
        first = MatMul(x, stage)  f = MatMul(first, basis)  {nodes}  y = MatMul(l, w) }}"""
    source = probing.model(text, stage=(16, 16), basis=(16, 16), bank=np.eye(16, dtype="f"), w=(16, 8))
    result, feed = probing.dynamic(source), {"x": normal(4, 16)}
    np.testing.assert_allclose(run(result, feed)[0], run(source, feed)[0], atol=1e-4)
    assert is_quantized(result, "w")


def test_a_log_of_probabilities_keeps_its_bytes():
    text = "g (float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)  p = Softmax(h)  y = Log(p) }"
    assert_parity(lambda: probing.dynamic(probing.model(text, w=(8, 8))))


def with_a_gain():
    text = """g (float[4, 8] x, float[2] settings) => (float[4, 8] y) <int64 second = {1}> {
        h = MatMul(x, w)  gain = Gather(settings, second)  y = Mul(h, gain) }"""
    return probing.model(text, w=(8, 8))


@calibrating
def test_a_setting_that_no_sample_varied(quantize):
    feeds = [{"x": normal(4, 8, seed=seed), "settings": np.array([seed, 1], "f")} for seed in range(4)]
    with warns("no sample varied the input 'settings'"):
        result = quantize(with_a_gain(), feeds=feeds)
    assert_close(with_a_gain(), result, feed=feeds[0] | {"settings": np.array([0, 5], "f")})
    assert is_quantized(result, "w")


@static_modes
def test_a_setting_that_the_samples_varied_keeps_its_bytes(quantize):
    assert_parity(lambda: quantize(with_a_gain()))


def with_a_state(update="new_total = Add(total, u)"):
    text = f"""g (float[1, 8] x, float[1, 8] total) => (float[1, 8] new_total, float[1, 8] y)
        <float keep = {{0.999}}> {{
        u = MatMul(x, w)  {update}  a = MatMul(new_total, v)  b = MatMul(total, v)  y = Add(a, b) }}"""
    return probing.model(text, w=np.eye(8, dtype="f"), v=(8, 8))


@calibrating
@pytest.mark.parametrize("update", ["new_total = Add(total, u)", "k = Mul(total, keep)  new_total = Add(k, u)"])
def test_a_state_that_moves_by_less_than_a_level(update, quantize):
    source, ones = with_a_state(update), np.ones((1, 8), "f")
    result = quantize(source, feeds=[{"x": ones * x, "total": ones * total} for x, total in ((0.5, 0), (1, 1000))])
    for feed in ({"x": ones, "total": ones * total} for total in (0, 1, 333)):
        np.testing.assert_allclose(run(result, feed, optimize=True)[0], run(source, feed)[0], atol=0.01)
    assert is_quantized(result, "w") and is_quantized(result, "v")
    onnx.checker.check_model(result)


@static_modes
def test_a_state_that_moves_in_large_steps_keeps_its_bytes(quantize):
    assert_parity(lambda: quantize(with_a_state()))


UNITS = np.logspace(-1, 4, 16, dtype="f")
UNEQUAL = {
    "rows": ("a = Mul(x, units)  y = MatMul(a, w)", normal(16, 16) / UNITS[:, None]),
    "columns": ("a = MatMul(x, w)  y = Div(a, units)", normal(16, 16) * UNITS),
    "gemm": ("a = Gemm<transB = 1>(x, w)  y = Div(a, units)", normal(16, 16) * UNITS[:, None]),
}


@pytest.mark.parametrize(("nodes", "weight"), UNEQUAL.values(), ids=UNEQUAL)
def test_rows_or_columns_of_very_unequal_sizes(nodes, weight):
    source = probing.model(f"g (float[32, 16] x) => (float[32, 16] y) {{ {nodes} }}", w=weight, units=UNITS)
    with warns("differ by orders of magnitude"):
        result = probing.dynamic(source)
    assert is_quantized(result, "w")
    assert_close(source, result, 0.02)


def test_a_table_with_very_unequal_rows_and_a_layer_that_is_tied_to_it():
    text = """g (int64[N] ids) => (float[N, 16] e, float[N, 16] y) {
        e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }"""
    source = probing.model(text, table=normal(16, 16) * UNITS[:, None])
    assert_close(source, result := probing.dynamic(source), 0.02, {"ids": np.arange(3, dtype="i8")})
    assert [tensor.data_type for tensor in result.graph.initializer if tensor.dims == [16, 16]] == [
        onnx.TensorProto.INT8
    ]


def test_a_weight_that_is_unequal_along_both_axes_stays_float():
    text = "g (float[4, 16] x) => (float[4, 16] y) { a = Mul(x, units)  h = MatMul(a, w)  y = Div(h, units) }"
    source = probing.model(text, w=normal(16, 16) / UNITS[:, None] * UNITS, units=UNITS)
    assert_close(source, probing.dynamic(source), 0.001)


def test_one_input_feature_in_a_large_unit():
    units = np.array([10000] + [1] * 15, "f")
    source = probing.model(
        "g (float[N, 16] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=normal(16, 16) / units[:, None]
    )
    assert_close(source, probing.dynamic(source), 0.02, {"x": normal(4, 16) * units})


def test_a_single_outlier_keeps_its_bytes_and_unequal_columns_their_integer_kernel():
    text, weight = "g (float[4, 256] x) => (float[4, 16] y) { y = MatMul(x, w) }", normal(256, 16)
    weight[0, 0] = 300
    assert_parity(lambda: probing.dynamic(probing.model(text, w=weight)))
    result = probing.dynamic(probing.model(text, w=normal(256, 16) * UNITS), per_channel=True)
    assert "MatMulInteger" in op_types(result)


def test_rows_that_span_three_orders_of_magnitude():
    units = np.logspace(0, 3, 64, dtype="f")
    text = "g (float[4, 64] x) => (float[4, 64] y) { a = Mul(x, units)  y = MatMul(a, w) }"
    source = probing.model(text, w=normal(64, 64) / units[:, None], units=units)
    assert_close(source, probing.dynamic(source), 0.02)


@static_modes
@pytest.mark.parametrize(
    "length",
    [
        "shape = Shape(x)  n = Gather(shape, one)  count = Cast<to = 1>(n)",
        "real = Cast<to = 1>(mask)  count = ReduceSum(real)",
    ],
    ids=["shape", "mask"],
)
def test_a_mean_over_more_tokens_than_any_sample_had(length, quantize):
    text = f"""g (float[1, S, 8] x, int64[1, S] mask) => (float[1, 8] y)
        <int64 one = {{1}}, int64[1] tokens = {{1}}, float tiny = {{0.001}}> {{ {length}  safe = Add(count, tiny)
        h = MatMul(x, w)  r = Abs(h)  total = ReduceSum<keepdims = 0>(r, tokens)  y = Div(total, safe) }}"""
    source = probing.model(text, w=(8, 8))
    short, long = ({"x": normal(1, size, 8), "mask": np.ones((1, size), "i8")} for size in (20, 100))
    assert_close(source, quantize(source, feeds=[short], reduce_range=True), feed=long)
