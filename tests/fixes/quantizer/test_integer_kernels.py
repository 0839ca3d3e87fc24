"""Tests of the fixes in `fixes/quantizer/integer_kernels.py`."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from fix_support import assert_cured, ignores_warnings, pretend_release, square, unchecked
from onnx import helper
from onnxruntime.quantization import CalibrationMethod, QuantType
from support import assert_close, assert_parity, needs_quantizer, no_warning, op_types, run, static_modes, warns

import ortquant_fixes
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import planner
from ortquant_fixes.fixes.quantizer import integer_kernels
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


@pytest.mark.parametrize(
    ("reader", "outputs", "stays_float"),
    [
        ("y = MatMul(t, w)", "", False),
        ("y = MatMul(t, w)", ", float[4, 4] t", True),
        ("y = MatMul(x, t)", "", True),
        ("y = Neg(t)", "", True),
    ],
)
def test_an_old_release_moves_integers_only_for_readers_that_take_them(reader, outputs, stays_float, monkeypatch):
    pretend_release(monkeypatch, integer_kernels, "1.20")
    reasons = set()

    def ask(plan, quantizer, node):
        if node.op_type == "Transpose":
            reasons.add(integer_kernels._veto_moved_activation(plan, done(quantizer, node), node))

    def done(quantizer, node):
        return SimpleNamespace(quantized_value_map={node.input[0]}, q_matmul_const_b_only=True)

    steps = planner.steps
    monkeypatch.setattr(planner, "steps", lambda stage: [ask] if stage is planner.VETO else steps(stage))
    probing.dynamic(square(f"t = Transpose(x)  {reader}", f"float[4, 4] y{outputs}", w=(4, 4)))
    assert reasons == {"its result is read as floats" if stays_float else None}


@unchecked
@pytest.mark.skipif(release_is("<1.21"), reason="both kernels divide alike")
@static_modes
def test_an_average_pool_is_spared_only_with_a_short_last_window(quantize):
    def pooled(size):
        text = f"""g (float[1, 2, {size}] x) => (float[1, 2, N] y) {{ c = Conv(x, w)
            p = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1, count_include_pad = 1>(c)
            y = Conv(p, v) }}"""
        return probing.model(text, 19, 9, w=(2, 2, 1), v=(2, 2, 1))

    assert_cured(pooled(3), quantize, probing.samples(pooled(3)))
    assert_parity(lambda: quantize(pooled(4)))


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


@unchecked
@static_modes
@pytest.mark.parametrize("op_type", ["Add", "Mul"])
@pytest.mark.parametrize("way", ["MinMax", "augmented", "Percentile"])
def test_a_tensor_that_one_sample_left_empty(way, op_type, quantize):
    ortquant_fixes.install(skip=["ruined-results", *(["direct-minmax"] if way == "augmented" else [])])
    options = {"calibrate_method": CalibrationMethod.Percentile} if way == "Percentile" else {}
    with warns(f"crashes on an empty tensor: {op_type}"):
        result = quantize(padded(op_type), feeds=feeds(2, 0, 1), activation_type=QuantType.QUInt8, **options)
    assert f"QLinear{op_type}" not in optimized_op_types(result)


@unchecked
@static_modes
def test_a_tensor_that_is_never_empty_keeps_its_bytes(quantize):
    assert_parity(lambda: quantize(padded("Mul"), feeds=feeds(2, 1)))


@unchecked
@static_modes
def test_a_selection_may_find_nothing_in_a_later_run(quantize):
    text = """g (float[8] x) => (float[N] y) <float zero = {0}, float half = {0.5}> {
        keep = Greater(x, zero)  found = Compress(x, keep)  y = Mul(found, half) }"""
    with warns("crashes on an empty tensor"):
        result = quantize(probing.model(text), activation_type=QuantType.QUInt8)
    assert "QLinearMul" not in optimized_op_types(result)


@unchecked
@static_modes
@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_a_softmax_of_no_rows(quantize):
    source = probing.model("g (float[N, 4] x) => (float[N, 4] y) { h = MatMul(x, w)  y = Softmax(h) }", w=(4, 4))
    empty = {"x": np.zeros((0, 4), "f")}
    result = quantize(source, feeds=[*probing.samples(source), empty], activation_type=QuantType.QUInt8)
    assert run(result, empty, optimize=True)[0].shape == (0, 4)


LACKS = "the quantized operator lacks an input or attribute that it uses"


def after_a_conv(node, opset=19):
    text = f"g (float[1, 2, 4, 4] x) => (float[1, 2, H, W] y) {{ h = Conv(x, w)  y = {node} }}"
    return probing.model(text, opset, 9, w=(2, 2, 1, 1), s=np.float32([1, 1, 2, 2]))


def producer_of_y(model):
    return next(node.op_type for node in model.graph.node if "y" in node.output)


@pytest.mark.parametrize(
    ("node", "near_miss"),
    [
        ('Resize<mode = "cubic">(h, , s)', 'Resize<mode = "nearest">(h, , s)'),
        ("AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(h)", "AveragePool<kernel_shape = [2, 2]>(h)"),
    ],
    ids=["resize", "pool"],
)
def test_an_attribute_that_the_operator_format_lacks(node, near_miss):
    with warns(LACKS):
        result = probing.operators(after_a_conv(node))
    assert producer_of_y(result) == node.partition("<")[0]
    assert_close(after_a_conv(node), result)
    with no_warning():
        assert producer_of_y(probing.operators(after_a_conv(near_miss))) == "DequantizeLinear"


@pytest.mark.parametrize(
    ("quantize", "node", "reason"),
    [(probing.dynamic, "Conv(x, k, b)", "its weight is computed"), (probing.operators, "Conv(x, w, c)", "its bias is")],
    ids=["weight", "bias"],
)
def test_a_conv_with_a_computed_operand(quantize, node, reason):
    text = f"""g (float[1, 2, 4, 4] x, float[2, 2, 1, 1] k, float[2] c) => (float[1, 2, 4, 4] y) {{
        h = {node}  y = Conv(h, v, d) }}"""
    source = probing.model(text, w=(2, 2, 1, 1), v=(2, 2, 1, 1), b=(2,), d=(2,))
    with warns(reason):
        result = quantize(source)
    assert op_types(result).count("Conv") == 1
    assert_close(source, result)


def beside_a_matmul(node, **weights):
    text = f"g (float[2, 3, 4] x) => (float[A, B, C] y, float[2, 3, 4] z) {{ {node}  z = MatMul(x, m) }}"
    return probing.model(text, m=(4, 4), **weights)


@pytest.mark.parametrize(
    ("node", "is_quantized"),
    [
        ("Attention<num_heads = 2>(x, w, b)", True),
        ("Attention<num_heads = 2>(x, w)", False),
        ("Attention<num_heads = 2>(x, w, b, , , extra)", False),
        ("Attention<num_heads = 2, rotary_embedding_dim = 32>(x, w, b)", False),
    ],
    ids=["plain", "no-bias", "attention-bias", "rotary-size"],
)
def test_attention(node, is_quantized):
    source = beside_a_matmul(f"y = com.microsoft.{node}", w=(4, 12), b=(12,), extra=(2, 2, 3, 3))
    with no_warning() if is_quantized else warns(LACKS):
        result = probing.dynamic(source)
    assert ("QAttention" in op_types(result)) == is_quantized


def test_an_attention_that_upstream_leaves_float_gets_no_warning_of_ours():
    node = "y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [4, 4, 4]>(x, w, b)"
    with no_warning():
        assert "Attention" in op_types(probing.dynamic(beside_a_matmul(node, w=(4, 12), b=(12,))))


def test_an_operator_of_another_domain_is_not_taken_for_the_standard_one():
    source = beside_a_matmul("y = example.MatMul(x, w)", w=(4, 4))
    source.opset_import.append(helper.make_opsetid("example", 1))
    with warns("the quantizer takes it for another operator of that name"):
        result = probing.dynamic(source)
    assert source.graph.node[0] in result.graph.node and "MatMulInteger" in op_types(result)


@pytest.mark.parametrize(("layout", "is_quantized"), [(0, True), (1, False)])
def test_an_lstm_with_the_batch_axis_first_stays_float(layout, is_quantized):
    source = beside_a_matmul(f"s, y = LSTM<hidden_size = 2, layout = {layout}>(x, w, r)", w=(1, 8, 4), r=(1, 8, 2))
    with no_warning() if is_quantized else warns(LACKS):
        result = probing.dynamic(source, weight_type=seams.upstream().QuantType.QInt8, reduce_range=True)
    assert ("DynamicQuantizeLSTM" in op_types(result)) == is_quantized


def test_a_gemm_with_a_computed_bias_leaves_its_input_usable_for_others():
    text = """g (float[2, 4] x, float[4] b) => (float[2, 4] y, float[2, 4] z) { y = Gemm(x, w, b)  z = MatMul(x, v) }"""
    source = probing.model(text, w=(4, 4), v=(4, 4))
    with warns("its bias is computed"):
        result = probing.operators(source)
    assert {"Gemm", "QLinearMatMul"} <= set(op_types(result))
    assert_close(source, result)
