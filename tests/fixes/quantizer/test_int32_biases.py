"""Tests of the fixes in `fixes/quantizer/int32_biases.py`."""

import numpy as np
import pytest
from fix_support import IMAGE, ignores_warnings, initializer_values, rows, rows_of_width, warnings_of, with_scalars
from onnx import numpy_helper
from onnxruntime.quantization import QuantType
from support import assert_close, needs_quantizer, static_modes, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import int32_biases

pytestmark = [needs_quantizer, ignores_warnings]


def test_a_bias_beside_a_weight_of_zeros_keeps_its_value():
    source = with_scalars("y = Gemm(x, w, b)", w=np.zeros((4, 4), "f"), b=np.float32([0.1, -0.2, 0.3, 0]))
    feeds, feed = [{"x": np.full((4, 4), 100, "f")}], {"x": np.zeros((4, 4), "f")}
    with warns("^Only zeros were seen in these tensors, so other values will be clipped: 'w'"):
        assert_close(source, probing.operators(source, feeds=feeds), 0.01, feed)


@static_modes
@pytest.mark.parametrize("layer", ["Gemm", "Gemm<transB = 1>", "Conv"])
def test_only_the_channel_whose_bias_overflows_gets_a_wider_scale(layer, quantize):
    weight = np.float32([[1e-9, 2e-9, -1e-9], [1, -2, 3]])
    shapes, weight = {
        "Gemm": (("4, 3", "4, 2"), weight.T),
        "Gemm<transB = 1>": (("4, 3", "4, 2"), weight),
        "Conv": (("4, 3, 1", "4, 2, 1"), weight[:, :, None]),
    }[layer]
    text = f"g (float[{shapes[0]}] x) => (float[{shapes[1]}] y) {{ y = {layer}(x, w, b) }}"
    source = probing.model(text, w=weight, b=np.float32([3, 1]))
    result = quantize(source, per_channel=True, activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8)
    assert_close(source, result, 0.03)
    assert initializer_values(result, "w_scale")[1] < 3 / 63  # As it would be without the bias, also with 7 bits.
    assert 2**29 < initializer_values(result, "b_quantized")[0] <= 2**30 * 1.01


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        ("y = QLinearConv(x, xs, xz, w, ws, wz, ys, yz, b)", 0),
        ("y = com.microsoft.QGemm(x, xs, xz, w, ws, wz, b)", 1),
        ("y = com.microsoft.QGemm<transB = 1>(x, xs, xz, w, ws, wz, b)", 0),
        ("p = DequantizeLinear(x, xs)  q = DequantizeLinear(w, ws)  r = DequantizeLinear(b, s)  y = Gemm(p, q, r)", 1),
    ],
)
def test_the_scales_that_a_bias_depends_on(body, axis):
    assert list(int32_biases._biased_nodes(rows_of_width(body).graph)) == [("xs", "ws", "b", axis)]


@static_modes
@pytest.mark.parametrize("zeros", ["input", "weight", "neither"])
def test_a_scale_is_narrowed_only_for_a_tensor_of_zeros(zeros, quantize):
    """The range 0 to 255 has the scale 1 too."""
    weight = np.eye(4, dtype="f") * (zeros != "weight")
    source = rows_of_width(
        "r = Max(x, zero)  y = Gemm(r, w, b)", w=weight, b=np.float32([1, -2, 3, 4]) / 10**4, zero=np.zeros((), "f")
    )
    feed = {"x": np.eye(4, dtype="f") * 255 * (-1 if zeros == "input" else 1)}
    results = []
    message = warnings_of(lambda: results.append(quantize(source, feeds=[feed])))
    assert ("Only zeros were seen" in message) == (zeros != "neither")
    assert (initializer_values(results[0], "r_scale") == 1) == (zeros != "input")
    assert_close(source, results[0], 0.02, feed)


@static_modes
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_bias_over_tiny_tied_weights_is_kept(quantize, per_channel, weight_type):
    text = IMAGE + "{ a = Conv(x, w, small)  c = Conv(x, w, large)  y = Sub(c, a) }"
    source = probing.model(text, w=np.full((2, 2, 1, 1), 1e-9, "f"), small=np.float32([1, 2]), large=np.float32([9, 7]))
    result = quantize(source, per_channel=per_channel, weight_type=weight_type, activation_type=QuantType.QUInt8)
    assert_close(source, result, optimize=True)


def test_only_the_channel_whose_bias_saturates_gets_a_wider_scale():
    weight = np.random.default_rng(0).standard_normal((4, 4)).astype("f") * np.float32([1, 1e-9, 1, 1])
    options = {"per_channel": True, "weight_type": QuantType.QInt8, "reduce_range": True}

    def tensors(bias):
        source = rows("y = Gemm(x, w, b)", w=weight, b=np.float32([1, bias, 1, 1]))
        assert_close(source, result := probing.operators(source, **options))
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in result.graph.initializer}

    widened, plain = tensors(-3), tensors(0)
    assert (widened["w_scale"] > plain["w_scale"]).tolist() == [False, True, False, False]
    assert np.abs(widened["w_quantized"] * widened["w_scale"] - weight).max(0)[1] <= widened["w_scale"][1]
