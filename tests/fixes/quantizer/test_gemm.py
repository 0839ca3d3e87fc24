import numpy as np
import pytest
from onnx import numpy_helper
from support import assert_close, assert_parity, needs_quantizer, no_warning, op_types, static_modes, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer


def gemm(attributes="", bias=(4,), weight="w"):
    text = f"g (float[4, 4] x) => (float[4, 4] y) {{ y = Gemm{attributes}(x, {weight}, b) }}"
    return probing.model(text, w=(4, 4), b=bias)


@static_modes
@pytest.mark.parametrize("factors", ["<alpha = 0.25>", "<beta = 3.0>", "<alpha = 3.0, beta = -2.0>", "<beta = 0.0>"])
def test_alpha_and_beta_keep_their_meaning_in_the_integer_kernel(quantize, factors):
    with no_warning():
        result = quantize(gemm(factors), reduce_range=True)
    assert {"QGemm", "DequantizeLinear"} & set(op_types(result))
    for optimize in (False, True):
        assert_close(gemm(factors), result, optimize=optimize)


@static_modes
def test_alpha_without_a_constant_weight_keeps_the_gemm_float(quantize):
    text = "g (float[4, 4] x) => (float[4, 4] y) { h = Gemm<alpha = 0.25>(x, x, b)  t = Tanh(h)  y = MatMul(t, w) }"
    source = probing.model(text, w=(4, 4), b=(4,))
    with warns("the integer Gemm would apply alpha to the bias"):
        result = quantize(source, reduce_range=True)
    assert_close(source, result, optimize=True)


def test_alpha_is_left_alone_where_it_does_no_harm():
    without_bias = probing.model("g (float[4, 4] x) => (float[4, 4] y) { y = Gemm<alpha = 2.0>(x, w) }", w=(4, 4))
    assert_parity(lambda: probing.static(without_bias))
    if not release_is(">=1.21,<1.28"):  # These sessions multiply even a float bias by alpha.
        assert_parity(lambda: probing.static(gemm("<alpha = 2.0>"), extra_options={"QuantizeBias": False}))


@static_modes
@pytest.mark.parametrize("bias", [(), (1,), (1, 1), (1, 4)], ids=str)
def test_a_row_or_scalar_bias_per_channel(quantize, bias):
    source = gemm("<transB = 1>", np.full(bias, 2, "f"))
    assert_close(source, quantize(source, per_channel=True, reduce_range=True), optimize=True)


LOWERED = {
    "plain": "y = Gemm(x, w, b)",
    "transposed": "y = Gemm<transB = 1>(x, w)",
    "computed": "h = Gemm<transB = 1>(x, x, b)  y = MatMul(h, w)",
    "kept": "h = Gemm<alpha = 2.0>(x, w)  i = Gemm<beta = 2.0>(h, w, b)  j = Gemm<transA = 1>(i, w)  y = Gemm(j, w)",
}


@pytest.mark.parametrize("body", LOWERED.values(), ids=LOWERED)
@pytest.mark.parametrize("name", ["", "layer"])
def test_dynamic_quantization_turns_gemm_into_matmul_as_upstream_does(body, name):
    source = probing.model(f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}", w=(4, 4), b=(4,))
    source.graph.node[0].name = name
    assert_parity(lambda: probing.dynamic(source))


@pytest.mark.parametrize("right", ["w", "x"])
def test_an_operand_that_two_gemms_transpose_is_transposed_once(right):
    body = f"h = Gemm<transB = 1>(x, {right})  i = Gemm<transB = 1>(h, {right})  j = MatMul(x, w)  y = Add(i, j)"
    source = probing.model(f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}", w=(4, 4))
    assert_close(source, result := probing.dynamic(source))
    matrices = [tensor for tensor in result.graph.initializer if numpy_helper.to_array(tensor).ndim == 2]
    assert (len(matrices), op_types(result).count("Transpose")) == ((2, 0) if right == "w" else (1, 1))
