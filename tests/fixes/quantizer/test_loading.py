"""A result is judged by a session with the default options, not by onnx's checker alone."""

from pathlib import Path

import onnx
import pytest
from onnxruntime.quantization import quantize_static
from support import assert_close, dense, needs_quantizer, op_types, python, refuses, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime import sessions

pytestmark = needs_quantizer


def failing_to_load(monkeypatch, is_bad):
    """An optimizer with a fault of a kind that no fix knows."""
    real = sessions.Session

    def session(model, *args, **kwargs):
        if not isinstance(model, bytes) and is_bad(onnx.load(model, load_external_data=False)):
            raise RuntimeError("a fusion went wrong")
        return real(model, *args, **kwargs)

    monkeypatch.setattr(sessions, "Session", session)


def test_only_the_operators_that_a_session_fails_on_stay_float(monkeypatch):
    failing_to_load(monkeypatch, lambda model: "QLinearSigmoid" in op_types(model))
    text = "g (float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, w)  a = Add(h, x)  s = Sigmoid(a)  y = MatMul(s, v) }"
    source = probing.model(text, w=(4, 4), v=(4, 4))
    with warns("default session.*Sigmoid"):
        result = probing.operators(source)
    assert [op for op in op_types(result) if "Quantize" not in op and "Dequantize" not in op] == [
        "QLinearMatMul",
        "QLinearAdd",
        "Sigmoid",
        "QLinearMatMul",
    ]
    assert_close(source, result)


def test_nothing_is_written_if_no_result_loads(monkeypatch):
    failing_to_load(monkeypatch, lambda model: model.producer_name == "onnx.quantize")
    onnx.save(source := dense(), "in.onnx")
    with refuses("cannot load the quantized model.*a fusion went wrong.*ORTQUANT_FIXES_SKIP=default-session"):
        quantize_static("in.onnx", "out.onnx", probing.Reader(probing.samples(source)))
    assert not Path("out.onnx").exists()


def test_a_result_is_not_blamed_for_a_float_model_that_does_not_load(monkeypatch):
    failing_to_load(monkeypatch, lambda _model: True)
    assert "MatMulInteger" in op_types(probing.dynamic(dense()))


@pytest.mark.parametrize("mode", ["edge", "reflect", "constant"])
def test_a_pad_with_a_value_loads(mode):
    text = f"""g (float[2, 4] x) => (float[2, 6] y) <int64[4] p = {{0, 1, 0, 1}}, float v = {{0.5}}> {{
        h = MatMul(x, w)  y = Pad<mode = "{mode}">(h, p, v) }}"""
    source = probing.model(text, w=(4, 4))
    assert_close(source, probing.operators(source), optimize=True)


def test_a_reshaped_tensor_that_a_branch_reads_does_not_end_the_process():
    text = """g (float[4, 4] x) => (float[4, 4] y) { h = MatMul(x, w)  t = Transpose(h)  i = Identity(t)
        m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)  y = If(c) <
        then_branch = a () => (float[4, 4] u) { u = Neg(i) },
        else_branch = b () => (float[4, 4] v) { v = Abs(t) }> }"""
    onnx.save(probing.model(text, w=(4, 4)), "in.onnx")
    program = """import onnx, ortquant_fixes.apply, support
source = onnx.load("in.onnx")
support.assert_close(source, support.probing.static(source, op_types_to_quantize=["MatMul"]))"""
    assert python("-c", program).returncode == 0


def test_the_plainest_network_is_checked_too(monkeypatch):
    source = probing.model("g (float[1, 2, 6] x) => (float[1, 2, 4] y) { y = Conv(x, k) }", k=(2, 2, 3))
    failing_to_load(monkeypatch, lambda model: "QuantizeLinear" in op_types(model))
    with warns("default session.*Conv"):
        probing.static(source)
