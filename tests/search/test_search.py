from pathlib import Path

import numpy as np
import onnx
import pytest
from support import dense, needs_quantizer, refuses

from ortquant_fixes import quantize_to_target
from ortquant_fixes.fixes import probing
from ortquant_fixes.measure import comparison, metrics

pytestmark = needs_quantizer


@pytest.fixture
def feeds(monkeypatch):
    """A model with one tensor that an outlier ruins. Speed is not under test, so no clock is read."""
    monkeypatch.setattr("ortquant_fixes.accuracy.candidates.speedup", lambda *_: 2.0)
    text = """g (float[N, 8] x) => (float[N, 8] y) {
        a = MatMul(x, w)  b = Tanh(a)  spiky = Add(b, spike)  c = Sub(spiky, spike)  d = Tanh(c)  y = MatMul(d, v) }"""
    model = probing.model(text, w=np.eye(8, dtype="f"), v=(8, 8), spike=np.float32([900] + [0] * 7))
    onnx.save(model, "in.onnx")
    return probing.samples(model, 24)


@pytest.mark.parametrize("options", [{"quant_format": "QOperator"}, {"method": "Entropy"}, {}], ids=str)
def test_the_target_is_met_and_the_printed_call_gives_the_same_model(feeds, options):
    result = quantize_to_target("in.onnx", "out.onnx", probing.Reader(feeds), target="cosine=0.99", **options)
    assert result.ok and result.score >= 0.99 and result.comparison.quantized_nodes >= 1
    assert ("kept float" in result.recipe) == ("quant_format" in options)
    assert result.comparison.samples == 12 and len(result.calibration_samples) in (0, 12)
    written = onnx.load("out.onnx").graph
    Path("out.onnx").unlink()
    exec(result.script, {"reader": probing.Reader([feeds[index] for index in result.calibration_samples])})
    again = onnx.load("out.onnx").graph
    assert (again.node, again.initializer) == (written.node, written.initializer)


def test_a_metric_of_ones_own_sees_the_evaluation_data(feeds):
    def count(expected, actual):
        return min(len(expected), len(actual))

    result = quantize_to_target("in.onnx", "out.onnx", feeds, eval_data=feeds[:5], metric=count, target=5)
    assert (result.ok, result.target, result.score) == (True, "count", 5)
    assert any("too few" in note for note in result.comparison.notes)


def test_slower_than_float_is_a_failure(feeds, monkeypatch):
    monkeypatch.setattr("ortquant_fixes.accuracy.candidates.speedup", lambda *_: 0.5)
    result = quantize_to_target("in.onnx", "out.onnx", feeds, target="cosine=0.9")
    assert not result.ok and "slower than float" in result.verdict and Path("out.onnx").exists()


@pytest.mark.parametrize("target", ["top1=98", "accuracy=0.9", "cosine", 0.9])
def test_a_bad_target(feeds, target):
    with refuses("not understood"):
        quantize_to_target("in.onnx", "out.onnx", feeds, target=target)


@pytest.mark.parametrize("quantize", [probing.static, probing.operators])
def test_compare_finds_the_worst_tensor_and_an_absurd_scale(feeds, quantize):
    model = onnx.load("in.onnx")
    model.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(np.float32([-1e9] + [0] * 7), "spike"))
    onnx.save(model, "in.onnx")
    onnx.save(quantize(model), "out.onnx")
    found = comparison.compare("in.onnx", "out.onnx", feeds)
    assert found.worst_tensors[0].name == "c" and "spiky_scale" in found.absurd_scales


def test_compare_finds_nodes_that_are_not_fused():
    source = probing.model("g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) { y = Conv(x, w) }", w=(2, 2, 1, 1))
    onnx.save(source, "in.onnx")
    for extra, unfused in (({}, []), ({"OpTypesToExcludeOutputQuantization": ["Conv"]}, ["y"])):
        onnx.save(probing.static(source, extra_options=extra), "out.onnx")
        assert comparison.compare("in.onnx", "out.onnx", probing.samples(source)).unfused_nodes == unfused
    onnx.save(dense(), "out.onnx")
    with refuses("fail"):
        comparison.compare("in.onnx", "out.onnx", probing.samples(source))


def test_metrics_on_known_values():
    expected = [{"y": np.float32([[3, 4]])}, {"y": np.float32([[0, 5]])}]
    actual = [{"y": np.float32([[4, 3]])}, {"y": np.float32([[0, 5]])}]
    found = metrics.agreement(expected, actual)["y"]
    assert found == pytest.approx({"top1": 0.5, "cosine": 0.98, "sqnr": 10 * np.log10(25)})
