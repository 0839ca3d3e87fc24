"""Results that are sound as written, and that a default session used to spoil, refuse or crash on."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType
from support import assert_close, assert_parity, needs_quantizer, no_warning, op_types, python, run, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import optimized_sessions
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer
UNEQUAL = np.random.default_rng(0).normal(size=(4, 4)).astype("f") * np.outer([1, 9, 3, 1], [1, 3, 1, 9]).astype("f")


def with_axis(layer, axis, output_is_quantized, **options):
    """A layer with a square weight, and its quantized form with scales along `axis`."""
    operator, weight = layer.partition("<")[0], UNEQUAL
    if layer == "Conv":
        weight = UNEQUAL.reshape(4, 4, 1)
    elif layer == "Batched":
        layer, operator, weight = "MatMul", "MatMul", np.stack([UNEQUAL, UNEQUAL.T])
    shape = "3, 4" if operator == "Gemm" else "2, 4, 4"
    source = probing.model(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = {layer}(x, w) }}", w=weight)
    extra = {
        "TensorQuantOverrides": {"w": [{"quant_type": QuantType.QInt8, "axis": axis}]},
        "OpTypesToExcludeOutputQuantization": [] if output_is_quantized else [operator],
        **options,
    }
    return source, probing.static(source, activation_type=QuantType.QUInt8, reduce_range=True, extra_options=extra)


@pytest.mark.parametrize("pair_on_weight", [False, True])
@pytest.mark.parametrize(
    ("layer", "axis", "output_is_quantized"),
    [
        ("MatMul", 0, False),
        ("Batched", 2, False),
        ("Batched", 1, False),
        ("Gemm", 0, True),
        ("Gemm", 0, False),
        ("Gemm<transB = 1>", 1, True),
        ("Conv", 1, True),
    ],
)
def test_scales_along_another_axis_are_not_fused(layer, axis, output_is_quantized, pair_on_weight):
    with warns("no integer kernel takes scales along that axis"):
        source, result = with_axis(layer, axis, output_is_quantized, AddQDQPairToWeight=pair_on_weight)
    assert_close(source, result, optimize=True)


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_the_newest_optimizer_itself_checks_the_axis_of_a_matmul_with_a_quantized_output():
    source, result = with_axis("MatMul", 0, True)
    assert_close(source, result, optimize=True)
    assert ("Max" in op_types(result)) == release_is("<1.32")


@pytest.mark.parametrize(
    ("layer", "axis", "output_is_quantized"),
    [
        ("MatMul", 1, False),
        ("MatMul", -1, True),
        ("Gemm", 1, True),
        ("Gemm<transB = 1>", 0, True),
        ("Conv", 0, True),
        ("Conv", 1, False),
    ],
)
def test_scales_that_do_no_harm_keep_upstreams_nodes(layer, axis, output_is_quantized):
    with no_warning():
        assert_parity(lambda: onnx.GraphProto(node=with_axis(layer, axis, output_is_quantized)[1].graph.node))


def test_a_loop_that_reads_a_moved_tensor_loads_in_the_operator_format():
    """In a process of its own, as the fault ends it."""
    done = python(
        "-c",
        '''
import ortquant_fixes.apply
from ortquant_fixes.fixes import probing
text = """g (float[4, 4] x) => (float[4, 4] y) <int64 n = {2}, bool on = {1}, int64[1] a = {0}, int64[1] b = {4}> {
    h = MatMul(x, w)  t = Slice(h, a, b)
    y = Loop(n, on, x) <body = body (int64 i, bool c, float[4, 4] u) => (bool d, float[4, 4] v) {
        d = Identity(c)  v = Sub(u, t) }> }"""
source = probing.model(text, w=(4, 4))
print(probing.differs(source, probing.operators(source), optimize=True))
''',
    )
    assert done.stdout.strip() == "False", done.stderr


def test_an_unread_output_of_a_needed_node_gets_a_reader():
    text = "g (float[2, 4] x) => (float[2, 2] y) { y, rest = Split<axis = 1>(x)  a = Neg(rest)  b = Neg(a) }"
    source = probing.model(text)
    result = onnx.ModelProto.FromString(source.SerializeToString())
    optimized_sessions._remove_unread_outputs(result.graph)
    assert op_types(result) == ["Split", "Size", "Cast"] and result.graph.node[1].input == ["rest"]
    assert_close(source, result, 0)


@pytest.mark.parametrize(("rows", "read"), [("2", "q"), ("N", "y")])
def test_a_shape_that_the_session_folds_reads_the_integers(rows, read):
    body = "q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)  dims = Shape(y)"
    source = probing.model(f"g (float[{rows}, 4] x) => (float[?, 4] y, int64[2] dims) {{ {body} }}", s=np.array(1, "f"))
    optimized_sessions._remove_unread_outputs(source.graph)
    assert source.graph.node[-1].input == [read]


def test_a_folded_shape_does_not_spoil_later_runs():
    text = """g (float[2, 4] x) => (float[2, 8] a, float[2, 8] y) {
        h = Gemm(x, w, b)  dims = Shape(h)  a = Reshape(h, dims)
        again = Shape(h)  g = Reshape(h, again)  y = MatMul(g, v) }"""
    result = probing.static(probing.model(text, w=(4, 8), b=(8,), v=(8, 8)), extra_options={"UseQDQContribOps": True})
    assert optimized_sessions._repeats_its_results(result, result.SerializeToString())


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
@pytest.mark.parametrize("quantize", [probing.static, probing.operators])
def test_a_preprocessed_float16_normalization_gives_the_same_on_every_run(quantize):
    """On 1.18, preprocessing expands it into nodes of which some are unread."""
    text = """g (float16[2, 8] x) => (float16[2, 8] y) {
        n = LayerNormalization(x, gain)  h = MatMul(n, w)  y = Add(h, n) }"""
    source = probing.model(text, gain=np.ones(8, "f2"), w=np.eye(8, dtype="f2"))
    result = quantize(probing.preprocessed(source))
    assert optimized_sessions._repeats_its_results(result, result.SerializeToString())
    assert run(result, probing.samples(source)[0])[0].shape == (2, 8)


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
@pytest.mark.parametrize("weight_type", [QuantType.QUInt8, QuantType.QInt8])
def test_a_left_operand_with_a_scale_per_column_runs(weight_type):
    source = probing.model("g (float[4, 4] x) => (float[4, 4] y) { y = MatMul(w, x) }", w=UNEQUAL)
    extra = {"QDQOpTypePerChannelSupportToAxis": {"MatMul": 1}}
    types = {"activation_type": QuantType.QUInt8, "weight_type": weight_type}
    assert_close(source, probing.static(source, per_channel=True, extra_options=extra, **types), optimize=True)


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
@pytest.mark.parametrize("quantize", [probing.static, probing.operators])
@pytest.mark.parametrize(
    ("softmax", "opset", "has_one_class"),
    [
        ("Softmax", 17, True),
        ("Softmax<axis = 1>", 17, False),
        ("Softmax<axis = 2>", 12, True),
        ("Softmax<axis = 1>", 12, False),
    ],
)
def test_a_softmax_over_one_class_gives_one(softmax, opset, has_one_class, quantize):
    text = f"g (float[2, 3, 1] x) => (float[2, 3, 1] y) {{ h = Add(x, x)  s = {softmax}(h)  y = Add(s, s) }}"
    source = probing.model(text, opset)
    result = quantize(source)
    assert_close(source, result, optimize=True)
    dequantized = {node.output[0] for node in result.graph.node if node.op_type == "DequantizeLinear"}
    softmaxes = [node for node in result.graph.node if node.op_type == "Softmax"]
    is_float = any(node.input[0] not in dequantized or quantize is probing.operators for node in softmaxes)
    assert is_float == (has_one_class and release_is("<1.32"))


def test_a_float_bias_is_not_multiplied_by_alpha():
    source = probing.model("g (float[4, 4] x) => (float[4, 4] y) { y = Gemm<alpha = 0.25>(x, w, b) }", w=(4, 4), b=(4,))
    result = probing.static(source, reduce_range=True, extra_options={"QuantizeBias": False})
    assert_close(source, result, optimize=True)
    assert ("Add" in op_types(result)) == release_is(">=1.21,<1.28")


def test_a_bias_in_a_constant_node_survives_the_sessions_own_rounding():
    text = "g (float[1, 2, 3] x) => (float[1, 2, 3] y) { b = Constant<value = float[2] {3, 2}>()  y = Conv(x, w, b) }"
    source = probing.model(text, w=np.full((2, 2, 1), 1e-9, "f"))
    result = probing.static(source, activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8)
    assert_close(source, result, optimize=True)
    assert ("Constant" in op_types(result)) == release_is("<1.21")
