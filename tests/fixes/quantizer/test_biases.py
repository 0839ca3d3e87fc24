"""Tests of the fixes in `fixes/quantizer/biases.py`."""

import numpy as np
import onnx
import pytest
from fix_support import IMAGE, ignores_warnings, initializer_values, quantized_count, rows, rows_of_width, stored
from onnx import TensorProto
from onnxruntime.quantization import QuantType
from support import assert_close, assert_parity, needs_quantizer, op_types, refuses, static_modes

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import biases
from ortquant_fixes.graph import walk
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


@static_modes
def test_a_bias_that_is_also_an_output_keeps_its_float_values(quantize):
    text = "g (float[4, 4] x) => (float[4, 4] y, float[4] b) { y = Gemm(x, w, b) }"
    source = probing.model(text, w=(4, 4), b=(4,))
    assert_close(source, quantize(source))


@pytest.mark.parametrize("quantize_bias", [False, True])
def test_a_bias_that_a_float_node_also_reads_stays_exact_for_it(quantize_bias):
    source = rows_of_width("h = Gemm(x, w, b)  y = Sub(h, b)", w=(4, 4), b=(4,))
    result = probing.static(source, op_types_to_quantize=["Gemm"], extra_options={"QuantizeBias": quantize_bias})
    (reader,) = (node for node in result.graph.node if node.op_type == "Sub")
    assert np.array_equal(initializer_values(result, reader.input[1]), initializer_values(source, "b"))
    assert any(tensor.data_type == onnx.TensorProto.INT32 for tensor in result.graph.initializer) == quantize_bias


def test_a_float_bias_is_not_multiplied_by_alpha():
    source = probing.model("g (float[4, 4] x) => (float[4, 4] y) { y = Gemm<alpha = 0.25>(x, w, b) }", w=(4, 4), b=(4,))
    result = probing.static(source, reduce_range=True, extra_options={"QuantizeBias": False})
    assert_close(source, result, optimize=True)
    assert ("Add" in op_types(result)) == release_is(">=1.21,<1.28")


def test_a_bias_in_a_constant_node_survives_the_sessions_own_rounding():
    text = "g (float[1, 2, 3] x) => (float[1, 2, 3] y) { b = Constant<value = float[2] {3, 2}>()  y = Conv(x, w, b) }"
    source = probing.model(text, w=np.full((2, 2, 1), 1e-9, "f"))
    result = probing.static(source, activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8)
    assert_close(source, result, optimize=True)
    assert ("Constant" in op_types(result)) == release_is("<1.21")


@static_modes
@pytest.mark.usefixtures("unchecked")
def test_each_user_of_a_shared_bias_has_its_own_scale(quantize):
    text = (
        IMAGE + "<float big = {100}> { b0 = Conv(x, w, b)  b1 = Mul(b0, big)  c = Conv(b1, v, b)  y = Conv(c, w, b) }"
    )
    source = probing.model(text, w=(2, 2, 1, 1), v=np.full((2, 2, 1, 1), 0.003, "f"), b=(2,))
    result = quantize(source, reduce_range=True)
    assert_close(source, result, 0.12, optimize=True)
    assert quantized_count(result) == 3


def test_copies_are_numbered_past_every_number_in_use():
    number = biases._NumberedNames(["b", "b7", "b2", "c_1", "d10"])
    assert [number(name, {"b9", "b10"}) for name in ("b", "b", "c", "c_", "d1", "e")] == [
        "b8",
        "b11",
        "c0",
        "c_2",
        "d11",
        "e0",
    ]


@pytest.mark.parametrize("name", ["", "w", 7])
def test_a_name_generator_must_give_a_free_name(name, monkeypatch):
    monkeypatch.setattr(biases, "_name_generator", None)
    ortquant_fixes.set_name_generator(lambda _name, _taken: name)
    with refuses(f"^The name generator gave {name!r} for a copy of 'b'"):
        probing.static(rows("h = Gemm(x, w, b)  y = Gemm(h, w, b)", w=(4, 4), b=(4,)))


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        ("h = Gemm(x, w, b)  i = Gemm(x, w, b)  y = Sub(h, x)", 1),
        ("h = Gemm(x, w, b)  i = Gemm(x, v, b)  y = Sub(h, i)", 2),
        ("h = Gemm(x, w, b)  y = Gemm(h, w, b)", 2),
        ("h = Gemm(x, w, b)  y = Sub(h, b)", 1),
    ],
    ids=["same-scales", "other-weight", "other-input", "also-read-as-float"],
)
def test_the_operator_format_has_one_bias_for_each_pair_of_scales(body, copies):
    source = rows(body, w=(4, 4), v=(4, 4), b=(4,))
    assert_close(source, result := probing.operators(source))
    assert stored(result, TensorProto.INT32, 1) == copies


def with_float_bias(source, kind=QuantType.QUInt8, **extra):
    extra |= {"QuantizeBias": False, "UseQDQContribOps": kind is QuantType.QUInt16 and release_is("<1.21")}
    return probing.static(source, activation_type=kind, weight_type=kind, extra_options=extra)


@pytest.mark.parametrize("pair_on_weight", [False, True])
@pytest.mark.parametrize(
    ("body", "shape", "weight_shape"),
    [
        ("y = Conv(x, w, b)", "1, 2, 3", (2, 2, 1)),
        ("c = Conv(x, w, b)  y = Relu(c)", "1, 2, 3, 3", (2, 2, 1, 1)),
        ("y = ConvTranspose(x, w, b)", "1, 2, 3, 3", (2, 2, 1, 1)),
        ("y = Gemm<beta = 0.5>(x, w, b)", "3, 2", (2, 2)),
    ],
)
def test_a_float_bias_survives_the_sessions_own_rounding(body, shape, weight_shape, pair_on_weight):
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ {body} }}"
    source = probing.model(text, w=np.full(weight_shape, 1e-9, "f"), b=np.array([3, 2], "f"))
    result = with_float_bias(source, AddQDQPairToWeight=pair_on_weight)
    assert_close(source, result, optimize=True)
    assert "beta" in body or {tensor.name for tensor in result.graph.initializer} <= walk.read_names(result.graph)


@pytest.mark.skipif(release_is("<1.21"), reason="earlier sessions leave a float bias alone")
def test_a_float16_bias_survives_scales_whose_product_underflows():
    numbers = {"w": np.eye(4, dtype="f2").reshape(4, 4, 1), "b": np.array([3, 2, 1, 4], "f2")}
    source = probing.model("g (float16[1, 4, 4] x) => (float16[1, 4, 4] y) { y = Conv(x, w, b) }", 21, 10, **numbers)
    assert_close(source, with_float_bias(source, QuantType.QUInt16), optimize=True)


def test_a_float_bias_that_fits_stays_in_its_layer():
    source = rows("y = Gemm(x, w, b)", w=(4, 4), b=(4,))
    assert_parity(lambda: onnx.GraphProto(node=with_float_bias(source).graph.node))
