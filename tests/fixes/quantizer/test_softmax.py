"""Tests of the fixes in `fixes/quantizer/softmax.py`."""

import numpy as np
import pytest
from fix_support import assert_cured, ignores_warnings, normal, square, unchecked, with_step
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from support import assert_close, assert_parity, needs_quantizer, static_modes

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import planner
from ortquant_fixes.fixes.quantizer import softmax
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


def test_a_softmax_has_a_range_only_while_upstream_sets_it(monkeypatch):
    seen = []

    def look(plan):
        softmax._with_placeholder_ranges(lambda _: seen.append(set(plan.ranges)), plan.quantizer)
        seen.append(set(plan.ranges))

    with_step(monkeypatch, planner.PLAN, look)
    source = square("h = MatMul(x, w)  y = Softmax(h)", w=(4, 4))
    assert_close(source, probing.static(source, op_types_to_quantize=["MatMul"]))
    assert seen == [{"x", "h", "y"}, {"x", "h"}]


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


def padded_tokens(count):
    return {"x": normal(8, 8), "hidden": np.float32(np.arange(8) < count)}


@unchecked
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
    assert_cured(attention(masking, low), quantize, [padded_tokens(3), padded_tokens(5)])


@unchecked
def test_a_mask_that_no_sample_uses_still_masks():
    text = """g (float[8, 8] x, float[8] hidden) => (float[8, 8] y) <float low = {-10000}> {
        s = MatMul(x, w)  k = Abs(hidden)  m = Mul(k, low)  t = Add(s, m)  y = Softmax(t) }"""
    assert_cured(probing.model(text, w=normal(8, 8) / 20), probing.static, [padded_tokens(0)], padded_tokens(4))


@unchecked
def test_a_small_bias_before_a_softmax_is_no_mask():
    assert_parity(lambda: probing.static(attention("m = Mul(hidden, low)  t = Add(s, m)", -9), [padded_tokens(3)]))


def classifier(classes, sureness, tail="y = Identity(p)"):
    text = f"g (float[4, 8] x) => (float[4, {classes}] y) {{ l = MatMul(x, w)  p = Softmax(l)  {tail} }}"
    return probing.model(text, w=normal(8, classes) * np.float32(sureness), tiny=np.array(1e-9, "f"))


@unchecked
@static_modes
@pytest.mark.parametrize(
    "source",
    [classifier(4000, 0.2), classifier(50, 1, "y = Log(p)"), classifier(50, 1, "e = Add(p, tiny)  y = Log(e)")],
    ids=["long", "log", "guarded log"],
)
def test_small_probabilities(source, quantize):
    assert_cured(source, quantize, probing.samples(source))


@unchecked
@pytest.mark.parametrize(
    "source",
    [classifier(1000, 4), classifier(64, 0.02), classifier(10, 0.1, "y = Log(p)")],
    ids=["sure", "short", "even"],
)
def test_probabilities_that_bear_rounding_keep_their_bytes(source):
    assert_parity(lambda: probing.static(source))


@unchecked
@pytest.mark.skipif(release_is(">=1.32"), reason="the kernel is mended")
@static_modes
def test_a_softmax_whose_length_is_open(quantize):
    text = "g (float[4, N] x, float[4, 4] z) => (float[4, N] y) { h = MatMul(z, w)  p = Softmax(x)  y = MatMul(h, p) }"
    feeds = [{"x": normal(4, size), "z": normal(4, 4)} for size in (1, 5)]
    assert_cured(probing.model(text, w=(4, 4)), quantize, feeds)


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
@pytest.mark.parametrize("quantize", [probing.static, probing.operators])
@pytest.mark.parametrize(
    ("softmax", "opset", "has_one_class"),
    [
        ("Softmax", 17, True),
        ("Softmax<axis = 1>", 17, False),
        ("Softmax<axis = 2>", 12, True),
        ("Softmax<axis = 1>", 12, False),
    ],
)
def test_a_softmax_over_one_class_gives_one(softmax, opset, has_one_class, quantize):
    text = f"g (float[2, 3, 1] x) => (float[2, 3, 1] y) {{ h = Add(x, x)  s = {softmax}(h)  y = Add(s, s) }}"
    source = probing.model(text, opset)
    result = quantize(source)
    assert_close(source, result, optimize=True)
    dequantized = {node.output[0] for node in result.graph.node if node.op_type == "DequantizeLinear"}
    softmaxes = [node for node in result.graph.node if node.op_type == "Softmax"]
    is_float = any(node.input[0] not in dequantized or quantize is probing.operators for node in softmaxes)
    assert is_float == (has_one_class and release_is("<1.32"))
