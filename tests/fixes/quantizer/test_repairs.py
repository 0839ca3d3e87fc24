"""The repairs that some releases need, run directly, so that they are tested on every release."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import assert_close, assert_parity, needs_quantizer, no_warning, op_types, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import default_session, float8, optimized_sessions
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names

pytestmark = needs_quantizer
PAIR = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"


def model(body, **more):
    numbers = {"s": np.array(0.1, "f"), "z": np.array(3, "i1"), "low": np.array(-0.5, "f"), "high": np.array(0.5, "f")}
    return probing.model(f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}", **numbers, **more)


@pytest.mark.parametrize(
    ("body", "offered"),
    [
        ("t = Transpose(d)  i = Identity(t)  y = Neg(i)", ["t", "i"]),
        ("i = Identity(d)  y = Neg(i)", []),
        ("n = Neg(d)  y = Transpose(n)", []),
        ("y = Transpose(x)", []),
        ("t = Transpose(d)  r = QuantizeLinear(t, s, z)  y = DequantizeLinear(r, s, z)", []),
    ],
    ids=["moved", "not-moved", "computed", "never-quantized", "has-a-pair"],
)
def test_a_pair_is_written_after_values_that_were_only_moved(body, offered):
    source, asked = model(f"{PAIR}  {body}"), []
    result = copy_of(source)
    assert not optimized_sessions._write_pairs(result, lambda *_: False) and result == source
    assert optimized_sessions._write_pairs(result, lambda *choice: not asked.append(choice)) == bool(offered)
    assert asked == [(name, onnx.TensorProto.INT8) for name in offered]
    assert len(result.graph.node) == len(source.graph.node) + 2 * len(offered)
    assert_close(source, result, 0)


def test_only_a_moved_tensor_that_a_branch_reads_gets_a_pair():
    body = """t = Transpose(d)  other = Transpose(d)  y = If(c) <
        then_branch = a () => (float[4, 4] u) { u = Neg(t) }, else_branch = b () => (float[4, 4] v) { v = Neg(x) }>"""
    source = model(f"{PAIR}  {body}", c=np.array(True))
    optimized_sessions._write_captured_pairs(SimpleNamespace(model=source, graph=source.graph))
    assert op_types(source).count("DequantizeLinear") == 2


def test_nodes_that_nothing_reads_are_removed():
    source = model(f"{PAIR}  n = Neg(x)  r = QuantizeLinear(x, s, z)  y = DequantizeLinear(r, s, z)")
    optimized_sessions._remove_unread_outputs_if_harmful(SimpleNamespace(graph=source.graph))
    assert [node.output[0] for node in source.graph.node] == ["r", "y"]


@pytest.mark.parametrize("shape", ["2, 4", "N, 4"])
def test_a_harmless_unread_pair_keeps_upstreams_bytes(shape):
    text = f"g (float[{shape}] x) => (float[?, 1] y) {{ y, unread = Split<axis = 1>(x, sizes) }}"
    source = probing.model(text, sizes=np.array([1, 3], np.int64))

    def nodes():
        return onnx.GraphProto(node=probing.static(source).graph.node)

    assert_parity(nodes)


@pytest.mark.parametrize(
    ("inputs", "body", "has_one_plan"),
    [
        ("float[N, 4] x", "y = Neg(x)", True),
        ("float[N, M] x", "y = Neg(x)", False),
        ("bool x", "y = If(x) <then_branch = a () => (float u) {}, else_branch = b () => (float v) {}>", False),
    ],
)
def test_a_few_runs_stand_for_all_only_if_the_batch_size_alone_varies(inputs, body, has_one_plan):
    source = probing.model(f"g ({inputs}) => (float y) {{ {body} }}")
    assert optimized_sessions._has_one_memory_plan(source.graph) is has_one_plan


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
    source = model(f"y = {clamp}")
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


def test_a_clip_of_a_computed_tensor_stays():
    assert not optimized_sessions._rewrite_clipped_inputs(model("n = Neg(x)  y = Clip(n, low, high)"))


@pytest.mark.parametrize(
    ("failing", "tries"),
    [
        ({"Pad"}, ["Pad"]),
        (
            {"Pad", "Conv"},
            ["Pad", "Pad Add", "Pad Add Tanh", "Pad Add Tanh Conv", "Add Tanh Conv", "Pad Tanh Conv", "Pad Conv"],
        ),
    ],
)
def test_the_type_that_an_error_names_stays_float_first_and_heavy_ones_last(failing, tries, monkeypatch):
    tried = []

    def again(_plan, _job, types):
        tried.append(" ".join(types))
        return set(types) if failing.issubset(types) else None

    monkeypatch.setattr(default_session, "_with_float_types", again)
    plan = SimpleNamespace(wanted=[SimpleNamespace(op_type=name) for name in ("Conv", "Tanh", "Pad", "Add")])
    assert default_session._with_fewest_float_types(plan, None, "in the PAD fusion") == failing and tried == tries


@pytest.mark.parametrize("quantize", [probing.static, probing.operators], ids=["qdq", "operators"])
def test_a_computed_exponent_stays_exact(quantize):
    body = "e = Add(one, one)  h = Mul(x, e)  k = Mul(h, one)  y = Pow(k, e)"
    source = model(body, one=np.float32([1, 1, 1.5, 2]))
    with warns("as it computes a scale, bound, exponent or index that must be exact: Add node that gives 'e'"):
        result = quantize(source)
    assert_close(source, result)
    assert {"QuantizeLinear", "Add"} <= set(op_types(result))


def test_an_exponent_that_depends_on_the_input_may_be_quantized():
    with no_warning():
        probing.static(model("e = Mul(x, s)  y = Pow(high, e)"))


@pytest.mark.parametrize(
    ("body", "shape", "advice"),
    [
        ("y = ConvTranspose(h, w)", (32, 32, 3), "ConvTranspose is quantized only by quantize_static, so use that"),
        ("y = Sub(h, w)", (3, 32, 32), "Sub reads them and is not quantized; try quant_pre_process"),
        ("y = MatMul(w, h)", (3, 32, 32), "MatMul cannot quantize them in this form; quant_pre_process may fold it"),
        ("y = Sub(h, w)", (1, 32, 32), None),
    ],
    ids=["other-mode", "no-layer", "on-the-left", "only-half"],
)
def test_weights_that_stay_float_are_reported_from_a_half_on(body, shape, advice):
    source = probing.model(
        f"g (float[1, 32, 32] x) => (float[A, B, C] y) {{ h = MatMul(x, v)  {body} }}", v=(32, 32), w=shape
    )
    with (
        warns(f"^75% of the weights stay float, and take up \\d+% of the result: {advice}") if advice else no_warning()
    ):
        probing.dynamic(source)


def test_a_bias_beside_a_weight_of_zeros_keeps_its_value():
    source = model("y = Gemm(x, w, b)", w=np.zeros((4, 4), "f"), b=np.float32([0.1, -0.2, 0.3, 0]))
    feeds, feed = [{"x": np.full((4, 4), 100, "f")}], {"x": np.zeros((4, 4), "f")}
    with warns("^Only zeros were seen in these tensors, so other values will be clipped: 'w'"):
        assert_close(source, probing.operators(source, feeds=feeds), 0.01, feed)
