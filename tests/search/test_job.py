"""What a quantization without a search reports."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType
from support import dense, needs_quantizer, op_types, refuses

import ortquant_fixes
from ortquant_fixes import quantize_embeddings, quantize_to_target
from ortquant_fixes.fixes import probing
from ortquant_fixes.measure.results import Trial
from ortquant_fixes.measure.running import Speed
from ortquant_fixes.runtime import release
from ortquant_fixes.search import embeddings

pytestmark = needs_quantizer


@pytest.fixture(autouse=True)
def _a_model_and_no_clock(monkeypatch):
    monkeypatch.setattr("ortquant_fixes.search.job.time_against", lambda *_: Speed(3, 2, 4))
    onnx.save(dense(32), "in.onnx")


def test_with_samples_and_no_target():
    result = quantize_to_target(
        "in.onnx", "out.onnx", probing.samples(dense(32), 8), weight_type=QuantType.QUInt8, exclude=["first"]
    )
    assert result.ok is True and result.verdict == "Quantized. It runs at 3.00x the speed of float (2.00 to 4.00)."
    assert result.candidates == [Trial(result.recipe, None, 3, True, None, [2, 4], Path("out.onnx").stat().st_size)]
    assert (result.objective, result.selection_samples, result.calibration_samples) == ("speed", [], [])
    assert result.float_reasons == {"excluded by name": 1} and "weight_type=QuantType.QUInt8" in result.script
    assert result.comparison.float_bytes == Path("in.onnx").stat().st_size and result.comparison.tensors


def test_without_samples_and_without_fixes_installed():
    ortquant_fixes.uninstall()
    result = quantize_to_target("in.onnx", "out.onnx", objective="size", preprocess=False, external_data=True)
    assert result.ok is True and result.verdict.startswith("Quantized dynamically. Nothing was measured")
    assert (result.objective, result.candidates) == ("size", []) and "quant_pre_process" not in result.script
    assert Path("out.onnx.data").exists() and any(fix.active for fix in ortquant_fixes.status())


@pytest.mark.parametrize("data", [None, [{"x": np.ones(2, "f")}]], ids=["no-samples", "samples"])
def test_a_model_without_layers_is_not_ok(data):
    onnx.save(probing.model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "in.onnx")
    result = quantize_to_target("in.onnx", "out.onnx", data)
    assert result.ok is False and result.verdict.startswith("No Conv, MatMul or Gemm could be quantized.")


def test_an_unknown_option_and_an_old_release_are_named(monkeypatch):
    with pytest.raises(TypeError, match=r"^Unknown option 'a'\. The options are: activation_type, dynamic, "):
        quantize_to_target("in.onnx", "out.onnx", b=1, a=1)
    monkeypatch.setattr(release, "version", lambda: "1.17.0")
    with refuses(r"needs onnxruntime 1\.18 or later, not 1\.17\.0"):
        quantize_to_target("in.onnx", "out.onnx")


def lookup(table):
    return probing.model("g (int64[N] i) => (float[N, W] y) { y = Gather(table, i) }", table=table)


@pytest.mark.parametrize(
    ("shape", "is_table"), [((256, 16), True), ((255, 16), False), ((300, 15), False), ((256, 16, 1), False)]
)
def test_the_smallest_table_that_is_quantized(shape, is_table):
    assert bool(embeddings.tables(lookup(shape).graph)) == is_table


def test_a_table_is_rounded_in_parts_and_not_at_all_with_an_infinity(monkeypatch):
    monkeypatch.setattr(embeddings, "_ROWS_AT_ONCE", 100)
    table = np.random.default_rng(0).standard_normal((256, 16), np.float32)
    table[7] = 0
    onnx.save(lookup(table), "in.onnx")
    assert quantize_embeddings("in.onnx", "out.onnx", external_data=True) == 1 and Path("out.onnx.data").exists()
    (rows,) = probing.run(onnx.load("out.onnx"), {"i": np.arange(256, dtype=np.int64)})
    assert (np.abs(rows - table) <= np.abs(table).max(1, keepdims=True) / 253).all()
    table[0, 0] = -np.inf
    onnx.save(lookup(table), "in.onnx")
    assert quantize_embeddings("in.onnx", "out.onnx") == 0 and op_types(onnx.load("out.onnx")) == ["Gather"]
