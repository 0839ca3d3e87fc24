"""Results avoid the kernels that crash on empty tensors, or that a release lacks."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.quantization import CalibrationMethod, QuantType
from support import assert_close, assert_parity, needs_quantizer, op_types, run, static_modes, warns

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, pytest.mark.usefixtures("unchecked")]


def optimized_op_types(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "optimized.onnx"
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return set(op_types(probing.onnx.load("optimized.onnx")))


def padded(op_type):
    text = f"""g (float[4, 8] x, int64[2] extra) => (float[N, 1] y) <float fill = {{0.5}}> {{
        ones = ConstantOfShape<value = float[1] {{1}}>(extra)  padding = {op_type}(ones, fill)
        h = MatMul(x, w)  y = Concat<axis = 0>(h, padding) }}"""
    return probing.model(text, w=(8, 1))


def feeds(*lengths):
    random = np.random.default_rng(0)
    return [{"x": random.standard_normal((4, 8), "f"), "extra": np.array([n, 1], "i8")} for n in lengths]


@static_modes
@pytest.mark.parametrize("op_type", ["Add", "Mul"])
@pytest.mark.parametrize("way", ["MinMax", "augmented", "Percentile"])
def test_a_tensor_that_one_sample_left_empty(way, op_type, quantize):
    ortquant_fixes.install(skip=["ruined-results", *(["direct-minmax"] if way == "augmented" else [])])
    options = {"calibrate_method": CalibrationMethod.Percentile} if way == "Percentile" else {}
    with warns(f"crashes on an empty tensor: {op_type}"):
        result = quantize(padded(op_type), feeds=feeds(2, 0, 1), activation_type=QuantType.QUInt8, **options)
    assert f"QLinear{op_type}" not in optimized_op_types(result)


@static_modes
def test_a_tensor_that_is_never_empty_keeps_its_bytes(quantize):
    assert_parity(lambda: quantize(padded("Mul"), feeds=feeds(2, 1)))


@static_modes
def test_a_selection_may_find_nothing_in_a_later_run(quantize):
    text = """g (float[8] x) => (float[N] y) <float zero = {0}, float half = {0.5}> {
        keep = Greater(x, zero)  found = Compress(x, keep)  y = Mul(found, half) }"""
    with warns("crashes on an empty tensor"):
        result = quantize(probing.model(text), activation_type=QuantType.QUInt8)
    assert "QLinearMul" not in optimized_op_types(result)


@static_modes
@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_a_softmax_of_no_rows(quantize):
    source = probing.model("g (float[N, 4] x) => (float[N, 4] y) { h = MatMul(x, w)  y = Softmax(h) }", w=(4, 4))
    empty = {"x": np.zeros((0, 4), "f")}
    result = quantize(source, feeds=[*probing.samples(source), empty], activation_type=QuantType.QUInt8)
    assert run(result, empty, optimize=True)[0].shape == (0, 4)


@static_modes
@pytest.mark.skipif(release_is("<1.23"), reason="these releases do not run opset 23")
@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_opset_23(quantize):
    source = probing.model("g (float[2, 8] x) => (float[2, 8] y) { y = MatMul(x, w) }", 23, 10, w=(8, 8))
    assert_close(source, result := quantize(source, reduce_range=True), optimize=True)
    assert "QuantizeLinear" in op_types(result)


@static_modes
def test_a_branch_of_constant_condition_is_quantized(quantize):
    text = """g (float[2, 16] x) => (float[2, 16] y) <bool c = {1}> { y = If(c) <
        then_branch = a () => (float[2, 16] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 16] v) { v = Neg(x) }> }"""
    source = probing.model(text, w=(16, 16))
    assert_close(source, result := quantize(source, reduce_range=True), optimize=True)
    assert "QuantizeLinear" in op_types(result)
