"""Tests of the fixes in `fixes/quantizer/weight_formats.py`."""

from types import SimpleNamespace

import onnx
import pytest
from fix_support import INT8, INT16, UINT8, ignores_warnings, pretend_release, rows, rows_of_width, unchecked, with_step
from onnx import TensorProto, numpy_helper
from onnxruntime.quantization import QuantType
from support import assert_close, assert_parity, needs_quantizer, no_warning, static_modes, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import planner
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer import weight_formats
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


@pytest.mark.skipif(release_is("<1.27"), reason="BlockSize is recent")
@pytest.mark.parametrize(
    ("layer", "size", "stays_float"), [("Gemm", 8, False), ("Gemm", 4, True), ("Gemm<transB = 1>", 8, True)]
)
def test_a_bias_is_quantized_only_beside_one_block_per_column(layer, size, stays_float):
    source = rows_of_width(f"y = {layer}(x, w, b)", 21, 8, w=(8, 8), b=(8,))
    source.ir_version = 10
    result = probing.static(source, extra_options={"BlockSize": size})
    assert any(tensor.name == "b" for tensor in result.graph.initializer) == stays_float
    assert_close(source, result)


@pytest.mark.parametrize(
    ("mode", "types", "index", "rank", "releases"),
    [
        (Mode.DYNAMIC, (UINT8, INT8), 1, 3, "1.18 1.20 1.31 1.32"),
        (Mode.QDQ, (UINT8, UINT8), 0, 2, "1.20 1.31"),
        (Mode.QDQ, (UINT8, INT8), 0, 2, ""),
        (Mode.QDQ, (UINT8, INT8), 1, 3, "1.18 1.20 1.31"),
        (Mode.QDQ, (UINT8, INT8), 1, 1, ""),
        (Mode.QDQ, (INT16, INT8), 1, 3, ""),
    ],
)
def test_which_releases_run_an_odd_matmul_in_integers(mode, types, index, rank, releases, monkeypatch):
    plan = SimpleNamespace(mode=mode, request=SimpleNamespace(activation_type=types[0], weight_type=types[1]))
    for release in ("1.18", "1.20", "1.31", "1.32"):
        pretend_release(monkeypatch, weight_formats, release)
        assert weight_formats._runs_in_integers(plan, index, rank) == (release in releases)


@pytest.mark.parametrize(
    ("release", "is_per_tensor"), [("1.19", False), ("1.20", True), ("1.26", True), ("1.27", False)]
)
@pytest.mark.usefixtures("unchecked")
def test_which_releases_refuse_an_asymmetric_conv_per_channel(release, is_per_tensor, monkeypatch):
    pretend_release(monkeypatch, weight_formats, release)
    source = probing.model("g (float[1, 2, 3] x) => (float[1, 2, 3] y) { y = Conv(x, w) }", w=(2, 2, 1))
    result = probing.operators(source, per_channel=True, extra_options={"WeightSymmetric": False})
    assert [not tensor.dims for tensor in result.graph.initializer if tensor.name == "w_scale"] == [is_per_tensor]


@pytest.mark.parametrize(("weight_type", "changed"), [(QuantType.QInt8, {"w"}), (QuantType.QUInt8, set())])
def test_only_the_int8_weights_of_a_dynamic_conv_become_uint8(weight_type, changed, monkeypatch):
    types = {}

    def look(plan):
        weight_formats._find_conv_weights(plan)
        for name in "wv":
            weight = plan.initializers[name]
            types[name] = weight_formats._use_uint8(lambda _q, _w, kind: kind, plan.quantizer, weight, INT8)

    with_step(monkeypatch, planner.PLAN, look)
    text = "g (float[1, 2, 3] x) => (float[1, 2, 3] y) { c = Conv(x, w)  y = MatMul(c, v) }"
    probing.dynamic(probing.model(text, w=(2, 2, 1), v=(3, 3)), weight_type=weight_type)
    assert types == {name: UINT8 if name in changed else INT8 for name in "wv"}


def test_the_user_hears_of_uint8_for_an_int8_conv(monkeypatch):
    with_step(monkeypatch, planner.PLAN, weight_formats._find_conv_weights)
    source = probing.model("g (float[1, 2, 3] x) => (float[1, 2, 3] y) { y = Conv(x, w) }", w=(2, 2, 1))
    with warns("Quantized to uint8, as this onnxruntime has no ConvInteger for int8: weight 'w'"):
        probing.dynamic(source, weight_type=QuantType.QInt8)


def largest_int8(model):
    signed = (tensor for tensor in model.graph.initializer if tensor.data_type == TensorProto.INT8)
    return max((abs(numpy_helper.to_array(tensor).astype(int)).max() for tensor in signed), default=0)


@unchecked
@static_modes
def test_int8_in_place_of_uint8_has_seven_bits(quantize):
    source = probing.model("g (float[2, 4, 3] x) => (float[2, 4, 1] y) { y = Conv(x, w) }", w=(4, 4, 3))
    options = {"activation_type": QuantType.QUInt8, "per_channel": True}
    assert largest_int8(quantize(source, weight_type=QuantType.QUInt8, **options)) <= 64
    assert_parity(lambda: quantize(source, weight_type=QuantType.QInt8, **options))


@pytest.mark.skipif(release_is("<1.27"), reason="this release has no BlockSize")
def test_a_weight_that_cannot_take_blocks_gets_other_scales():
    text = "g (float[2, 16, 3] x) => (float[2, 16] y) { c = Conv(x, k, b)  f = Flatten(c)  y = MatMul(f, w) }"
    source = probing.model(text, 21, 10, k=(32, 16, 3), b=(32,), w=(32, 16))
    result = probing.static(source, extra_options={"BlockSize": 16})
    blocked = [node.input[0] for node in result.graph.node if any(a.name == "block_size" for a in node.attribute)]
    assert blocked == ["w_quantized"]
    assert_close(source, result)


@pytest.mark.parametrize(
    ("quantize", "body", "shapes", "reason"),
    [
        (
            probing.dynamic,
            "y = MatMul(x, w)",
            {"w": (2, 4, 4)},
            "the kernel takes channels only in a matrix on the right",
        ),
        (probing.operators, "y = MatMul(w, x)", {"w": (4, 4)}, None),
        (probing.dynamic, "y = MatMul(x, w)", {"w": (2, 4, 1)}, None),
        (
            probing.static,
            "y = Gemm(x, w, b)",
            {"w": (4, 4), "b": (4, 1)},
            "the bias does not have one value per channel of the weight",
        ),
        (probing.static, "y = Gemm(x, w, b)", {"w": (4, 1), "b": (1, 1)}, None),
        (probing.static, "y = Gemm(x, w, b)", {"w": (4, 4), "b": (4,)}, None),
    ],
)
def test_a_weight_that_cannot_have_channels_is_named(quantize, body, shapes, reason):
    source = rows(body, **shapes)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    source = onnx.shape_inference.infer_shapes(source)
    with warns(rf"^Quantized per tensor, not per channel, as {reason}: weight 'w'\.$") if reason else no_warning():
        assert_close(source, quantize(source, per_channel=True, reduce_range=True))


@pytest.mark.skipif(release_is("<1.27"), reason="needs BlockSize")
@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_a_third_input_that_is_no_bias_goes_beside_blocks():
    text = "g (float[4, 4] x) => (float[4, 4] y) { y = Sum(x, w, x) }"
    source = probing.model(text, 21, 10, w=(4, 4))
    assert_close(source, probing.static(source, op_types_to_quantize=["Sum"], extra_options={"BlockSize": 4}))
