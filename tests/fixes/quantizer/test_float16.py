"""Tests of the fixes in `fixes/quantizer/float16.py`."""

import numpy as np
import pytest
from fix_support import ignores_warnings, quantized_count, rows
from onnx import numpy_helper
from support import assert_close, every_mode, needs_quantizer, op_types

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import float16

pytestmark = [needs_quantizer, ignores_warnings]


@every_mode
def test_float16(quantize):
    text = "g (float16[3, 4] x) => (float16[3, 4] y) { h = Gemm(x, w, b)  s = Softmax(h)  y = MatMul(s, w) }"
    source = probing.model(text, w=np.eye(4, dtype=np.float16) + np.float16(0.1), b=np.ones(4, np.float16))
    assert_close(source, result := quantize(source))
    assert quantized_count(result) == 2


def test_float16_is_widened_once_around_a_run_of_integer_nodes():
    half = (np.eye(4) + 0.25).astype("f2")
    source = rows("a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(x, w)  y = Add(b, c)", "float16", w=half)
    assert_close(source, result := probing.operators(source))
    assert op_types(result) == [
        "Cast",
        "QuantizeLinear",
        *["QLinearMatMul"] * 3,
        "QLinearAdd",
        "DequantizeLinear",
        "Cast",
    ]


@pytest.mark.parametrize("opset", [18, 19])
def test_a_float16_layer_is_widened_at_any_opset_and_a_table_only_below_19(opset):
    half = (np.eye(4) + 0.25).astype("f2")
    layer, table = (
        probing.model(f"g (float16[4, 4] x) => (float16[4, 4] y) {{ {body} }}", opset, 9, w=half, i=np.arange(4))
        for body in ("y = MatMul(x, w)", "t = Gather(w, i)  y = Add(x, t)")
    )
    assert_close(layer, result := probing.dynamic(layer))
    assert "MatMulInteger" in op_types(result)
    assert_close(table, result := probing.dynamic(table))
    (scale,) = (tensor for tensor in result.graph.initializer if tensor.name.endswith("_scale"))
    assert numpy_helper.to_array(scale).dtype == ("f2" if opset == 19 else "f4")


@pytest.mark.parametrize(
    ("dtype", "scale", "expected"),
    [
        ("f4", 1e-9, 1e-9),
        ("f2", 2.0**-14, "upstream's"),
        ("f2", 2.0**-15, 2.0**-15),
        ("f2", 1e-9, 2.0**-24),
        ("f2", 256, "upstream's"),
        ("f2", 257, 257),
    ],
)
def test_only_a_float16_scale_near_the_limits_is_computed_in_float32(dtype, scale, expected):
    def compute(low, high, extra, *, option):
        assert (low.dtype, low, high, extra, option) == (high.dtype, -1, 2, 3, 4)
        return [7, scale if high.dtype == np.float32 else "upstream's"]

    found = float16._float16_scale(compute, np.array(-1, dtype), np.array(2, dtype), 3, option=4)
    assert found == [7, expected] and getattr(found[1], "dtype", dtype) == dtype
