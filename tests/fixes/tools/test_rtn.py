import numpy as np
import onnx
import pytest
from nbits_support import assert_right, layers, like_rtn, since
from onnx import helper
from support import needs_quantizer

from ortquant_fixes.fixes.tools import nbits

pytestmark = needs_quantizer


@like_rtn
@pytest.mark.parametrize("width", [16, 40, 48])
def test_an_odd_number_of_blocks(quantize, width):
    source = layers("y = MatMul(x, w)", width, w=(width, width))
    assert_right(source, quantize(source))


@since("1.23")
def test_odd_sizes_per_channel():
    source = layers("y = MatMul(x, w)", 33, w=(33, 33))
    assert_right(source, nbits.as_qdq(source, channel_wised_quantize=True, is_symmetric=True))


@like_rtn
@pytest.mark.parametrize(("centre", "spread"), [(1, 0.05), (-3, 0.1), (0.3, 0)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_blocks_of_one_sign(quantize, centre, spread):
    weight = (centre + spread * np.random.default_rng(0).standard_normal((32, 32))).astype(np.float32)
    source = layers("y = MatMul(x, w)", w=weight)
    assert_right(source, quantize(source), tolerance=0.06)


@like_rtn
def test_unnamed_nodes_an_unread_input_and_a_listed_weight(quantize):
    source = layers(
        "h = MatMul(x, w)  t = Neg(h)  u = Neg(t)  y = MatMul(u, v)", 32, ", float[1] unread", w=(32, 32), v=(32, 32)
    )
    source.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (32, 32)))
    result = quantize(source)
    assert_right(source, result)
    assert [value.name for value in result.graph.input] == ["x", "unread"] and not any(
        n.name for n in result.graph.node
    )
