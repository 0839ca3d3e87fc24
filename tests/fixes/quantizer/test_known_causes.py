"""The known causes of a ruined result are cured without a look at the result, and near misses keep their bytes."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from support import assert_close, assert_parity, needs_quantizer, op_types, run, static_modes, upstream, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime.release import release_is

pytestmark = [
    needs_quantizer,
    pytest.mark.usefixtures("unchecked"),
    pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning"),
]
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


def cured(source, quantize, feeds, unseen=None, tolerance=0.08):
    """Upstream's result is far off on the sample, and ours is close and has a quantized weight."""
    feed = unseen or feeds[0]
    with upstream(), pytest.raises(Exception):  # noqa: B017  (It may not even run.)
        assert_close(source, quantize(source, feeds=feeds, reduce_range=True), 2 * tolerance, feed, optimize=True)
    result = quantize(source, feeds=feeds, reduce_range=True)
    assert_close(source, result, tolerance, feed, optimize=True)
    assert any(tensor.name == "w_quantized" for tensor in result.graph.initializer)


def by_a_client(source, feeds, **options):
    with probing.saved(source) as (path, augmented):
        calibrator = quantization.create_calibrator(path, augmented_model_path=augmented)
        calibrator.collect_data(probing.Reader(feeds))
        types, ranges = (QuantType.QInt8, QuantType.QUInt8), calibrator.compute_data()
        op_types_to_quantize = ["MatMul", "Add", "Mul", "Softmax"]
        quantizer = quantization.QDQQuantizer(source, False, True, *types, ranges, [], [], op_types_to_quantize, {})
        quantizer.quantize_model()
        quantizer.model.topological_sort()
        return quantizer.model.model


def attention(masking, low):
    text = f"""g (float[8, 8] x, float[8] hidden) => (float[8, 8] y) {{
        s = MatMul(x, w)  {masking}  p = Softmax(t)  y = MatMul(p, x) }}"""
    return probing.model(text, w=normal(8, 8) / 3, low=np.array(low, "f"))


def padded(count):
    return {"x": normal(8, 8), "hidden": np.float32(np.arange(8) < count)}


@pytest.mark.parametrize("quantize", [probing.static, probing.operators, by_a_client])
@pytest.mark.parametrize(
    ("masking", "low"),
    [
        ("m = Mul(hidden, low)  t = Add(s, m)", -1e4),
        ("m = Mul(hidden, low)  t = Sub(s, m)", 1e9),
        ("b = Cast<to = 9>(hidden)  t = Where(b, low, s)", -1e9),
    ],
)
def test_a_mask(masking, low, quantize):
    cured(attention(masking, low), quantize, [padded(3), padded(5)])


def test_a_mask_that_no_sample_uses_still_masks():
    text = """g (float[8, 8] x, float[8] hidden) => (float[8, 8] y) <float low = {-10000}> {
        s = MatMul(x, w)  k = Abs(hidden)  m = Mul(k, low)  t = Add(s, m)  y = Softmax(t) }"""
    cured(probing.model(text, w=normal(8, 8) / 20), probing.static, [padded(0)], padded(4))


def test_a_small_bias_before_a_softmax_is_no_mask():
    assert_parity(lambda: probing.static(attention("m = Mul(hidden, low)  t = Add(s, m)", -9), [padded(3)]))


def classifier(classes, sureness, tail="y = Identity(p)"):
    text = f"g (float[4, 8] x) => (float[4, {classes}] y) {{ l = MatMul(x, w)  p = Softmax(l)  {tail} }}"
    return probing.model(text, w=normal(8, classes) * np.float32(sureness), tiny=np.array(1e-9, "f"))


@static_modes
@pytest.mark.parametrize(
    "source",
    [classifier(4000, 0.2), classifier(50, 1, "y = Log(p)"), classifier(50, 1, "e = Add(p, tiny)  y = Log(e)")],
    ids=["long", "log", "guarded log"],
)
def test_small_probabilities(source, quantize):
    cured(source, quantize, probing.samples(source))


@pytest.mark.parametrize(
    "source",
    [classifier(1000, 4), classifier(64, 0.02), classifier(10, 0.1, "y = Log(p)")],
    ids=["sure", "short", "even"],
)
def test_probabilities_that_bear_rounding_keep_their_bytes(source):
    assert_parity(lambda: probing.static(source))


@static_modes
def test_indexes_that_are_computed_in_float(quantize):
    text = """g (float[32] level) => (float[32, 8] y) <float top = {999}> {
        place = Mul(level, top)  ids = Cast<to = 7>(place)  e = Gather(table, ids)  y = MatMul(e, w) }"""
    cured(probing.model(text, table=(1000, 8), w=(8, 8)), quantize, [{"level": RANDOM.random(32, "f")}])


@static_modes
def test_sizes_that_are_computed_in_float(quantize):
    text = """g (float[1, 2, N] x) => (float[1, 2, M] y) <float[3] factors = {1, 1, 2}> { c = Conv(x, w)
        s = Shape(c)  f = Cast<to = 1>(s)  m = Mul(f, factors)  sizes = Cast<to = 7>(m)  y = Resize(c, , , sizes) }"""
    cured(probing.model(text, w=(2, 2, 1)), quantize, [{"x": normal(1, 2, 300)}])


def test_a_result_that_is_only_cast_to_integers_keeps_its_bytes():
    text = "g (float[4, 4] x) => (int64[4, 4] y) { h = MatMul(x, w)  m = Mul(h, h)  y = Cast<to = 7>(m) }"
    assert_parity(lambda: probing.static(probing.model(text, w=(4, 4))))


@static_modes
@pytest.mark.parametrize("state", ["h = Identity(state)", "h = Transpose(state)"])
def test_a_state_that_was_always_zero(state, quantize):
    text = f"""g (float[8, 8] x, float[8, 8] state) => (float[8, 8] y) {{
        {state}  a = MatMul(x, w)  c = Gemm(h, u, b)  y = Add(a, c) }}"""
    source, zeros = probing.model(text, w=(8, 8), u=normal(8, 8) / 2, b=normal(8) / 100), np.zeros((8, 8), "f")
    feeds = [{"x": normal(8, 8) * 2, "state": zeros}]
    cured(source, quantize, feeds, {"x": normal(8, 8) / 2, "state": np.tanh(normal(8, 8)).T})


def joined(factor):
    text = """g (float[2, 4] x) => (float[8, 2] y) { h = MatMul(x, w)
        scores = Sigmoid(h)  boxes = Mul(h, k)  c = Concat<axis = 1>(boxes, scores)  y = Transpose(c) }"""
    return probing.model(text, w=(4, 4), k=np.float32([factor]))


@static_modes
def test_scores_beside_boxes(quantize):
    source = joined(300)
    feed = probing.samples(source)[0]
    with warns("Concat joins ranges so unequal"):
        result = quantize(source, reduce_range=True)
    np.testing.assert_allclose(run(result, feed)[0][4:], run(source, feed)[0][4:], atol=0.03)
    assert_parity(lambda: quantize(joined(2)))


@pytest.mark.skipif(release_is("<1.21"), reason="both kernels divide alike")
@static_modes
def test_an_average_pool_is_spared_only_with_a_short_last_window(quantize):
    def pooled(size):
        text = f"""g (float[1, 2, {size}] x) => (float[1, 2, N] y) {{ c = Conv(x, w)
            p = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1, count_include_pad = 1>(c)
            y = Conv(p, v) }}"""
        return probing.model(text, 19, 9, w=(2, 2, 1), v=(2, 2, 1))

    cured(pooled(3), quantize, probing.samples(pooled(3)))
    assert_parity(lambda: quantize(pooled(4)))


@pytest.mark.skipif(release_is(">=1.32"), reason="the kernel is mended")
@static_modes
def test_a_softmax_whose_length_is_open(quantize):
    text = "g (float[4, N] x, float[4, 4] z) => (float[4, N] y) { h = MatMul(z, w)  p = Softmax(x)  y = MatMul(h, p) }"
    feeds = [{"x": normal(4, size), "z": normal(4, 4)} for size in (1, 5)]
    cured(probing.model(text, w=(4, 4)), quantize, feeds)


def largest_int8(model):
    signed = (tensor for tensor in model.graph.initializer if tensor.data_type == TensorProto.INT8)
    return max((abs(numpy_helper.to_array(tensor).astype(int)).max() for tensor in signed), default=0)


@static_modes
def test_int8_in_place_of_uint8_has_seven_bits(quantize):
    source = probing.model("g (float[2, 4, 3] x) => (float[2, 4, 1] y) { y = Conv(x, w) }", w=(4, 4, 3))
    options = {"activation_type": QuantType.QUInt8, "per_channel": True}
    assert largest_int8(quantize(source, weight_type=QuantType.QUInt8, **options)) <= 64
    assert_parity(lambda: quantize(source, weight_type=QuantType.QInt8, **options))


def convolutions(spread):
    sizes = np.float32([spread, 1, 1, 1])
    text = "g (float[1, 4, 8] x) => (float[1, 4, 4] y) { c = Conv(x, w)  d = Div(c, sizes)  y = MatMul(d, v) }"
    return probing.model(text, w=normal(4, 4, 1) * sizes[:, None, None], sizes=sizes[:, None], v=(8, 4))


def test_a_conv_whose_channels_one_scale_would_wipe_out_computes_in_float():
    with warns("One scale would wipe out most channels of the Conv"):
        result = probing.dynamic(source := convolutions(500))
    assert_close(source, result, 0.03, optimize=True)
    assert {"Conv", "MatMulInteger"} <= set(op_types(result))
    assert [t.data_type for t in result.graph.initializer if list(t.dims) == [4, 4, 1]] == [TensorProto.INT8]
    assert_parity(lambda: probing.dynamic(convolutions(3)))
    with warns("likely ruined"):
        assert_parity(lambda: probing.dynamic(source, per_channel=False))


def branching(inside, outside):
    text = """g (float[2, 32] x, bool c) => (float[2, N] y) { h = If(c) <
        then_branch = a () => (float[2, M] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, M] t) { n = Neg(x)  t = MatMul(n, w) }>  y = MatMul(h, v) }"""
    return probing.model(text, w=(32, inside), v=(inside, outside))


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_subgraphs_are_quantized_if_they_hold_most_weights_and_the_caller_allows_it(mode):
    feeds = [{"x": normal(2, 32), "c": np.array(flag)} for flag in (True, False)]
    options = {"feeds": feeds} if mode == "static" else {}

    def quantize(source, **more):
        return getattr(probing, mode)(source, reduce_range=True, **options, **more)

    mine = {}
    result = quantize(source := branching(32, 8), extra_options=mine)
    assert all(tensor.name != "w" for tensor in result.graph.initializer) and mine == {}
    assert_close(source, result, feed=feeds[1], optimize=True)
    assert_parity(lambda: quantize(source, extra_options={"EnableSubgraph": False}))
    assert_parity(lambda: quantize(branching(32, 64)))
