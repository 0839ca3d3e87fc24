import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType
from support import (
    assert_close,
    assert_parity,
    dense,
    every_mode,
    needs_quantizer,
    no_warning,
    op_types,
    static_modes,
    warns,
)

from ortquant_fixes.fixes import probing

pytestmark = needs_quantizer
IMAGE = "g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) "
ROWS = "g (float[3, 4] x) => (float[3, 4] y) "


def quantized_count(model):
    dequantized = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    fed = sum(
        node.op_type in ("Conv", "Gemm", "MatMul") and dequantized >= set(node.input[:2]) for node in model.graph.node
    )
    return fed + sum(
        op.endswith("Integer") or op in ("QLinearConv", "QLinearMatMul", "QGemm") for op in op_types(model)
    )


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


@every_mode
def test_float16(quantize):
    text = "g (float16[3, 4] x) => (float16[3, 4] y) { h = Gemm(x, w, b)  s = Softmax(h)  y = MatMul(s, w) }"
    source = probing.model(text, w=np.eye(4, dtype=np.float16) + np.float16(0.1), b=np.ones(4, np.float16))
    assert_close(source, result := quantize(source))
    assert quantized_count(result) == 2


@every_mode
@pytest.mark.parametrize("opset", [7, 9, 11])
def test_old_opsets_per_channel(quantize, opset):
    bounds = "" if opset > 10 else "<min = -1.0, max = 1.0>"
    source = probing.model(ROWS + f"{{ h = MatMul(x, w)  y = Clip{bounds}(h) }}", opset, w=(4, 4))
    assert_close(source, result := quantize(source, per_channel=True, reduce_range=True))
    assert any(list(tensor.dims) == [4] and tensor.name == "w_scale" for tensor in result.graph.initializer)


@every_mode
def test_unsorted_nodes_with_one_name(quantize):
    source = dense()
    nodes = [helper.make_node(node.op_type, node.input, node.output, "same") for node in source.graph.node]
    del source.graph.node[:]
    source.graph.node.extend(reversed(nodes))
    assert_close(dense(), result := quantize(source))
    assert quantized_count(result) == 2


@every_mode
def test_a_weight_from_a_cast(quantize):
    source = probing.model(ROWS + "{ w = Cast<to = 1>(half)  y = MatMul(x, w) }", half=np.eye(4, dtype=np.float16))
    assert_close(source, result := quantize(source, per_channel=True))
    assert "w_quantized" in {tensor.name for tensor in result.graph.initializer}


@static_modes
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_bias_over_tiny_tied_weights_is_kept(quantize, per_channel, weight_type):
    text = IMAGE + "{ a = Conv(x, w, small)  c = Conv(x, w, large)  y = Sub(c, a) }"
    source = probing.model(text, w=np.full((2, 2, 1, 1), 1e-9, "f"), small=np.float32([1, 2]), large=np.float32([9, 7]))
    result = quantize(source, per_channel=per_channel, weight_type=weight_type, activation_type=QuantType.QUInt8)
    assert_close(source, result, optimize=True)


def test_a_tied_lstm_weight():
    text = "g (float[2, 1, 4] x) => (float[2, 1, 1, 4] y) <int64[1] one = {1}> "
    text += "{ a = LSTM<hidden_size = 4>(x, w, w)  b = Squeeze(a, one)  y = LSTM<hidden_size = 4>(b, w, w) }"
    source = probing.model(text, w=(1, 16, 4))
    assert_close(source, result := probing.dynamic(source, per_channel=True, reduce_range=True), 0.15)
    assert op_types(result).count("DynamicQuantizeLSTM") == 2


def test_a_mask_stays_float_with_one_warning():
    source = probing.model(
        ROWS + "{ h = MatMul(x, w)  t = Add(h, mask)  y = Softmax(t) }", w=(4, 4), mask=np.float32([0, 0, 0, -np.inf])
    )
    with warns("Add node.*'mask'.*Softmax") as caught:
        result = probing.static(source)
    assert len(caught) == 1 and quantized_count(result) == 1
    assert all(
        np.abs(numpy_helper.to_array(t)).max() < 1 for t in result.graph.initializer if t.name.endswith("_scale")
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op_types_to_quantize": ["Matmul", "Gemm", "MatMul"]}, "'Matmul' .did you mean 'MatMul'"),
        ({"nodes_to_exclude": ["secnd"]}, "'secnd' .did you mean 'second'"),
        ({"extra_options": {"WeightSymetric": True}}, "did you mean 'WeightSymmetric'"),
        ({"op_types_to_quantize": ["Conv"]}, "Nothing was quantized"),
    ],
)
@every_mode
def test_slips_in_options_are_reported(quantize, options, message):
    with warns(message):
        quantize(dense(), **options)


@pytest.mark.parametrize("name", ["first", "first_MatMul"])
def test_an_excluded_gemm_stays_float_under_either_name(name):
    with no_warning():
        assert quantized_count(probing.dynamic(dense(), nodes_to_exclude=[name])) == 1


@every_mode
def test_an_excluded_call_stands_for_its_body(quantize):
    text = (
        ROWS
        + """{ a = local.Dense(x, w)  y = local.Dense(a, v) }
        <domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { m = MatMul(a, b)  c = Tanh(m) }"""
    )
    source = probing.model(text, w=(4, 4), v=(4, 4))
    source.graph.node[0].name = "keep"
    assert quantized_count(quantize(source)) == 2
    assert quantized_count(quantize(source, nodes_to_exclude=["keep"])) == 1


@every_mode
def test_a_name_that_only_looks_generated_changes_no_byte(quantize):
    source = probing.model(
        ROWS + "{ x_one = Gemm(x, w, b)  x_one_ = Relu(x_one)  y = Gemm<transB = 1>(x_one_, v) }",
        w=(4, 4),
        v=(4, 4),
        b=(4,),
    )
    assert_parity(lambda: quantize(source))


def test_overrides_follow_their_tensors_through_the_marks():
    source = probing.model(ROWS + "{ x_scale = MatMul(x, w)  y = Tanh(x_scale) }", w=(4, 4))
    overrides = {"x_scale": [{"scale": np.array(0.25, "f"), "zero_point": np.array(1, np.int8)}]}
    result = probing.static(source, extra_options={"TensorQuantOverrides": overrides})
    onnx.checker.check_model(result)
    assert next(numpy_helper.to_array(t) for t in result.graph.initializer if t.name == "x_scale_scale") == 0.25


@pytest.mark.parametrize("first", ["Pad(h, pads, value)", "Add(h, value)"])
def test_a_computed_pad_value_may_have_other_readers(first):
    text = f"""g (float[2, 4] x) => (float[2, 4] y) <int64[4] pads = {{0, -1, 0, 1}}> {{
        value = Constant<value = float {{0.5}}>()  h = MatMul(x, w)  t = {first}  y = Pad(t, pads, value) }}"""
    source = probing.model(text, w=(4, 4))
    with warns("Pad node that gives 'y'"):
        assert_close(source, probing.operators(source))


def test_a_warning_points_at_the_callers_line():
    with warns("Matmul") as caught:
        probing.dynamic(dense(), op_types_to_quantize=["Matmul", "Gemm", "MatMul"])
    assert [each.filename for each in caught if "Matmul" in str(each.message)] == [__file__]
