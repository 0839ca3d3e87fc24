"""Tests of the fixes in `fixes/quantizer/wiped_channels.py`."""

import numpy as np
import onnx
import pytest
from fix_support import ignores_warnings, is_quantized, normal, seeded_normal, unchecked
from onnx import TensorProto
from support import assert_close, assert_parity, needs_quantizer, op_types, warns

from ortquant_fixes.fixes import probing

pytestmark = [needs_quantizer, ignores_warnings]


def convolutions(spread):
    sizes = np.float32([spread, 1, 1, 1])
    text = "g (float[1, 4, 8] x) => (float[1, 4, 4] y) { c = Conv(x, w)  d = Div(c, sizes)  y = MatMul(d, v) }"
    return probing.model(text, w=normal(4, 4, 1) * sizes[:, None, None], sizes=sizes[:, None], v=(8, 4))


@unchecked
def test_a_conv_whose_channels_one_scale_would_wipe_out_computes_in_float():
    with warns("One scale would wipe out most channels of the Conv"):
        result = probing.dynamic(source := convolutions(500))
    assert_close(source, result, 0.03, optimize=True)
    assert {"Conv", "MatMulInteger"} <= set(op_types(result))
    assert [t.data_type for t in result.graph.initializer if list(t.dims) == [4, 4, 1]] == [TensorProto.INT8]
    assert_parity(lambda: probing.dynamic(convolutions(3)))
    with warns("likely ruined"):
        assert_parity(lambda: probing.dynamic(source, per_channel=False))


UNITS = np.logspace(-1, 4, 16, dtype="f")
UNEQUAL = {
    "rows": ("a = Mul(x, units)  y = MatMul(a, w)", seeded_normal(16, 16) / UNITS[:, None]),
    "columns": ("a = MatMul(x, w)  y = Div(a, units)", seeded_normal(16, 16) * UNITS),
    "gemm": ("a = Gemm<transB = 1>(x, w)  y = Div(a, units)", seeded_normal(16, 16) * UNITS[:, None]),
}


@unchecked
@pytest.mark.parametrize(("nodes", "weight"), UNEQUAL.values(), ids=UNEQUAL)
def test_rows_or_columns_of_very_unequal_sizes(nodes, weight):
    source = probing.model(f"g (float[32, 16] x) => (float[32, 16] y) {{ {nodes} }}", w=weight, units=UNITS)
    with warns("differ by orders of magnitude"):
        result = probing.dynamic(source)
    assert is_quantized(result, "w")
    assert_close(source, result, 0.02)


@unchecked
def test_a_table_with_very_unequal_rows_and_a_layer_that_is_tied_to_it():
    text = """g (int64[N] ids) => (float[N, 16] e, float[N, 16] y) {
        e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }"""
    source = probing.model(text, table=seeded_normal(16, 16) * UNITS[:, None])
    assert_close(source, result := probing.dynamic(source), 0.02, {"ids": np.arange(3, dtype="i8")})
    assert [tensor.data_type for tensor in result.graph.initializer if tensor.dims == [16, 16]] == [
        onnx.TensorProto.INT8
    ]


@unchecked
def test_a_weight_that_is_unequal_along_both_axes_stays_float():
    text = "g (float[4, 16] x) => (float[4, 16] y) { a = Mul(x, units)  h = MatMul(a, w)  y = Div(h, units) }"
    source = probing.model(text, w=seeded_normal(16, 16) / UNITS[:, None] * UNITS, units=UNITS)
    assert_close(source, probing.dynamic(source), 0.001)


@unchecked
def test_one_input_feature_in_a_large_unit():
    units = np.array([10000] + [1] * 15, "f")
    source = probing.model(
        "g (float[N, 16] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=seeded_normal(16, 16) / units[:, None]
    )
    assert_close(source, probing.dynamic(source), 0.02, {"x": seeded_normal(4, 16) * units})


@unchecked
def test_a_single_outlier_keeps_its_bytes_and_unequal_columns_their_integer_kernel():
    text, weight = "g (float[4, 256] x) => (float[4, 16] y) { y = MatMul(x, w) }", seeded_normal(256, 16)
    weight[0, 0] = 300
    assert_parity(lambda: probing.dynamic(probing.model(text, w=weight)))
    result = probing.dynamic(probing.model(text, w=seeded_normal(256, 16) * UNITS), per_channel=True)
    assert "MatMulInteger" in op_types(result)


@unchecked
def test_rows_that_span_three_orders_of_magnitude():
    units = np.logspace(0, 3, 64, dtype="f")
    text = "g (float[4, 64] x) => (float[4, 64] y) { a = Mul(x, units)  y = MatMul(a, w) }"
    source = probing.model(text, w=seeded_normal(64, 64) / units[:, None], units=units)
    assert_close(source, probing.dynamic(source), 0.02)
