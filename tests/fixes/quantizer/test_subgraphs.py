"""Tests of the fixes in `fixes/quantizer/subgraphs.py`."""

from types import SimpleNamespace

import numpy as np
import pytest
from fix_support import branching, float_weights, ignores_warnings, inside, normal, square, unchecked
from support import assert_close, assert_parity, needs_quantizer, op_types

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import subgraphs

pytestmark = [needs_quantizer, ignores_warnings]


def test_a_graph_that_upstream_cannot_sort_is_sorted_here():
    def failing(_wrapper):
        raise AssertionError("Graph is not a DAG")

    source = square("y = Neg(h)  h = Abs(x)")
    subgraphs._sort_with_subgraph_reads(failing, SimpleNamespace(model=source))
    assert op_types(source) == ["Abs", "Neg"]


def with_weights_in_branches(inside, outside):
    text = """g (float[2, 32] x, bool c) => (float[2, N] y) { h = If(c) <
        then_branch = a () => (float[2, M] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, M] t) { n = Neg(x)  t = MatMul(n, w) }>  y = MatMul(h, v) }"""
    return probing.model(text, w=(32, inside), v=(inside, outside))


@unchecked
@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_subgraphs_are_quantized_if_they_hold_most_weights_and_the_caller_allows_it(mode):
    feeds = [{"x": normal(2, 32), "c": np.array(flag)} for flag in (True, False)]
    options = {"feeds": feeds} if mode == "static" else {}

    def quantize(source, **more):
        return getattr(probing, mode)(source, reduce_range=True, **options, **more)

    mine = {}
    result = quantize(source := with_weights_in_branches(32, 8), extra_options=mine)
    assert all(tensor.name != "w" for tensor in result.graph.initializer) and mine == {}
    assert_close(source, result, feed=feeds[1], optimize=True)
    assert_parity(lambda: quantize(source, extra_options={"EnableSubgraph": False}))
    assert_parity(lambda: quantize(with_weights_in_branches(32, 64)))


def test_dynamic_quantization_takes_a_conv_with_an_outer_weight():
    body = "i = Reshape(x, s)  h = Conv(i, w, b)  u = Flatten(h)"
    source = branching(body, "u = Neg(x)", w=(4, 4, 1), b=(4,), s=np.int64([2, 4, 1]))
    result = probing.dynamic(source, **inside())
    assert "ConvInteger" in op_types(result)
    assert_close(source, result)


def test_dynamic_quantization_takes_an_lstm_with_outer_weights():
    body = "i = Reshape(x, s)  h = LSTM<hidden_size = 4>(i, w, r)  u = Flatten(h)"
    source = branching(body, "u = Neg(x)", w=(1, 16, 4), r=(1, 16, 4), s=np.int64([2, 1, 4]))
    result = probing.dynamic(source, **inside())
    assert "DynamicQuantizeLSTM" in op_types(result)
    assert float_weights(result) == []
    assert_close(source, result)
