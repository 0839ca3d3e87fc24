"""Tests of the fixes in `fixes/quantizer/states_and_settings.py`."""

import numpy as np
import onnx
import pytest
from fix_support import assert_cured, calibrating, ignores_warnings, is_quantized, normal, seeded_normal, unchecked
from support import assert_close, assert_parity, needs_quantizer, run, static_modes, warns

from ortquant_fixes.fixes import probing

pytestmark = [needs_quantizer, ignores_warnings]


@unchecked
@static_modes
@pytest.mark.parametrize("state", ["h = Identity(state)", "h = Transpose(state)"])
def test_a_state_that_was_always_zero(state, quantize):
    text = f"""g (float[8, 8] x, float[8, 8] state) => (float[8, 8] y) {{
        {state}  a = MatMul(x, w)  c = Gemm(h, u, b)  y = Add(a, c) }}"""
    source, zeros = probing.model(text, w=(8, 8), u=normal(8, 8) / 2, b=normal(8) / 100), np.zeros((8, 8), "f")
    feeds = [{"x": normal(8, 8) * 2, "state": zeros}]
    assert_cured(source, quantize, feeds, {"x": normal(8, 8) / 2, "state": np.tanh(normal(8, 8)).T})


def with_a_gain():
    text = """g (float[4, 8] x, float[2] settings) => (float[4, 8] y) <int64 second = {1}> {
        h = MatMul(x, w)  gain = Gather(settings, second)  y = Mul(h, gain) }"""
    return probing.model(text, w=(8, 8))


@unchecked
@calibrating
def test_a_setting_that_no_sample_varied(quantize):
    feeds = [{"x": seeded_normal(4, 8, seed=seed), "settings": np.array([seed, 1], "f")} for seed in range(4)]
    with warns("no sample varied the input 'settings'"):
        result = quantize(with_a_gain(), feeds=feeds)
    assert_close(with_a_gain(), result, feed=feeds[0] | {"settings": np.array([0, 5], "f")})
    assert is_quantized(result, "w")


@unchecked
@static_modes
def test_a_setting_that_the_samples_varied_keeps_its_bytes(quantize):
    assert_parity(lambda: quantize(with_a_gain()))


def with_a_state(update="new_total = Add(total, u)"):
    text = f"""g (float[1, 8] x, float[1, 8] total) => (float[1, 8] new_total, float[1, 8] y)
        <float keep = {{0.999}}> {{
        u = MatMul(x, w)  {update}  a = MatMul(new_total, v)  b = MatMul(total, v)  y = Add(a, b) }}"""
    return probing.model(text, w=np.eye(8, dtype="f"), v=(8, 8))


@unchecked
@calibrating
@pytest.mark.parametrize("update", ["new_total = Add(total, u)", "k = Mul(total, keep)  new_total = Add(k, u)"])
def test_a_state_that_moves_by_less_than_a_level(update, quantize):
    source, ones = with_a_state(update), np.ones((1, 8), "f")
    result = quantize(source, feeds=[{"x": ones * x, "total": ones * total} for x, total in ((0.5, 0), (1, 1000))])
    for feed in ({"x": ones, "total": ones * total} for total in (0, 1, 333)):
        np.testing.assert_allclose(run(result, feed, optimize=True)[0], run(source, feed)[0], atol=0.01)
    assert is_quantized(result, "w") and is_quantized(result, "v")
    onnx.checker.check_model(result)


@unchecked
@static_modes
def test_a_state_that_moves_in_large_steps_keeps_its_bytes(quantize):
    assert_parity(lambda: quantize(with_a_state()))
