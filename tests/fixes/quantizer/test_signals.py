"""Tests of the fixes in `fixes/quantizer/signals.py`."""

import numpy as np
import pytest
from fix_support import RATES, ignores_warnings, is_quantized, seeded_normal, unchecked
from support import assert_close, assert_parity, every_mode, needs_quantizer, run

from ortquant_fixes.fixes import probing

pytestmark = [needs_quantizer, ignores_warnings]


@unchecked
@every_mode
@pytest.mark.parametrize(
    "nodes", ["a = MatMul(t, row)", "a = Gemm(t, row, rates)", "h = MatMul(t, row)  a = Add(h, rates)"]
)
def test_the_angles_of_a_time_step(nodes, quantize):
    text = f"g (float[N, 1] t) => (float[N, 8] y) {{ {nodes}  s = Sin(a)  y = MatMul(s, w) }}"
    source = probing.model(text, row=RATES[None], w=(8, 8), **({"rates": RATES} if "rates" in nodes else {}))
    feed = {"t": np.linspace(0, 999, 32, dtype="f")[:, None]}
    result = quantize(source) if quantize is probing.dynamic else quantize(source, feeds=[feed])
    assert_close(source, result, feed=feed)
    assert is_quantized(result, "w")


@unchecked
@every_mode
def test_a_sine_of_small_angles_keeps_its_bytes(quantize):
    text = "g (float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)  a = Mul(h, gains)  y = Sin(a) }"
    assert_parity(lambda: quantize(probing.model(text, w=(8, 8), gains=np.linspace(0.5, 1, 8, dtype="f"))))


SPECTRA = {
    "power": "p = Mul(f, f)  l = Log(p)",
    "magnitude": "p = Pow(f, two)  m = Sqrt(p)  c = Max(m, tiny)  l = Log(c)",
    "mel": "p = Abs(f)  m = MatMul(p, bank)  c = Add(m, tiny)  l = Log(c)",
    "squared twice": "p = Mul(f, f)  m = Sqrt(p)  q = Mul(m, m)  l = Log(q)",
    "root": "p = Mul(f, f)  l = Pow(p, tenth)",
}


@unchecked
@pytest.mark.parametrize("nodes", SPECTRA.values(), ids=SPECTRA)
def test_a_spectrogram_before_a_log(nodes):
    text = f"""g (float[N, 16] x) => (float[N, 16] l, float[N, 8] y)
        <float two = {{2}}, float tiny = {{0.000001}}, float tenth = {{0.1}}> {{
        first = MatMul(x, stage)  f = MatMul(first, basis)  {nodes}  y = MatMul(l, w) }}"""
    source = probing.model(text, stage=(16, 16), basis=(16, 16), bank=np.eye(16, dtype="f"), w=(16, 8))
    result, feed = probing.dynamic(source), {"x": seeded_normal(4, 16)}
    np.testing.assert_allclose(run(result, feed)[0], run(source, feed)[0], atol=1e-4)
    assert is_quantized(result, "w")


@unchecked
def test_a_log_of_probabilities_keeps_its_bytes():
    text = "g (float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)  p = Softmax(h)  y = Log(p) }"
    assert_parity(lambda: probing.dynamic(probing.model(text, w=(8, 8))))
