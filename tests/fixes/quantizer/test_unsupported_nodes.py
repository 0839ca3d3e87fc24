"""A node that the quantized operator cannot express stays float with a warning, and its near miss is quantized."""

import numpy as np
import pytest
from onnx import helper
from support import assert_close, needs_quantizer, no_warning, op_types, warns

from ortquant_fixes.fixes import probing, seams

pytestmark = needs_quantizer
LACKS = "the quantized operator lacks an input or attribute that it uses"


def after_a_conv(node, opset=19):
    text = f"g (float[1, 2, 4, 4] x) => (float[1, 2, H, W] y) {{ h = Conv(x, w)  y = {node} }}"
    return probing.model(text, opset, 9, w=(2, 2, 1, 1), s=np.float32([1, 1, 2, 2]))


def producer_of_y(model):
    return next(node.op_type for node in model.graph.node if "y" in node.output)


@pytest.mark.parametrize(
    ("node", "near_miss"),
    [
        ('Resize<mode = "cubic">(h, , s)', 'Resize<mode = "nearest">(h, , s)'),
        ("AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(h)", "AveragePool<kernel_shape = [2, 2]>(h)"),
    ],
    ids=["resize", "pool"],
)
def test_an_attribute_that_the_operator_format_lacks(node, near_miss):
    with warns(LACKS):
        result = probing.operators(after_a_conv(node))
    assert producer_of_y(result) == node.partition("<")[0]
    assert_close(after_a_conv(node), result)
    with no_warning():
        assert producer_of_y(probing.operators(after_a_conv(near_miss))) == "DequantizeLinear"


@pytest.mark.parametrize(
    ("quantize", "node", "reason"),
    [(probing.dynamic, "Conv(x, k, b)", "its weight is computed"), (probing.operators, "Conv(x, w, c)", "its bias is")],
    ids=["weight", "bias"],
)
def test_a_conv_with_a_computed_operand(quantize, node, reason):
    text = f"""g (float[1, 2, 4, 4] x, float[2, 2, 1, 1] k, float[2] c) => (float[1, 2, 4, 4] y) {{
        h = {node}  y = Conv(h, v, d) }}"""
    source = probing.model(text, w=(2, 2, 1, 1), v=(2, 2, 1, 1), b=(2,), d=(2,))
    with warns(reason):
        result = quantize(source)
    assert op_types(result).count("Conv") == 1
    assert_close(source, result)


def beside_a_matmul(node, **weights):
    text = f"g (float[2, 3, 4] x) => (float[A, B, C] y, float[2, 3, 4] z) {{ {node}  z = MatMul(x, m) }}"
    return probing.model(text, m=(4, 4), **weights)


@pytest.mark.parametrize(
    ("node", "is_quantized"),
    [
        ("Attention<num_heads = 2>(x, w, b)", True),
        ("Attention<num_heads = 2>(x, w)", False),
        ("Attention<num_heads = 2>(x, w, b, , , extra)", False),
        ("Attention<num_heads = 2, rotary_embedding_dim = 32>(x, w, b)", False),
    ],
    ids=["plain", "no-bias", "attention-bias", "rotary-size"],
)
def test_attention(node, is_quantized):
    source = beside_a_matmul(f"y = com.microsoft.{node}", w=(4, 12), b=(12,), extra=(2, 2, 3, 3))
    with no_warning() if is_quantized else warns(LACKS):
        result = probing.dynamic(source)
    assert ("QAttention" in op_types(result)) == is_quantized


def test_an_attention_that_upstream_leaves_float_gets_no_warning_of_ours():
    node = "y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [4, 4, 4]>(x, w, b)"
    with no_warning():
        assert "Attention" in op_types(probing.dynamic(beside_a_matmul(node, w=(4, 12), b=(12,))))


def test_an_operator_of_another_domain_is_not_taken_for_the_standard_one():
    source = beside_a_matmul("y = example.MatMul(x, w)", w=(4, 4))
    source.opset_import.append(helper.make_opsetid("example", 1))
    with warns("the quantizer takes it for another operator of that name"):
        result = probing.dynamic(source)
    assert source.graph.node[0] in result.graph.node and "MatMulInteger" in op_types(result)


@pytest.mark.parametrize(("layout", "is_quantized"), [(0, True), (1, False)])
def test_an_lstm_with_the_batch_axis_first_stays_float(layout, is_quantized):
    source = beside_a_matmul(f"s, y = LSTM<hidden_size = 2, layout = {layout}>(x, w, r)", w=(1, 8, 4), r=(1, 8, 2))
    with no_warning() if is_quantized else warns(LACKS):
        result = probing.dynamic(source, weight_type=seams.upstream().QuantType.QInt8)
    assert ("DynamicQuantizeLSTM" in op_types(result)) == is_quantized


def test_a_gemm_with_a_computed_bias_leaves_its_input_usable_for_others():
    text = """g (float[2, 4] x, float[4] b) => (float[2, 4] y, float[2, 4] z) { y = Gemm(x, w, b)  z = MatMul(x, v) }"""
    source = probing.model(text, w=(4, 4), v=(4, 4))
    with warns("its bias is computed"):
        result = probing.operators(source)
    assert {"Gemm", "QLinearMatMul"} <= set(op_types(result))
    assert_close(source, result)
