"""Tests of the fixes in `fixes/quantizer/clamps.py`."""

import numpy as np
import pytest
from fix_support import ignores_warnings, rows_of_width
from onnx import TensorProto
from support import assert_close, assert_parity, needs_quantizer, no_warning, op_types, static_modes, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer.clamps import QuantizedRange, levels_of

pytestmark = [needs_quantizer, ignores_warnings]


@pytest.mark.parametrize("clamp", ["Relu(h)", "Clip(h, zero, six)"])
def test_a_clamp_whose_output_stays_float_is_kept(clamp):
    source = rows_of_width(f"h = MatMul(x, w)  y = {clamp}", w=(4, 4), zero=np.array(0, "f"), six=np.array(6, "f"))
    operator = clamp.partition("(")[0]
    result = probing.static(source, extra_options={"OpTypesToExcludeOutputQuantization": [operator]})
    assert operator in op_types(result) and operator not in op_types(probing.static(source))
    assert_close(source, result)


def test_the_values_that_a_scale_and_a_zero_point_can_hold():
    assert levels_of(0.5, 28, TensorProto.INT8) == QuantizedRange(-78, 49.5, 0.5)
    assert levels_of(0.5, 0, TensorProto.FLOAT8E4M3FN) is None


def after_a_matmul(body, opset=17):
    """The MatMul gives x itself, whose samples lie between -2.8 and 2.2."""
    numbers = {"low": -1, "high": 1, "two": 2, "far": 50, "below": -50}
    constants = {name: np.array(value, "f") for name, value in numbers.items()}
    text = f"g (float[3, 4] x) => (float[3, K] y) {{ h = MatMul(x, w)  {body} }}"
    return probing.model(text, opset, w=np.eye(4, dtype="f"), pads=np.int64([0, 0, 0, 1]), **constants)


@static_modes
@pytest.mark.parametrize(
    ("body", "opset", "is_dropped"),
    [
        ("y = Relu(h)", 17, True),
        ("y = Clip(h, low, high)", 17, True),
        ("y = Clip(h, , high)", 17, True),
        ("y = Clip(h, low)", 17, True),
        ("y = Clip<min = -1.0, max = 1.0>(h)", 10, True),
        ("y = Clip(h, high, two)", 17, False),
        ("y = Clip(h, below, low)", 17, False),
        ("y = Clip<min = 1.0>(h)", 10, False),
        ("y = Clip<max = -1.0>(h)", 10, False),
        ("k = Neg(high)  y = Clip(h, k, high)", 17, True),
        ("k = Neg(low)  y = Clip(h, k, two)", 17, False),
        ("k = ReduceMean<keepdims = 0>(x)  y = Clip(h, k)", 17, False),
    ],
)
@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_a_clamp_is_dropped_only_if_quantization_clamps_alike(quantize, body, opset, is_dropped):
    source = after_a_matmul(body, opset)
    result = quantize(source)
    assert {"Relu", "Clip"}.isdisjoint(op_types(result)) == is_dropped
    assert_close(source, result)


def test_a_relu_whose_input_has_another_reader_stays():
    source = after_a_matmul("r = Relu(h)  y = Add(r, h)")
    with warns(r"^Left in float, as its bounds are narrower than .* its input: Relu node that gives 'r'\.$"):
        assert_close(source, probing.operators(source))
    with no_warning():
        assert_parity(lambda: probing.operators(source, extra_options={"ActivationSymmetric": True}))


def test_a_relu_stays_when_its_result_is_not_quantized():
    source = after_a_matmul("y = Relu(h)")
    assert_close(source, probing.static(source, extra_options={"OpTypesToExcludeOutputQuantization": ["Relu"]}))


@pytest.mark.parametrize(
    ("body", "is_inside"),
    [
        ("y = Pad(h, pads)", True),
        ("y = Pad(h, pads, high)", True),
        ("y = Pad(h, pads, far)", False),
        ("y = Pad(h, pads, below)", False),
        ('y = Pad<mode = "edge">(h, pads, far)', True),
        ("k = ReduceMean<keepdims = 0>(x)  y = Pad(h, pads, k)", True),
        ("m = ReduceMean<keepdims = 0>(x)  k = Sub(m, far)  y = Pad(h, pads, k)", False),
    ],
)
def test_a_pad_is_quantized_only_if_its_value_fits_its_inputs_range(body, is_inside):
    source = after_a_matmul(body)
    with no_warning() if is_inside else warns("as its fill value lies outside the range of its input: Pad"):
        result = probing.operators(source)
    assert op_types(result)[-1] == ("DequantizeLinear" if is_inside else "Pad")
    assert_close(source, result)


@pytest.mark.parametrize("first", ["Pad(h, pads, value)", "Add(h, value)"])
def test_a_computed_pad_value_may_have_other_readers(first):
    text = f"""g (float[2, 4] x) => (float[2, 4] y) <int64[4] pads = {{0, -1, 0, 1}}> {{
        value = Constant<value = float {{0.5}}>()  h = MatMul(x, w)  t = {first}  y = Pad(t, pads, value) }}"""
    source = probing.model(text, w=(4, 4))
    with warns("Pad node that gives 'y'"):
        assert_close(source, probing.operators(source))
