"""The profile `qnn` on the emulator of onnxruntime-qnn. `tox -e qnn` installs that."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from htp_forms import FEED, FORMS, quantized

from ortquant_fixes import compare, quantize_to_target
from ortquant_fixes.fixes import probing
from ortquant_fixes.measure import hardware
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.server import Settings
from ortquant_fixes.runtime.sessions import Runner

pytestmark = pytest.mark.skipif(hardware.plugin() is None, reason="needs onnxruntime-qnn on x86-64 Linux")
FEEDS = [{"x": FEED["x"] * (1 - index / 100)} for index in range(12)]


def runs_rightly(body):
    onnx.save(quantized(body), path := Path("model.onnx"))
    runner, fault = hardware.place(path, "it")
    if fault:
        return False
    expected, actual = (each.run(FEED)["y"] for each in (Runner(path, "it", Settings(sessions.NONE)), runner))
    return np.abs(expected - actual).max() < 0.15  # One step of the output.


@pytest.mark.parametrize("name", FORMS)
def test_the_emulator_agrees_with_each_rule(name):
    assert [runs_rightly(body) for body in FORMS[name][1:]] == [False, True]


def against_itself(body, batch=1):
    """On the CPU the model equals itself, so any error is the emulator's."""
    onnx.save(model := quantized(body, batch), "model.onnx")
    result = compare("model.onnx", "model.onnx", FEEDS, target="sqnr=20", profile="qnn")
    return result, hardware.QNN.how_judged(model)


def test_accuracy_is_that_on_the_emulator():
    result, how = against_itself(FORMS["pad"][1])
    assert result.outcome == "missed" and result.score < 10 and how == "Accuracy is measured on QNN's HTP emulator."
    assert how in result.verdict and against_itself(FORMS["pad"][2])[0].ok


def test_a_graph_that_needs_the_cpu_misses_though_no_rule_is_broken():
    result, _ = against_itself("b = Softsign(a)")
    assert result.outcome == "missed" and result.score > 20
    assert result.comparison.broken_rules == ["QNN's HTP emulator leaves a part of the graph to the CPU."]


def test_a_model_that_does_not_compile_is_measured_on_the_cpu_and_misses():
    result, how = against_itself("b = Selu(a)")
    assert result.outcome == "missed" and "does not open" in result.comparison.broken_rules[-1]
    assert "this machine's CPU" in how


def test_without_fixed_shapes_the_cpu_judges():
    result, how = against_itself("b = Elu(a)", "N")
    assert result.ok and "needs fixed input shapes" in how


def test_the_search_gives_a_model_that_lands_on_the_htp():
    text = "g (float[1, 8, 8, 8] x) => (float[1, 64, 6, 6] y) { c = Conv(x, w)  r = Relu(c)  y = Conv(r, v) }"
    onnx.save(probing.model(text, w=(64, 8, 1, 1), v=(64, 64, 3, 3)), "in.onnx")
    data = {"x": np.random.default_rng(0).standard_normal((40, 8, 8, 8), "f")}
    result = quantize_to_target("in.onnx", "out.onnx", data, target="sqnr=20", profile="qnn")
    assert result.ok and not hardware.place(Path("out.onnx"), "it").fault


def test_what_the_emulator_prints_stays_out_of_the_json():
    onnx.save(quantized("b = Softsign(a)"), "model.onnx")
    program = "import sys; from ortquant_fixes.cli.main import main; sys.exit(main())"
    arguments = ["compare", "model.onnx", "model.onnx", "--profile", "qnn", "--json"]
    printed = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, check=False).stdout
    assert "HTP emulator" in json.loads(printed)["comparison"]["broken_rules"][0]


def test_the_search_widens_the_range_before_a_pad_also_after_a_relu():
    text = """g (float[1, 8, 8, 8] x) => (float[1, 8, 10, 10] y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1},
        float value = {-9}> { c = Conv(x, w)  r = Relu(c)  p = Pad(r, pads, value)  y = Conv(p, v) }"""
    onnx.save(probing.model(text, w=(8, 8, 1, 1), v=(8, 8, 1, 1)), "in.onnx")
    data = {"x": np.random.default_rng(0).standard_normal((40, 8, 8, 8), "f")}
    result = quantize_to_target("in.onnx", "out.onnx", data, target="sqnr=20", profile="qnn")
    assert result.ok and "Pad constants" in result.recipe and "HTP emulator." in result.verdict
