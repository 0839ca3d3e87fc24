import numpy as np
import onnx
import pytest
from fp16_support import assert_right, layers
from support import dense, every_mode, needs_quantizer, run

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16_conversion import converted
from ortquant_fixes.graph import walk

pytestmark = needs_quantizer


@every_mode
def test_a_quantized_model(quantize):
    source = quantize(dense(64), nodes_to_exclude=["second"])
    result = converted(source)
    assert_right(source, result, False)
    types = walk.value_infos(onnx.shape_inference.infer_shapes(result).graph)
    for node in result.graph.node:  # In float16 these sums would overflow, and small scales lose their digits.
        if node.op_type in ("Mul", "DequantizeLinear") and node.input[1] in types:
            assert types[node.input[1]].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    assert {"v"} <= {tensor.name for tensor in result.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("keeps_types", [False, True])
def test_an_optional_input_stays_in_float32(keeps_types):
    text = "g (optional(float[4, 8]) o) => (float[4, 8] y) { x = OptionalGetElement(o)  y = MatMul(x, w) }"
    source, feed = probing.model(text, w=(8, 8)), {"o": np.ones((4, 8), np.float32)}
    got = run(converted(source, keep_io_types=keeps_types), feed)[0]
    assert np.allclose(got, run(source, feed)[0], atol=0.02)


def test_the_computed_scale_of_an_int32_bias_stays_in_float32():
    """The CPU multiplies in float32 anyway, so only the types show that the product would underflow."""
    body = "p = Mul(s, s)  b = DequantizeLinear(q, p)  h = MatMul(x, w)  y = Add(h, b)"
    source = layers(body, opset=19, q=np.full(8, 10**9, np.int32), s=np.array(7e-5, np.float32))
    result = converted(source)
    assert_right(source, result, False)
    types = walk.element_types(onnx.shape_inference.infer_shapes(result).graph)
    (product,) = (node.output[0] for node in result.graph.node if node.op_type == "Mul")
    assert types[product] == onnx.TensorProto.FLOAT
