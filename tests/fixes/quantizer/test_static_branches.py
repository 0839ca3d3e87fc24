"""Tests of the fixes in `fixes/quantizer/static_branches.py`."""

import pytest
from fix_support import branching, float_weights, ignores_warnings, inside, unchecked
from onnxruntime.quantization import CalibrationMethod
from support import (
    assert_close,
    assert_parity,
    every_mode,
    graphs,
    needs_quantizer,
    no_warning,
    op_types,
    static_modes,
    warns,
)

from ortquant_fixes.fixes import probing

pytestmark = [needs_quantizer, ignores_warnings]


def both_ways(source):
    feed = probing.samples(source)[0]
    return [feed, {"x": -feed["x"]}]


@static_modes
@pytest.mark.parametrize("method", [CalibrationMethod.MinMax, CalibrationMethod.Percentile])
def test_static_quantization_calibrates_and_quantizes_each_branch(quantize, method):
    source = branching()
    with no_warning():
        result = quantize(source, feeds=both_ways(source), calibrate_method=method, **inside())
    assert float_weights(result) == []
    assert op_types(result).count("If") == 1
    for feed in both_ways(source):
        assert_close(source, result, feed=feed, optimize=True)


@static_modes
def test_a_branch_that_no_sample_takes_stays_float(quantize):
    source = branching()
    taken = probing.samples(source)[0]
    other = {"x": taken["x"].copy()}
    other["x"][0, 0] *= -1
    with warns("no calibration sample takes its branch"):
        result = quantize(source, feeds=[taken], **inside())
    assert float_weights(result) == ["v"]
    assert_close(source, result, feed=other, tolerance=0.03)


def test_a_weight_that_a_float_branch_shares_is_still_quantized():
    source = branching("u = MatMul(x, w)", "n = Neg(x)  u = MatMul(n, w)", w=(4, 4))
    with warns("no calibration sample") as caught:
        result = probing.static(source, probing.samples(source)[:1], per_channel=True, **inside())
    assert "default session" not in str(caught[0].message)
    assert float_weights(result) == []
    assert_close(source, result)


@static_modes
def test_a_node_in_a_branch_can_be_excluded(quantize):
    source = branching()
    source.graph.node[-1].attribute[0].g.node[0].name = "kept"
    result = quantize(source, feeds=both_ways(source), nodes_to_exclude=["kept"], **inside())
    assert float_weights(result) == ["w"]


@every_mode
def test_branches_share_one_quantized_weight(quantize):
    source = branching(otherwise="h = MatMul(x, w)  u = Neg(h)", w=(4, 4))
    feeds = {} if quantize is probing.dynamic else {"feeds": both_ways(source)}
    result = quantize(source, **feeds, **inside())
    assert [tensor.name for scope in graphs(result.graph) for tensor in scope.initializer if len(tensor.dims) == 2] == [
        "w_quantized"
    ]
    for feed in both_ways(source):
        assert_close(source, result, feed=feed)


@static_modes
def test_a_nested_branch_is_quantized(quantize):
    nested = """u = If(c) <then_branch = p () => (float[2, 4] s) { s = MatMul(x, w) },
                           else_branch = q () => (float[2, 4] t) { t = Neg(x) }>"""
    source = branching(nested)
    result = quantize(source, feeds=both_ways(source), **inside())
    assert float_weights(result) == []
    for feed in both_ways(source):
        assert_close(source, result, feed=feed)


@static_modes
def test_a_loop_body_stays_float_with_a_warning(quantize):
    text = """g (float[2, 4] x) => (float[2, 4] y) <int64 n = {2}, bool go = {1}> { h = MatMul(x, w)
        y = Loop(n, go, h) <body = b (int64 i, bool c, float[2, 4] s) => (bool d, float[2, 4] t) {
            d = Identity(c)  t = MatMul(s, v) }> }"""
    source = probing.model(text, w=(4, 4), v=(4, 4))
    with warns("The subgraph stays float"):
        result = quantize(source, **inside())
    assert float_weights(result) == ["v"]
    assert_close(source, result)


@every_mode
def test_without_the_option_a_relu_in_a_branch_changes_nothing(quantize):
    source = branching("h = MatMul(x, w)  u = Relu(h)")
    assert_parity(lambda: quantize(source))


@unchecked
@static_modes
def test_a_branch_of_constant_condition_is_quantized(quantize):
    text = """g (float[2, 16] x) => (float[2, 16] y) <bool c = {1}> { y = If(c) <
        then_branch = a () => (float[2, 16] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 16] v) { v = Neg(x) }> }"""
    source = probing.model(text, w=(16, 16))
    assert_close(source, result := quantize(source, reduce_range=True), optimize=True)
    assert "QuantizeLinear" in op_types(result)
