"""4-bit, float8 and blockwise weights, and types that a mode cannot take."""

import warnings

import numpy as np
import pytest
from onnx import TensorProto
from onnxruntime.quantization import QuantFormat, QuantType
from support import assert_close, dense, needs_matching_onnx, needs_quantizer, refuses, run

from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer


class UnreadSamples:
    def __iter__(self):
        return self

    def __next__(self):
        pytest.fail("calibration began")


@needs_matching_onnx
@pytest.mark.skipif(not hasattr(QuantType, "QInt4"), reason="this release has no int4")
def test_int4_weights_raise_an_old_ir_version():
    source = dense(8)
    result = probing.static(source, weight_type=QuantType.QInt4)
    assert TensorProto.INT4 in {tensor.data_type for tensor in result.graph.initializer}
    assert_close(source, result, tolerance=0.3)


@needs_matching_onnx
@pytest.mark.parametrize(
    "body", ["y = Softmax(h)", "y = Relu(h)", "y = Clip(h, low, high)", "y = Add(h, zeros)", "y = Mul(h, high)"]
)
def test_float8_survives(body):
    constants = {"low": np.array(-0.5, "f"), "high": np.array(0.5, "f"), "zeros": np.zeros(8, "f")}
    text = f"g (float[16, 8] x) => (float[16, 8] y) {{ h = MatMul(x, w)  {body} }}"
    source = probing.model(text, 19, 9, w=(8, 8), **{name: value for name, value in constants.items() if name in body})
    result = probing.float8(source)
    feed = probing.samples(source)[0]
    (wanted,), (got,) = run(source, feed), run(result, feed)
    producers = {node.output[0]: node.op_type for node in result.graph.node}
    (matmul,) = (node for node in result.graph.node if node.op_type == "MatMul")
    assert [producers[name] for name in matmul.input] == ["DequantizeLinear"] * 2
    assert np.linalg.norm(got - wanted) < 0.2 * np.linalg.norm(wanted)


@pytest.mark.skipif(release_is("<1.27"), reason="this release has no BlockSize")
def test_a_weight_that_cannot_take_blocks_gets_other_scales():
    text = "g (float[2, 16, 3] x) => (float[2, 16] y) { c = Conv(x, k, b)  f = Flatten(c)  y = MatMul(f, w) }"
    source = probing.model(text, 21, 10, k=(32, 16, 3), b=(32,), w=(32, 16))
    result = probing.static(source, extra_options={"BlockSize": 16})
    blocked = [node.input[0] for node in result.graph.node if any(a.name == "block_size" for a in node.attribute)]
    assert blocked == ["w_quantized"]
    assert_close(source, result)


@pytest.mark.skipif(release_is("<1.27"), reason="this release has no BlockSize")
@pytest.mark.parametrize(
    ("layer", "weight", "blocks", "domain"),
    [
        ("MatMul", (16, 16), {"BlockSize": 16}, ""),
        ("MatMul", (16, 16), {}, "com.microsoft"),
        ("Conv", (16, 16, 1), {"BlockSize": 16}, "com.microsoft"),
    ],
    ids=["blocks", "no-blocks", "no-weight-takes-blocks"],
)
def test_contrib_operators_give_way_only_to_real_blocks(layer, weight, blocks, domain):
    source = probing.model(f"g (float[2, 16, 16] x) => (float[2, 16, 16] y) {{ y = {layer}(x, w) }}", 21, 10, w=weight)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = probing.static(source, extra_options={"UseQDQContribOps": True, **blocks})
    assert {node.domain for node in result.graph.node if node.op_type.endswith("Linear")} == {domain}
    assert any("neither float8 nor blocks: UseQDQContribOps" in str(each.message) for each in caught) == (not domain)
    assert_close(source, result)


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt16}, "activation_type"),
        ({"quant_format": QuantFormat.QOperator, "weight_type": QuantType.QInt16}, "weight_type"),
        ({"activation_type": QuantType.QInt8, "weight_type": QuantType.QUInt8}, "weight_type"),
        ({"weight_type": QuantType.QFLOAT8E4M3FN}, "weight_type"),
    ]
    if release_is(">=1.18")
    else [],
)
def test_a_type_that_the_mode_cannot_take_is_refused_before_calibration(options, argument):
    with refuses(f"^{argument} cannot be"):
        probing.static(dense(), UnreadSamples(), **options)


def test_dynamic_quantization_refuses_wide_weights():
    with refuses("weight_type cannot be int16.*quantize_static"):
        probing.dynamic(dense(), weight_type=QuantType.QInt16)
