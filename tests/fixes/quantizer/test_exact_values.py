"""Tests of the fixes in `fixes/quantizer/exact_values.py`."""

import numpy as np
import pytest
from fix_support import (
    RATES,
    assert_cured,
    calibrating,
    ignores_warnings,
    is_quantized,
    normal,
    rows_of_width,
    seeded_normal,
    unchecked,
    warnings_of,
    with_scalars,
)
from support import assert_close, assert_parity, needs_quantizer, no_warning, op_types, run, static_modes, warns

from ortquant_fixes.fixes import probing

pytestmark = [needs_quantizer, ignores_warnings]


@pytest.mark.parametrize("quantize", [probing.static, probing.operators], ids=["qdq", "operators"])
def test_a_computed_exponent_stays_exact(quantize):
    body = "e = Add(one, one)  h = Mul(x, e)  k = Mul(h, one)  y = Pow(k, e)"
    source = with_scalars(body, one=np.float32([1, 1, 1.5, 2]))
    with warns("as it computes a scale, bound, exponent or index that must be exact: Add node that gives 'e'"):
        result = quantize(source)
    assert_close(source, result)
    assert {"QuantizeLinear", "Add"} <= set(op_types(result))


def test_an_exponent_that_depends_on_the_input_may_be_quantized():
    with no_warning():
        probing.static(with_scalars("e = Mul(x, s)  y = Pow(high, e)"))


@pytest.mark.parametrize("exponent", ["Identity(e)", "RandomUniformLike(e)"])
def test_only_an_exponent_that_is_constant_keeps_its_producer_float(exponent):
    source = rows_of_width(f"a = Abs(x)  c = {exponent}  s = Add(c, c)  y = Pow(a, s)", e=np.float32([1, 2, 1, 2]))
    assert ("must be exact: Add" in warnings_of(lambda: probing.static(source))) == (exponent == "Identity(e)")


@pytest.mark.parametrize("reader", ["Pow", "Sub"])
def test_a_computed_operand_stays_float_only_for_a_reader_that_needs_it_exact(reader):
    source = rows_of_width(f"a = Abs(x)  e = Mul(c, c)  y = {reader}(a, e)", c=np.float32([1, 2, 1, 2]))
    said = warnings_of(lambda: probing.static(source, op_types_to_quantize=["Mul"]))
    assert ("must be exact" in said) == (reader == "Pow")


def test_an_exponent_that_the_user_asks_to_quantize_keeps_upstreams_bytes():
    source = rows_of_width("a = Abs(x)  h = Mul(a, e)  y = Pow(h, e)", e=np.float32([1, 2, 1, 2]))
    assert_parity(lambda: probing.static(source, op_types_to_quantize=["Mul", "Pow"]))


RANDOM = np.random.default_rng(0)


@unchecked
@static_modes
def test_indexes_that_are_computed_in_float(quantize):
    text = """g (float[32] level) => (float[32, 8] y) <float top = {999}> {
        place = Mul(level, top)  ids = Cast<to = 7>(place)  e = Gather(table, ids)  y = MatMul(e, w) }"""
    assert_cured(probing.model(text, table=(1000, 8), w=(8, 8)), quantize, [{"level": RANDOM.random(32, "f")}])


@unchecked
@static_modes
def test_sizes_that_are_computed_in_float(quantize):
    text = """g (float[1, 2, N] x) => (float[1, 2, M] y) <float[3] factors = {1, 1, 2}> { c = Conv(x, w)
        s = Shape(c)  f = Cast<to = 1>(s)  m = Mul(f, factors)  sizes = Cast<to = 7>(m)  y = Resize(c, , , sizes) }"""
    assert_cured(probing.model(text, w=(2, 2, 1)), quantize, [{"x": normal(1, 2, 300)}])


@unchecked
def test_a_result_that_is_only_cast_to_integers_keeps_its_bytes():
    text = "g (float[4, 4] x) => (int64[4, 4] y) { h = MatMul(x, w)  m = Mul(h, h)  y = Cast<to = 7>(m) }"
    assert_parity(lambda: probing.static(probing.model(text, w=(4, 4))))


POSITIONS = {
    "rotary": "p = Unsqueeze(real, last)  a = MatMul(p, row)  e = Sin(a)",
    "sinusoid": "p = Unsqueeze(real, last)  a = Mul(p, rates)  e = Cos(a)",
    "slopes": "p = Unsqueeze(real, last)  a = Mul(p, rates)  e = Mul(a, rates)",
}


@unchecked
@calibrating
@pytest.mark.parametrize("nodes", POSITIONS.values(), ids=POSITIONS)
def test_positions_beyond_the_longest_sample(nodes, quantize):
    text = f"""g (float[S, 8] x) => (float[S, 8] e, float[S, 8] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}}> {{
        shape = Shape(x)  n = Gather(shape, zero)  steps = Range(zero, n, one)  real = Cast<to = 1>(steps)
        {nodes}  y = MatMul(x, w) }}"""
    source = probing.model(text, w=(8, 8), **({"row": RATES[None]} if "row" in nodes else {"rates": RATES}))
    result, feed = quantize(source, feeds=probing.samples(source)), {"x": seeded_normal(100, 8)}
    np.testing.assert_allclose(run(result, feed, optimize=True)[0], run(source, feed)[0], atol=1e-4)
    assert is_quantized(result, "w")


@unchecked
@calibrating
@pytest.mark.parametrize("kind", ["int64", "float"])
def test_a_length_that_is_computed_in_float(kind, quantize):
    text = f"""g ({kind}[1] n, float[2, 8] x) => (int64[1] left, float[2, 8] y) <float third = {{0.334}}> {{
        real = Cast<to = 1>(n)  part = Mul(real, third)  whole = Floor(part)  left = Cast<to = 7>(whole)
        scaled = Mul(x, third)  y = MatMul(scaled, w) }}"""
    source = probing.model(text, w=(8, 8))
    feeds = [
        {"n": np.array([n], "i8" if kind == "int64" else "f"), "x": seeded_normal(2, 8)} for n in range(101, 3000, 381)
    ]
    result = quantize(source, feeds=feeds)
    assert [run(result, feed)[0] for feed in feeds] == [run(source, feed)[0] for feed in feeds]


@unchecked
@static_modes
def test_integer_features_and_masks_keep_their_bytes(quantize):
    text = """g (int64[N, 8] counts, int64[N, 8] mask) => (float[N, 8] y) <float half = {0.5}> {
        c = Cast<to = 1>(counts)  m = Cast<to = 1>(mask)  h = Mul(c, half)  k = Mul(h, m)  y = MatMul(k, w) }"""
    feeds = [{"counts": np.arange(16, dtype="i8").reshape(2, 8), "mask": np.eye(2, 8, dtype="i8")}]
    assert_parity(lambda: quantize(probing.model(text, w=(8, 8)), feeds=feeds))


@unchecked
@static_modes
@pytest.mark.parametrize(
    "length",
    [
        "shape = Shape(x)  n = Gather(shape, one)  count = Cast<to = 1>(n)",
        "real = Cast<to = 1>(mask)  count = ReduceSum(real)",
    ],
    ids=["shape", "mask"],
)
def test_a_mean_over_more_tokens_than_any_sample_had(length, quantize):
    text = f"""g (float[1, S, 8] x, int64[1, S] mask) => (float[1, 8] y)
        <int64 one = {{1}}, int64[1] tokens = {{1}}, float tiny = {{0.001}}> {{ {length}  safe = Add(count, tiny)
        h = MatMul(x, w)  r = Abs(h)  total = ReduceSum<keepdims = 0>(r, tokens)  y = Div(total, safe) }}"""
    source = probing.model(text, w=(8, 8))
    short, long = ({"x": seeded_normal(1, size, 8), "mask": np.ones((1, size), "i8")} for size in (20, 100))
    assert_close(source, quantize(source, feeds=[short], reduce_range=True), feed=long)
