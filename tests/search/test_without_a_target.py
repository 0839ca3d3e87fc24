"""What a quantization without a search reports."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType
from support import assert_close, dense, needs_quantizer, op_types, refuses

import ortquant_fixes
from ortquant_fixes import quantize_embeddings, quantize_to_target
from ortquant_fixes.fixes import probing
from ortquant_fixes.measure.results import CandidateSummary
from ortquant_fixes.measure.timing import Speed
from ortquant_fixes.runtime import release
from ortquant_fixes.search import int8_storage, steps

pytestmark = needs_quantizer


@pytest.fixture(autouse=True)
def _a_model_and_no_clock(monkeypatch):
    monkeypatch.setattr("ortquant_fixes.search.search.time_against", lambda *_: Speed(3, 2, 4))
    onnx.save(dense(32), "in.onnx")


def test_with_samples_and_no_target():
    result = quantize_to_target(
        "in.onnx", "out.onnx", probing.samples(dense(32), 8), weight_type=QuantType.QUInt8, exclude=["first"]
    )
    assert result.ok is True and result.verdict == "Quantized. It runs at 3.00x the speed of float (2.00 to 4.00)."
    assert result.candidates == [
        CandidateSummary(result.recipe, None, 3, True, None, [2, 4], Path("out.onnx").stat().st_size)
    ]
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
    with pytest.raises(TypeError, match=r"^Unknown option 'a'\. The options are: activation_type, bits, "):
        quantize_to_target("in.onnx", "out.onnx", b=1, a=1)
    monkeypatch.setattr(release, "version", lambda: "1.17.0")
    with refuses(r"needs onnxruntime 1\.18 or later, not 1\.17\.0"):
        quantize_to_target("in.onnx", "out.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_type": "QFLOAT8E4M3FN"}, "no weight_type 'QFLOAT8E4M3FN'. Choose among QUInt8"),
        ({"method": "best"}, "no method 'best'"),
        ({"per_channel": "no"}, "no per_channel 'no'"),
        ({"bits": 3}, "no bits 3"),
        ({"exclude": [1]}, "exclude takes a name or a list"),
        ({"time_limit": 0}, "time_limit cannot be 0"),
        ({"threads": 1.5}, "threads cannot be 1.5"),
        ({"bits": 4, "dynamic": True}, "both bits=4 and dynamic=True"),
        ({"dynamic": True, "method": "minmax"}, "both dynamic=True and method='MinMax'"),
        ({"quant_format": "QOperator", "activation_type": "uint16"}, "and activation_type='QUInt16'"),
        ({"activation_type": "int8", "weight_type": QuantType.QUInt8}, "and weight_type='QUInt8'"),
        ({"profile": "qnn", "bits": 4}, "qnn cannot use bits"),
    ],
    ids=str,
)
def test_each_argument_is_checked_before_anything_is_read(options, message):
    with refuses(message):
        quantize_to_target("missing.onnx", "out.onnx", "missing", **options)


def test_one_name_is_not_its_letters_and_a_misspelt_one_is_noted():
    assert quantize_to_target("in.onnx", "out.onnx", exclude="first").float_reasons == {"excluded by name": 1}
    assert "'frist'" in quantize_to_target("in.onnx", "out.onnx", exclude="frist", bits=8).comparison.notes[0]


def test_without_samples_tables_and_convolutions_are_stored_in_int8():
    text = "g (int64[1, 32] i) => (float[1, 32, 29] y) { e = Gather(table, i)  y = Conv(e, w) }"
    onnx.save(source := probing.model(text, table=(200, 32), w=(32, 32, 4)), "in.onnx")
    result = quantize_to_target("in.onnx", "out.onnx")
    facts = result.comparison
    assert result.ok and facts.quantized_bytes < 0.33 * facts.float_bytes
    assert (facts.quantized_nodes, facts.float_nodes, result.float_reasons) == (1, 0, {})
    assert_close(source, "out.onnx", 0.03, {"i": np.arange(32, dtype=np.int64)[None]})


@pytest.mark.parametrize(
    ("body", "shape", "axis"),
    [
        ("y = Conv(x, w)", (32, 16, 3, 3), 0),
        ("y = ConvTranspose(x, w)", (16, 32, 3, 3), 1),
        ("y = Gemm<transB = 1>(x, w)", (32, 128), 0),
        ("a = MatMul(x, w)  y = MatMul(x, w)", (128, 32), 1),
        ("y = LSTM<hidden_size = 32>(x, w, w)", (1, 128, 32), 1),
        ("a = MatMul(x, w)  y = Neg(w)", (128, 32), None),
        ("a = Gemm(x, w)  y = Gemm<transB = 1>(x, w)", (64, 64), None),
        ("y = Conv(x, w)", (512, 1, 3, 3), None),
    ],
)
def test_a_layers_weight_gets_a_scale_per_output_channel(body, shape, axis):
    onnx.save(probing.model(f"g (float x) => (float y) {{ {body} }}", w=shape), "in.onnx")
    steps.store_in_int8("in.onnx", "out.onnx")
    scales = [list(tensor.dims) for tensor in onnx.load("out.onnx").graph.initializer if "scales" in tensor.name]
    assert scales == ([] if axis is None else [[size if each == axis else 1 for each, size in enumerate(shape)]])


def lookup(table):
    return probing.model("g (int64[N] i) => (float[N, W] y) { y = Gather(table, i) }", table=table)


@pytest.mark.parametrize(
    ("shape", "is_table"), [((256, 16), True), ((255, 16), False), ((300, 15), False), ((256, 16, 1), False)]
)
def test_the_smallest_table_that_is_quantized(shape, is_table):
    assert int8_storage.has_storable_weights(lookup(shape).graph, ()) == is_table


def test_a_table_is_rounded_in_parts_and_not_at_all_with_an_infinity(monkeypatch):
    monkeypatch.setattr("ortquant_fixes.graph.int8_weights._ROWS_AT_ONCE", 100)
    table = np.random.default_rng(0).standard_normal((256, 16), np.float32)
    table[7] = 0
    onnx.save(lookup(table), "in.onnx")
    assert quantize_embeddings("in.onnx", "out.onnx", external_data=True) == 1 and Path("out.onnx.data").exists()
    (rows,) = probing.run(onnx.load("out.onnx"), {"i": np.arange(256, dtype=np.int64)})
    assert (np.abs(rows - table) <= np.abs(table).max(1, keepdims=True) / 253).all()
    table[0, 0] = -np.inf
    onnx.save(lookup(table), "in.onnx")
    assert quantize_embeddings("in.onnx", "out.onnx") == 0 and op_types(onnx.load("out.onnx")) == ["Gather"]
