"""Tests of the fixes in `fixes/quantizer/gemm.py`."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from fix_support import ignores_warnings, pretend_release, quantized_count, rows
from onnx import numpy_helper
from onnxruntime.quantization import QuantType
from support import assert_close, assert_parity, dense, needs_quantizer, no_warning, op_types, static_modes, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import gemm
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


def gemm_model(attributes="", bias=(4,), weight="w"):
    text = f"g (float[4, 4] x) => (float[4, 4] y) {{ y = Gemm{attributes}(x, {weight}, b) }}"
    return probing.model(text, w=(4, 4), b=bias)


@static_modes
@pytest.mark.parametrize("factors", ["<alpha = 0.25>", "<beta = 3.0>", "<alpha = 3.0, beta = -2.0>", "<beta = 0.0>"])
def test_alpha_and_beta_keep_their_meaning_in_the_integer_kernel(quantize, factors):
    with no_warning():
        result = quantize(gemm_model(factors), reduce_range=True)
    assert {"QGemm", "DequantizeLinear"} & set(op_types(result))
    for optimize in (False, True):
        assert_close(gemm_model(factors), result, optimize=optimize)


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
        assert_parity(lambda: probing.static(gemm_model("<alpha = 2.0>"), extra_options={"QuantizeBias": False}))


@static_modes
@pytest.mark.parametrize("bias", [(), (1,), (1, 1), (1, 4)], ids=str)
def test_a_row_or_scalar_bias_per_channel(quantize, bias):
    source = gemm_model("<transB = 1>", np.full(bias, 2, "f"))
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


def test_an_old_release_transposes_a_gemms_only_weight_under_its_own_name(monkeypatch):
    pretend_release(monkeypatch, gemm, "1.31")
    text = "g (float[2, 4] x, float[3, 4] w) => (float[2, 3] y) { y = Gemm<transB = 1>(x, w) }"
    result = copy_of(source := probing.model(text, w=(3, 4)))
    result.graph.value_info.append(result.graph.input[1])
    assert gemm._replace_gemms(None, SimpleNamespace(model=result)) == {}
    assert [(tensor.name, list(tensor.dims)) for tensor in result.graph.initializer] == [("w", [4, 3])]
    assert [value.name for value in (*result.graph.input, *result.graph.value_info)] == ["x"]
    assert_close(source, result, 1e-6)


@pytest.mark.parametrize("name", ["first", "first_MatMul"])
def test_an_excluded_gemm_stays_float_under_either_name(name):
    with no_warning():
        assert quantized_count(probing.dynamic(dense(), nodes_to_exclude=[name])) == 1


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
@pytest.mark.parametrize("bias_shape", [(), (1,), (1, 4), (4,)])
@pytest.mark.parametrize("quantize_bias", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("quantize", [probing.static, probing.operators])
def test_a_bias_of_any_shape_goes_beside_scales_per_channel(bias_shape, quantize_bias, weight_type, quantize):
    source = rows("y = Gemm(x, w, b)", w=(4, 4), b=np.full(bias_shape, 2, "f"))
    options = {"activation_type": QuantType.QUInt8, "weight_type": weight_type, "reduce_range": True}
    result = quantize(source, per_channel=True, extra_options={"QuantizeBias": quantize_bias}, **options)
    assert_close(source, result, optimize=True)
    if quantize_bias and not (bias_shape == (4,) and release_is("<1.20")):
        assert [list(tensor.dims) for tensor in result.graph.initializer if tensor.name == "w_scale"] == [[4]]


@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_row_bias_that_stays_float_costs_no_scales_per_channel(weight_type):
    options = {
        "activation_type": QuantType.QUInt8,
        "weight_type": weight_type,
        "extra_options": {"QuantizeBias": False},
    }
    result = probing.static(rows("y = Gemm(x, w, b)", w=(4, 4), b=(1, 4)), per_channel=True, **options)
    assert [list(tensor.dims) for tensor in result.graph.initializer if tensor.name == "w_scale"] == [[4]]


def test_a_row_bias_that_upstream_takes_keeps_its_bytes():
    source = rows("y = Gemm(x, w, b)", w=(4, 4), b=(1, 4))
    assert_parity(lambda: onnx.GraphProto(node=probing.operators(source, per_channel=True).graph.node))
