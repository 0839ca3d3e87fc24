"""Where each repair and each warning begins: the last case that is left alone, beside the first that is not."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationMethod, QuantType
from support import assert_close, assert_parity, needs_quantizer, op_types, refuses, static_modes

from ortquant_fixes import OrtQuantWarning
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.request import Mode, NameList, Request
from ortquant_fixes.fixes.quantizer import default_session, form, int32_biases, optimized_sessions
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")]


def rows(body, opset=17, width=4, **weights):
    return probing.model(f"g (float[4, {width}] x) => (float[?, ?] y) {{ {body} }}", opset, **weights)


def told(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(each.message) for each in caught if each.category is OrtQuantWarning)


def values(model, name):
    return next(numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == name)


@static_modes
@pytest.mark.parametrize("layer", ["Gemm", "Gemm<transB = 1>", "Conv"])
def test_only_the_channel_whose_bias_overflows_gets_a_wider_scale(layer, quantize):
    weight = np.float32([[1e-9, 2e-9, -1e-9], [1, -2, 3]])
    shapes, weight = {
        "Gemm": (("4, 3", "4, 2"), weight.T),
        "Gemm<transB = 1>": (("4, 3", "4, 2"), weight),
        "Conv": (("4, 3, 1", "4, 2, 1"), weight[:, :, None]),
    }[layer]
    text = f"g (float[{shapes[0]}] x) => (float[{shapes[1]}] y) {{ y = {layer}(x, w, b) }}"
    source = probing.model(text, w=weight, b=np.float32([3, 1]))
    result = quantize(source, per_channel=True, activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8)
    assert_close(source, result, 0.03)
    assert values(result, "w_scale")[1] < 3 / 63  # As it would be without the bias, also with 7 bits.
    assert 2**29 < values(result, "b_quantized")[0] <= 2**30 * 1.01


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        ("y = QLinearConv(x, xs, xz, w, ws, wz, ys, yz, b)", 0),
        ("y = com.microsoft.QGemm(x, xs, xz, w, ws, wz, b)", 1),
        ("y = com.microsoft.QGemm<transB = 1>(x, xs, xz, w, ws, wz, b)", 0),
        ("p = DequantizeLinear(x, xs)  q = DequantizeLinear(w, ws)  r = DequantizeLinear(b, s)  y = Gemm(p, q, r)", 1),
    ],
)
def test_the_scales_that_a_bias_depends_on(body, axis):
    assert list(int32_biases._biased_nodes(rows(body).graph)) == [("xs", "ws", "b", axis)]


@static_modes
@pytest.mark.parametrize("zeros", ["input", "weight", "neither"])
def test_a_scale_is_narrowed_only_for_a_tensor_of_zeros(zeros, quantize):
    """The range 0 to 255 has the scale 1 too."""
    weight = np.eye(4, dtype="f") * (zeros != "weight")
    source = rows(
        "r = Max(x, zero)  y = Gemm(r, w, b)", w=weight, b=np.float32([1, -2, 3, 4]) / 10**4, zero=np.zeros((), "f")
    )
    feed = {"x": np.eye(4, dtype="f") * 255 * (-1 if zeros == "input" else 1)}
    results = []
    message = told(lambda: results.append(quantize(source, feeds=[feed])))
    assert ("Only zeros were seen" in message) == (zeros != "neither")
    assert (values(results[0], "r_scale") == 1) == (zeros != "input")
    assert_close(source, results[0], 0.02, feed)


@pytest.mark.parametrize("clamp", ["Relu(h)", "Clip(h, zero, six)"])
def test_a_clamp_whose_output_stays_float_is_kept(clamp):
    source = rows(f"h = MatMul(x, w)  y = {clamp}", w=(4, 4), zero=np.array(0, "f"), six=np.array(6, "f"))
    operator = clamp.partition("(")[0]
    result = probing.static(source, extra_options={"OpTypesToExcludeOutputQuantization": [operator]})
    assert operator in op_types(result) and operator not in op_types(probing.static(source))
    assert_close(source, result)


@pytest.mark.parametrize(
    ("clip", "is_rewritten"),
    [("Clip(x, low)", True), ("Clip(x, , low)", True), ("Clip(x)", False), ("Clip(n, low)", False)],
)
def test_only_a_clip_of_an_input_with_a_bound_becomes_max_and_min(clip, is_rewritten):
    source, result = (rows(f"n = Neg(x)  y = {clip}", low=np.array(0.5, "f")) for _ in range(2))
    assert optimized_sessions._rewrite_clipped_inputs(result) == is_rewritten == ("Clip" not in op_types(result))
    assert_close(source, result, 0)


@pytest.mark.parametrize(("size", "is_lost"), [(50, False), (80, True)])
def test_a_concat_stays_float_when_an_input_keeps_under_four_levels(size, is_lost):
    source = rows("big = Mul(x, size)  y = Concat<axis = 1>(big, x)", size=np.array(size, "f"))
    assert ("so unequal" in told(lambda: probing.static(source, [{"x": np.eye(4, dtype="f")}]))) == is_lost


@pytest.mark.skipif(release_is("<1.24"), reason="needs 4 bits beside any onnx")
def test_a_concat_is_not_blamed_for_a_narrow_type():
    source = rows("big = Mul(x, size)  y = Concat<axis = 1>(big, x)", 21, size=np.array(3, "f"))
    types = {"activation_type": QuantType.QUInt4, "weight_type": QuantType.QUInt4}
    assert "so unequal" not in told(lambda: probing.static(source, [{"x": np.eye(4, dtype="f")}], **types))


@pytest.mark.parametrize(("rows_left", "share"), [(28, None), (36, "53%")])
@pytest.mark.parametrize("held_in", ["initializer", "node"])
def test_float_weights_are_reported_when_they_are_more_than_half(rows_left, share, held_in):
    source = rows(
        'h = MatMul(x, w)  y = Einsum<equation = "ij,kj->ik">(h, left)', width=32, w=(32, 32), left=(rows_left, 32)
    )
    if held_in == "node":
        node = onnx.helper.make_node("Constant", [], ["left"], value=source.graph.initializer.pop())
        source.graph.node.insert(0, node)
    message = told(lambda: probing.dynamic(source))
    assert message.partition(" of the weights stay float")[0] == (share or "")
    assert ("Einsum reads them and is not quantized; try quant_pre_process" in message) == bool(share)


def test_weights_that_are_quantized_at_load_time_are_not_reported():
    source = rows("y = MatMul(x, w)", width=32, w=(32, 32))
    assert told(lambda: probing.static(source, extra_options={"AddQDQPairToWeight": True})) == ""


@pytest.mark.parametrize(
    ("mode", "extra", "needed"),
    [
        (Mode.DYNAMIC, {}, "a b c d e"),
        (Mode.DYNAMIC, {"DefaultTensorType": 1}, "a e"),
        (Mode.QDQ, {}, "x w a b c d"),
        (Mode.QDQ, {"ForceQuantizeNoInputCheck": True}, "x w a b c d e"),
        (Mode.OPERATORS, {"ForceQuantizeNoInputCheck": True}, "x w a b c d"),
    ],
)
def test_the_tensors_whose_types_the_quantizer_needs(mode, extra, needed):
    source = rows("a = MatMul(x, w)  b = Conv(a, w)  c = Gemm(b, w)  d = MatMul(c, w)  e = Relu(d)  y = LSTM(e, w, w)")
    wanted = {"MatMul", "Conv", "Gemm", "Relu"} | ({"LSTM"} if mode is Mode.DYNAMIC else set())
    assert form._tensors_needing_types(source, Request(mode, NameList(wanted), extra=extra)) == set(needed.split())


def test_added_types_leave_the_known_annotations_as_they_are():
    source = rows("n = Neg(x)  g = com.microsoft.Gelu(n)  h = MatMul(g, w)  y = Tanh(h)", w=(4, 4))
    source = onnx.shape_inference.infer_shapes(source)
    before = source.graph.value_info[0].SerializeToString()
    result = probing.static(source)
    assert before in [value.SerializeToString() for value in result.graph.value_info]
    assert_close(source, result)


@pytest.mark.parametrize("exponent", ["Identity(e)", "RandomUniformLike(e)"])
def test_only_an_exponent_that_is_constant_keeps_its_producer_float(exponent):
    source = rows(f"a = Abs(x)  c = {exponent}  s = Add(c, c)  y = Pow(a, s)", e=np.float32([1, 2, 1, 2]))
    assert ("must be exact: Add" in told(lambda: probing.static(source))) == (exponent == "Identity(e)")


@static_modes
def test_a_bias_that_is_also_an_output_keeps_its_float_values(quantize):
    text = "g (float[4, 4] x) => (float[4, 4] y, float[4] b) { y = Gemm(x, w, b) }"
    source = probing.model(text, w=(4, 4), b=(4,))
    assert_close(source, quantize(source))


@pytest.mark.skipif(release_is("<1.27"), reason="BlockSize is recent")
@pytest.mark.parametrize(
    ("layer", "size", "stays_float"), [("Gemm", 8, False), ("Gemm", 4, True), ("Gemm<transB = 1>", 8, True)]
)
def test_a_bias_is_quantized_only_beside_one_block_per_column(layer, size, stays_float):
    source = rows(f"y = {layer}(x, w, b)", 21, 8, w=(8, 8), b=(8,))
    source.ir_version = 10
    result = probing.static(source, extra_options={"BlockSize": size})
    assert any(tensor.name == "b" for tensor in result.graph.initializer) == stays_float
    assert_close(source, result)


def test_float8_refuses_reduce_range():
    with refuses("weight_type cannot be float8e4m3fn: reduce_range is for integer types"):
        probing.float8(rows("y = MatMul(x, w)", 19, w=(4, 4)), reduce_range=True)


@pytest.mark.usefixtures("unchecked")
def test_a_result_without_a_cpu_kernel_is_written_with_a_warning(monkeypatch):
    source = rows("y = MatMul(x, w)", w=(4, 4))
    monkeypatch.setattr(
        default_session, "_load_error", lambda model, job, *_: None if model is job.model else "NOT_IMPLEMENTED: kernel"
    )
    message = told(lambda: probing.static(source, activation_type=QuantType.QInt16))
    assert "Only another execution provider can run the result" in message and "NOT_IMPLEMENTED: kernel" in message
    with refuses("cannot load the quantized model, so nothing was written: NOT_IMPLEMENTED: kernel"):
        probing.static(source)


@pytest.mark.parametrize("method", [CalibrationMethod.Percentile, CalibrationMethod.Entropy])
def test_histogram_ranges_of_all_positive_tensors_are_upstreams(method):
    source = rows("a = Exp(x)  y = MatMul(a, w)", w=np.ones((4, 4), "f"))
    assert_parity(
        lambda: onnx.GraphProto(initializer=probing.static(source, calibrate_method=method).graph.initializer)
    )


@pytest.mark.parametrize("reader", ["Pow", "Sub"])
def test_a_computed_operand_stays_float_only_for_a_reader_that_needs_it_exact(reader):
    source = rows(f"a = Abs(x)  e = Mul(c, c)  y = {reader}(a, e)", c=np.float32([1, 2, 1, 2]))
    said = told(lambda: probing.static(source, op_types_to_quantize=["Mul"]))
    assert ("must be exact" in said) == (reader == "Pow")


def test_an_exponent_that_the_user_asks_to_quantize_keeps_upstreams_bytes():
    source = rows("a = Abs(x)  h = Mul(a, e)  y = Pow(h, e)", e=np.float32([1, 2, 1, 2]))
    assert_parity(lambda: probing.static(source, op_types_to_quantize=["Mul", "Pow"]))


@pytest.mark.parametrize("quantize_bias", [False, True])
def test_a_bias_that_a_float_node_also_reads_stays_exact_for_it(quantize_bias):
    source = rows("h = Gemm(x, w, b)  y = Sub(h, b)", w=(4, 4), b=(4,))
    result = probing.static(source, op_types_to_quantize=["Gemm"], extra_options={"QuantizeBias": quantize_bias})
    (reader,) = (node for node in result.graph.node if node.op_type == "Sub")
    assert np.array_equal(values(result, reader.input[1]), values(source, "b"))
    assert any(tensor.data_type == onnx.TensorProto.INT32 for tensor in result.graph.initializer) == quantize_bias
