"""Tests of the fixes in `fixes/quantizer/float8.py`."""

import warnings
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from fix_support import INT8, ignores_warnings, square, with_scalars
from onnx import TensorProto, helper
from support import assert_close, needs_matching_onnx, needs_quantizer, op_types, run

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import float8, optimized_sessions
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


@pytest.mark.parametrize(
    ("clamp", "expected"),
    [
        ("Clip(x, low, high)", ["Max", "Min"]),
        ("Clip(x, , high)", ["Min"]),
        ("Clip(x)", ["Identity"]),
        ("Relu(x)", ["Max"]),
    ],
)
def test_a_clamp_as_max_and_min(clamp, expected):
    source = with_scalars(f"y = {clamp}")
    source.graph.node[0].name = "clamp"
    result = copy_of(source)
    plan, names = SimpleNamespace(graph=result.graph), Names.of_values(result.graph)
    result.graph.node.extend(float8._as_max_and_min(plan, result.graph.node.pop(), names, onnx.TensorProto.FLOAT))
    assert op_types(result) == expected and result.graph.node[-1].name == "clamp"
    assert_close(source, result, 0)
    result, has_bounds = copy_of(source), "high" in clamp
    assert optimized_sessions._rewrite_clipped_inputs(result) is has_bounds and result.graph.node[-1].name == "clamp"
    assert op_types(result) == (expected if has_bounds else op_types(source))
    assert_close(source, result, 0)


def test_each_node_before_a_float8_quantizer_gets_a_second_reader():
    body = "a = Abs(x)  b = Neg(x)  p = QuantizeLinear(a, s, f)  q = QuantizeLinear(b, s)  r = QuantizeLinear(x, s, f)"
    source = square(f"{body}  y = Sum(a, b)", s=np.array(1, "f"))
    assert not float8._add_second_readers(source)
    source.graph.initializer.add(name="f", data_type=TensorProto.FLOAT8E4M3FN)
    assert float8._add_second_readers(source)
    assert [(node.input, node.output) for node in source.graph.node if node.op_type == "Size"] == [(["a"], ["a_size"])]


def test_a_max_goes_after_each_float8_dequantizer_and_no_other():
    source = square("a = DequantizeLinear(f, s)  b = DequantizeLinear(i, s)  y = Sum(x, a, b)", s=np.array(1, "f"))
    source.graph.initializer.append(helper.make_tensor("i", INT8, [1], [2]))
    assert not float8._add_max_after_dequantizing(source)
    source.graph.initializer.add(name="f", data_type=TensorProto.FLOAT8E4M3FN)
    assert float8._add_max_after_dequantizing(source)
    assert op_types(source) == ["DequantizeLinear", "Max", "DequantizeLinear", "Sum"]
    first, between = source.graph.node[:2]
    assert between.input == first.output != ["a"] and between.output == ["a"]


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
