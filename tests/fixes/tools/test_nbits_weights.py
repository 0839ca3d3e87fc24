import logging

import numpy as np
import onnx
import pytest
from nbits_support import (
    IDS,
    IN_SUBGRAPHS,
    TABLES,
    assert_right,
    every_algorithm,
    layers,
    like_rtn,
    since,
)
from onnx import helper
from support import assert_parity, needs_quantizer, no_warning, op_types, run, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import nbits

pytestmark = needs_quantizer
TIED = "g (int64[3] ids) => (float[3, 48] y) { e = Gather(w, ids)  turned = Transpose(w)  y = MatMul(e, turned) }"


def branching(inner, before="", after="y = Identity(i)"):
    body = f"""{before}  top = ReduceMax<keepdims = 0>(x)  c = Equal(top, top)
        i = If(c) <then_branch = a () => (float[4, 32] p) {{ p = {inner} }},
                   else_branch = b () => (float[4, 32] q) {{ q = Neg(x) }}>  {after}"""
    return layers(body, w=(32, 32))


@every_algorithm
def test_a_shared_weight_is_stored_once(quantize):
    source = layers("h = MatMul(x, w)  t = MatMul(h, w)  y = MatMul(t, w)", w=(32, 32))
    result = quantize(source)
    assert_right(source, result, tolerance=0.3)
    assert len(result.graph.initializer) <= 3


@pytest.mark.parametrize("quantize", IN_SUBGRAPHS)
@pytest.mark.parametrize(
    "place", [{"before": "h = MatMul(x, w)", "after": "y = Add(i, h)"}, {"after": "y = MatMul(i, w)"}]
)
def test_a_weight_shared_with_a_branch(quantize, place):
    source = branching("MatMul(x, w)", **place)
    assert_right(source, quantize(source))


@like_rtn
def test_rtn_keeps_the_floats_that_a_branch_reads_and_says_so(quantize):
    source = branching("MatMul(h, w)", before="n = Neg(x)  m = Neg(n)  o = Neg(m)  h = MatMul(o, w)")
    with warns("gives 'p'.*does not enter subgraphs"):
        assert_right(source, quantize(source), float_weights=1)


@every_algorithm
@pytest.mark.parametrize(
    "body",
    [
        "y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(x, w, b)",
        "t = Transpose(x)  y = Gemm<transA = 1>(t, w)",
        "u = Identity(w)  v = Transpose(u)  h = MatMul(x, v)  y = Gemm(h, v, b)",
        "u = Cast<to = 10>(w)  v = Cast<to = 1>(u)  y = MatMul(x, v)",
    ],
    ids=["gemm", "turned", "route", "cast"],
)
def test_hidden_weights_are_quantized(quantize, body):
    source = layers(body, w=(32, 32), b=(32,))
    with no_warning():
        assert_right(source, quantize(source))


@every_algorithm
def test_a_weight_in_a_constant_node_with_two_readers(quantize):
    source = layers("h = MatMul(x, w)  y = MatMul(h, w)", w=(32, 32))
    source.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=source.graph.initializer.pop()))
    assert_right(source, quantize(source))


def test_a_layer_in_a_local_function():
    text = """g (float[4, 32] x) => (float[4, 32] y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { c = MatMul(a, b) }"""
    source = probing.model(text, w=(32, 32))
    assert_right(source, nbits.quantized(source))


@since("1.20")
@pytest.mark.parametrize(
    "text",
    [TIED, "g (int64[3] ids) => (float[3, 32] y) { e = Gather(w, ids)  t = Concat<axis = 1>(e, e)  y = MatMul(t, w) }"],
)
def test_a_table_that_is_also_a_layers_weight(text):
    source = probing.model(text, w=(48 if text == TIED else 64, 32))
    assert_right(source, nbits.quantized(source, **TABLES), feed=IDS)


def test_a_tied_head_stays_float_beside_a_float_table():
    source = probing.model(TIED, w=(48, 32))
    with warns("gives 'y'.*would save nothing"):
        assert nbits.quantized(source).graph == source.graph


@since("1.20")
def test_tensors_that_are_no_weights_are_left_alone():
    text = """g (int64[3] ids) => (float[3, 32] y, int64[3, 32] n, float[3] s, float[3, 32] m) {
        y = Gather(w, ids)  n = Gather(numbers, ids)  s = Gather(sizes, ids)  m = Gather(mask, ids) }"""
    mask = np.where(np.eye(48, 32), -np.inf, 0.3).astype(np.float32)
    numbers = np.arange(48 * 32, dtype=np.int64).reshape(48, 32)
    source = probing.model(text, 21, 10, w=(48, 32), numbers=numbers, sizes=(48,), mask=mask)
    with warns(r"float: Gather node that gives 'm' \(the weight holds an infinity[^;]*$"):
        result = nbits.quantized(source, **TABLES)
    assert op_types(result) == ["GatherBlockQuantized", *["Gather"] * 3] and not any(n.name for n in result.graph.node)
    for wanted, got in zip(run(source, IDS)[1:], run(result, IDS)[1:], strict=True):
        np.testing.assert_array_equal(got, wanted)


@every_algorithm
def test_names_that_upstream_would_make(quantize):
    taken = "w_scales", "w_scale", "w_absmax", "w_DQ_scales", "w_1_scales"
    source = layers(f"h = MatMul(x, w)  y = Sum(h, {', '.join(taken)})", w=(32, 32), **dict.fromkeys(taken, (32,)))
    source.graph.node[0].name, source.graph.node[1].name = "layer", "layer_Q4"
    assert_right(source, quantize(source))


@since("1.23")
def test_one_weight_at_two_precisions():
    source = layers("h = MatMul(x, w)  y = MatMul(h, w)", w=(32, 32))
    source.graph.node[0].name, source.graph.node[1].name = "first", "second"
    config = nbits.new_config("RTN", customized_weight_config={"second": {"bits": 8}})
    assert_right(source, nbits.quantized(source, algo_config=config))


def test_the_debug_log_names_the_fix(caplog):
    with caplog.at_level(logging.DEBUG, "ortquant_fixes"):
        nbits.quantized(layers("y = Gemm(x, w)", w=(32, 32)))
    assert "nbits-hidden-weights changed: Gemm node that gives 'y'" in caplog.text


def skewed(dtype):
    """Its zero points are far from the default, and differ between the columns."""
    random = np.random.default_rng(0)
    return ((random.standard_normal((96, 96)) + random.choice([-1, 1], 96)) / 14).astype(dtype)


INTEGER_KERNEL_CASES = {
    "one layer": "y = MatMul(x, w)",
    "a shared weight": "n = Tanh(x)  t = Gemm<transB = 1>(x, w)  u = Gemm<transB = 1>(n, w)  y = Add(t, u)",
    "equal weights": "n = Tanh(x)  t = MatMul(x, w)  u = MatMul(n, twin)  y = Add(t, u)",
    "branches": """y = If(c) <then_branch = a () => (T[4, 96] p) { p = MatMul(x, w) },
        else_branch = b () => (T[4, 96] q) { n = Neg(x)  q = Gemm(n, w) }>""",
    "a loop": """once = Constant<value = int64 {1}>()  y = Loop(once, , x) <body = b (int64 i, bool go, T[4, 96] z) =>
        (bool on, T[4, 96] u) { on = Identity(go)  u = MatMul(z, w) }>""",
}


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize("body", INTEGER_KERNEL_CASES.values(), ids=INTEGER_KERNEL_CASES)
def test_the_integer_kernels_compute_the_result_correctly(body, kind, dtype):
    text = f"g (T[4, 96] x, bool c) => (T[4, 96] y) {{ {body} }}".replace("T[", f"{kind}[")
    source = probing.model(text, w=skewed(dtype), twin=skewed(dtype))
    feed = {"x": np.random.default_rng(1).standard_normal((4, 96)).astype(dtype), "c": np.array(True)}
    plain, fast = (nbits.quantized(source, block_size=32, accuracy_level=level) for level in (None, 4))
    onnx.checker.check_model(fast)
    wanted, got = (run(model, feed, optimize=True)[0].astype(np.float32) for model in (plain, fast))
    assert np.linalg.norm(got - wanted) < 0.03 * np.linalg.norm(wanted)


def test_a_fragment_that_reads_an_undefined_tensor_gets_upstreams_bytes():
    source = layers("h = MatMul(x, w)  y = Add(h, elsewhere)", w=(32, 32))
    assert_parity(lambda: nbits.quantized(source))
