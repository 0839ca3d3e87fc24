"""Which weights and biases get a copy, another form or another opset, each beside its near miss."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType
from support import assert_close, assert_parity, dense, needs_quantizer, no_warning, op_types, refuses, warns

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.request import Mode, NameList, Request, static_op_types
from ortquant_fixes.fixes.quantizer import biases, float16, form, name_clashes, stored_weights
from ortquant_fixes.graph import verify, walk
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer


def rows(body, kind="float", opset=17, **weights):
    return probing.model(f"g ({kind}[4, 4] x) => ({kind}[4, 4] y) {{ {body} }}", opset, **weights)


def request(mode=Mode.QDQ, **fields):
    return Request(mode, NameList(static_op_types()), **fields)


def test_copies_are_numbered_past_every_number_in_use():
    number = biases._NumberedNames(["b", "b7", "b2", "c_1", "d10"])
    assert [number(name, {"b9", "b10"}) for name in ("b", "b", "c", "c_", "d1", "e")] == [
        "b8",
        "b11",
        "c0",
        "c_2",
        "d11",
        "e0",
    ]


@pytest.mark.parametrize("name", ["", "w", 7])
def test_a_name_generator_must_give_a_free_name(name, monkeypatch):
    monkeypatch.setattr(biases, "_name_generator", None)
    ortquant_fixes.set_name_generator(lambda _name, _taken: name)
    with refuses(f"^The name generator gave {name!r} for a copy of 'b'"):
        probing.static(rows("h = Gemm(x, w, b)  y = Gemm(h, w, b)", w=(4, 4), b=(4,)))


def stored(model, element_type, rank):
    return sum(tensor.data_type == element_type and len(tensor.dims) == rank for tensor in model.graph.initializer)


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        ("h = Gemm(x, w, b)  i = Gemm(x, w, b)  y = Sub(h, x)", 1),
        ("h = Gemm(x, w, b)  i = Gemm(x, v, b)  y = Sub(h, i)", 2),
        ("h = Gemm(x, w, b)  y = Gemm(h, w, b)", 2),
        ("h = Gemm(x, w, b)  y = Sub(h, b)", 1),
    ],
    ids=["same-scales", "other-weight", "other-input", "also-read-as-float"],
)
def test_the_operator_format_has_one_bias_for_each_pair_of_scales(body, copies):
    source = rows(body, w=(4, 4), v=(4, 4), b=(4,))
    assert_close(source, result := probing.operators(source))
    assert stored(result, TensorProto.INT32, 1) == copies


@pytest.mark.parametrize("quantize", [probing.static, probing.operators], ids=["qdq", "operators"])
@pytest.mark.parametrize(
    ("second", "per_channel", "copies"),
    [("Gemm(h, w, a)", True, 1), ("Gemm<transB = 1>(h, w, a)", False, 1), ("Gemm<transB = 1>(h, w, a)", True, 2)],
)
def test_a_tied_weight_is_copied_only_for_another_axis(quantize, second, per_channel, copies):
    source = rows(f"h = Gemm(x, w, b)  y = {second}", w=(4, 4), a=(4,), b=(4,))
    result = quantize(source, per_channel=per_channel, reduce_range=True, weight_type=QuantType.QInt8)
    assert_close(source, result)
    assert stored(result, TensorProto.INT8, 2) == copies


def test_only_the_channel_whose_bias_saturates_gets_a_wider_scale():
    weight = np.random.default_rng(0).standard_normal((4, 4)).astype("f") * np.float32([1, 1e-9, 1, 1])
    options = {"per_channel": True, "weight_type": QuantType.QInt8, "reduce_range": True}

    def tensors(bias):
        source = rows("y = Gemm(x, w, b)", w=weight, b=np.float32([1, bias, 1, 1]))
        assert_close(source, result := probing.operators(source, **options))
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in result.graph.initializer}

    widened, plain = tensors(-3), tensors(0)
    assert (widened["w_scale"] > plain["w_scale"]).tolist() == [False, True, False, False]
    assert np.abs(widened["w_quantized"] * widened["w_scale"] - weight).max(0)[1] <= widened["w_scale"][1]


@pytest.mark.parametrize(
    ("quantize", "body", "shapes", "reason"),
    [
        (
            probing.dynamic,
            "y = MatMul(x, w)",
            {"w": (2, 4, 4)},
            "the kernel takes channels only in a matrix on the right",
        ),
        (probing.operators, "y = MatMul(w, x)", {"w": (4, 4)}, None),
        (probing.dynamic, "y = MatMul(x, w)", {"w": (2, 4, 1)}, None),
        (
            probing.static,
            "y = Gemm(x, w, b)",
            {"w": (4, 4), "b": (4, 1)},
            "the bias does not have one value per channel of the weight",
        ),
        (probing.static, "y = Gemm(x, w, b)", {"w": (4, 1), "b": (1, 1)}, None),
        (probing.static, "y = Gemm(x, w, b)", {"w": (4, 4), "b": (4,)}, None),
    ],
)
def test_a_weight_that_cannot_have_channels_is_named(quantize, body, shapes, reason):
    source = rows(body, **shapes)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    source = onnx.shape_inference.infer_shapes(source)
    with warns(rf"^Quantized per tensor, not per channel, as {reason}: weight 'w'\.$") if reason else no_warning():
        assert_close(source, quantize(source, per_channel=True, reduce_range=True))


@pytest.mark.parametrize(
    ("op_type", "asked", "slots"),
    [
        ("LSTM", request(Mode.DYNAMIC), (1, 2)),
        ("Add", request(Mode.DYNAMIC), ()),
        ("Conv", request(Mode.CALIBRATION, per_channel=True), ()),
        ("Add", request(per_channel=True), ()),
        ("Conv", request(), ()),
        ("Conv", request(per_channel=True), (1,)),
        ("Conv", request(Mode.OPERATORS), (2,)),
        ("Gemm", request(Mode.OPERATORS, weight_type=TensorProto.INT8), (1, 2)),
    ],
)
def test_which_inputs_must_be_initializers(op_type, asked, slots):
    assert stored_weights._weight_slots(helper.make_node(op_type, [], []), asked) == slots


def test_a_weight_is_followed_through_casts_and_its_source_goes_unless_it_is_read():
    values = np.random.default_rng(0).standard_normal((4, 4))
    chain = "a = Cast<to = 10>(wide)  b = Identity(a)  w = Cast<to = 1>(b)  h = MatMul(x, w)"
    plain = probing.dynamic(rows("y = MatMul(x, w)", w=values.astype("f2").astype("f")))
    result = probing.dynamic(rows(chain.replace("h =", "y ="), wide=values))
    assert result.graph.initializer == plain.graph.initializer and op_types(result) == op_types(plain)
    source = rows(f"{chain}  k = Cast<to = 1>(a)  y = Sub(h, k)", wide=values)
    assert_close(source, result := probing.dynamic(source))
    assert "MatMulInteger" in op_types(result) and "Identity" not in op_types(result)


def test_a_weight_that_other_nodes_compute_is_named():
    with warns(r"as other nodes compute the weight \(quant_pre_process folds them\): MatMul node that gives 'y'"):
        probing.dynamic(
            rows("w = Cast<to = 1>(i)  h = MatMul(x, v)  y = MatMul(h, w)", i=np.eye(4, dtype="i4"), v=(4, 4))
        )


def test_float16_is_widened_once_around_a_run_of_integer_nodes():
    half = (np.eye(4) + 0.25).astype("f2")
    source = rows("a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(x, w)  y = Add(b, c)", "float16", w=half)
    assert_close(source, result := probing.operators(source))
    assert op_types(result) == [
        "Cast",
        "QuantizeLinear",
        *["QLinearMatMul"] * 3,
        "QLinearAdd",
        "DequantizeLinear",
        "Cast",
    ]


@pytest.mark.parametrize("opset", [18, 19])
def test_a_float16_layer_is_widened_at_any_opset_and_a_table_only_below_19(opset):
    half = (np.eye(4) + 0.25).astype("f2")
    layer, table = (
        probing.model(f"g (float16[4, 4] x) => (float16[4, 4] y) {{ {body} }}", opset, 9, w=half, i=np.arange(4))
        for body in ("y = MatMul(x, w)", "t = Gather(w, i)  y = Add(x, t)")
    )
    assert_close(layer, result := probing.dynamic(layer))
    assert "MatMulInteger" in op_types(result)
    assert_close(table, result := probing.dynamic(table))
    (scale,) = (tensor for tensor in result.graph.initializer if tensor.name.endswith("_scale"))
    assert numpy_helper.to_array(scale).dtype == ("f2" if opset == 19 else "f4")


@pytest.mark.parametrize(
    ("dtype", "scale", "expected"),
    [
        ("f4", 1e-9, 1e-9),
        ("f2", 2.0**-14, "upstream's"),
        ("f2", 2.0**-15, 2.0**-15),
        ("f2", 1e-9, 2.0**-24),
        ("f2", 256, "upstream's"),
        ("f2", 257, 257),
    ],
)
def test_only_a_float16_scale_near_the_limits_is_computed_in_float32(dtype, scale, expected):
    def compute(low, high, extra, *, option):
        assert (low.dtype, low, high, extra, option) == (high.dtype, -1, 2, 3, 4)
        return [7, scale if high.dtype == np.float32 else "upstream's"]

    found = float16._float16_scale(compute, np.array(-1, dtype), np.array(2, dtype), 3, option=4)
    assert found == [7, expected] and getattr(found[1], "dtype", dtype) == dtype


AXIS = {"TensorQuantOverrides": {"w": [{"axis": 0}]}}


@pytest.mark.parametrize(
    ("body", "kind", "opset", "asked", "needed"),
    [
        ("y = MatMul(x, w)", "float", 9, request(Mode.DYNAMIC), 11),
        ("y = MatMul(x, w)", "float", 10, request(), 10),
        ("y = MatMul(x, w)", "float", 11, request(Mode.OPERATORS, per_channel=True), 11),
        *(
            (f"y = {op}(x, w)", "float", 11, request(per_channel=True), 13)
            for op in ("MatMul", "Gemm", "Conv", "ConvTranspose")
        ),
        ("y = MatMul(x, w)", "float", 14, request(per_channel=True), 14),
        ("y = MatMul(x, b)", "float", 11, request(per_channel=True), 11),
        ("y = Add(x, w)", "float", 11, request(per_channel=True), 11),
        ("y = Add(x, w)", "float", 11, request(extra=AXIS), 13),
        ("y = Add(x, x)", "float16", 18, request(), 19),
        ("y = Add(x, x)", "float16", 20, request(), 20),
        ("y = Add(x, x)", "float16", 18, request(extra={"UseQDQContribOps": True}), 18),
        ("y = Transpose(x)", "float16", 18, request(), 18),
        ("y = Transpose(x)", "float16", 18, request(extra={"ForceQuantizeNoInputCheck": True}), 19),
        ("y = Transpose(x)", "float16", 18, request(extra=AXIS), 19),
    ],
)
def test_the_opset_that_the_quantized_nodes_need(body, kind, opset, asked, needed):
    assert form._needed_opset(rows(body, kind, w=(4, 4), b=(4,)), asked, opset) == needed


def test_a_failed_upgrade_is_a_warning_only_where_per_tensor_scales_will_do(monkeypatch):
    def fail(_model, version):
        raise ortquant_fixes.OrtQuantError(f"Cannot reach {version}.")

    monkeypatch.setattr(form, "upgraded", fail)
    with warns("^Cannot reach 13"):
        assert form._upgrade_opset(rows("y = MatMul(x, w)", opset=10, w=(4, 4)), request(per_channel=True)) is False
    for kind, opset in (("float", 9), ("float16", 17)):
        with refuses("^Cannot reach"):
            form._upgrade_opset(rows("y = MatMul(x, w)", kind, opset, w=(4, 4)), request(per_channel=True))


@pytest.mark.parametrize("mode", ["dynamic", "static"])
def test_a_layer_after_an_operator_that_onnx_does_not_know_is_quantized(mode):
    text = "g (float[1, 2, 4] x) => (float[1, 2, 4] y) { a = com.microsoft.Gelu(x)  c = Conv(a, k)  y = Tanh(c) }"
    source = probing.model(text, k=(2, 2, 1))
    assert_close(source, result := getattr(probing, mode)(source))
    assert stored(result, TensorProto.FLOAT, 3) == 0


def test_a_run_that_quantized_nothing_says_what_it_looked_for():
    with warns(
        r"^Nothing was quantized: the operator types asked for are 'MatMul', and the model has 'Neg', 'Tanh'\.$"
    ):
        probing.dynamic(rows("t = Tanh(x)  y = Neg(t)"), op_types_to_quantize=["MatMul"])


def test_an_invalid_result_is_not_written(monkeypatch):
    monkeypatch.setattr(
        verify, "new_fault", lambda before, after: "Broken." if len(after.graph.node) > len(before.graph.node) else None
    )
    with refuses(r"^Quantization made the model invalid, so nothing was written: Broken\. Leave that node out"):
        probing.dynamic(dense())


@pytest.mark.parametrize("given", [{"rmin": -9, "rmax": 9}, {"scale": 0.1, "zero_point": 0}, {"rmin": -9}], ids=str)
def test_a_mask_is_quantized_only_under_a_whole_override(given):
    source = rows("t = Add(x, mask)  y = MatMul(x, w)", mask=np.float32([0, 0, 0, -3e38]), w=(4, 4))
    entry = {key: np.array(value, "i1" if key == "zero_point" else "f") for key, value in given.items()}
    options = {"TensorQuantOverrides": {"mask": [entry], "t": [entry]}}
    with no_warning() if len(given) == 2 else warns(r"as a mask is: Add node that gives 't' \(tensor 'mask'\)"):
        probing.static(source, extra_options=options)


def test_marks_come_off_the_names_in_upstreams_records():
    class QDQRecord:
        def __init__(self, name):
            self.name, self.nothing = name, None

    node = helper.make_node("Neg", ["a"], ["b"], "n")
    found = name_clashes._mapped({"k": [("a", 1), {"b"}, node, QDQRecord("c"), QuantType.QInt8]}, str.upper)
    assert found["K"][:3] == [("A", 1), {"B"}, helper.make_node("Neg", ["A"], ["B"], "N")] and found["K"][3].name == "C"


def test_a_mark_is_one_that_no_name_contains():
    model = dense()
    model.graph.node[0].name, model.graph.input[0].name = "a<0|", "<1|t>"
    assert name_clashes._unused_marks(model.graph) == ("<2|t>", "<2|n>")


def test_a_generated_node_name_yields_to_the_users():
    model = dense()
    model.graph.node[1].name = "second_quant"
    result = probing.operators(model)
    names = {node.op_type: node.name for node in walk.nodes(result.graph)}
    assert (names["Tanh"], names["QLinearMatMul"], names["QGemm"]) == ("second_quant", "second_quant_1", "first_quant")


def with_float_bias(source, kind=QuantType.QUInt8, **extra):
    extra |= {"QuantizeBias": False, "UseQDQContribOps": kind is QuantType.QUInt16 and release_is("<1.21")}
    return probing.static(source, activation_type=kind, weight_type=kind, extra_options=extra)


@pytest.mark.parametrize("pair_on_weight", [False, True])
@pytest.mark.parametrize(
    ("body", "shape", "weight_shape"),
    [
        ("y = Conv(x, w, b)", "1, 2, 3", (2, 2, 1)),
        ("c = Conv(x, w, b)  y = Relu(c)", "1, 2, 3, 3", (2, 2, 1, 1)),
        ("y = ConvTranspose(x, w, b)", "1, 2, 3, 3", (2, 2, 1, 1)),
        ("y = Gemm<beta = 0.5>(x, w, b)", "3, 2", (2, 2)),
    ],
)
def test_a_float_bias_survives_the_sessions_own_rounding(body, shape, weight_shape, pair_on_weight):
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ {body} }}"
    source = probing.model(text, w=np.full(weight_shape, 1e-9, "f"), b=np.array([3, 2], "f"))
    result = with_float_bias(source, AddQDQPairToWeight=pair_on_weight)
    assert_close(source, result, optimize=True)
    assert "beta" in body or {tensor.name for tensor in result.graph.initializer} <= walk.read_names(result.graph)


@pytest.mark.skipif(release_is("<1.21"), reason="earlier sessions leave a float bias alone")
def test_a_float16_bias_survives_scales_whose_product_underflows():
    numbers = {"w": np.eye(4, dtype="f2").reshape(4, 4, 1), "b": np.array([3, 2, 1, 4], "f2")}
    source = probing.model("g (float16[1, 4, 4] x) => (float16[1, 4, 4] y) { y = Conv(x, w, b) }", 21, 10, **numbers)
    assert_close(source, with_float_bias(source, QuantType.QUInt16), optimize=True)


def test_a_float_bias_that_fits_stays_in_its_layer():
    source = rows("y = Gemm(x, w, b)", w=(4, 4), b=(4,))
    assert_parity(lambda: onnx.GraphProto(node=with_float_bias(source).graph.node))


def test_types_are_not_added_for_nodes_that_only_follow_their_input():
    source = rows("g = com.microsoft.Gelu(x)  r = Relu(g)  y = Neg(r)")
    with warns("Nothing was quantized"):
        assert_parity(lambda: probing.static(source))


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
@pytest.mark.parametrize("bias_shape", [(), (1,), (1, 4), (4,)])
@pytest.mark.parametrize("quantize_bias", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("quantize", [probing.static, probing.operators])
def test_a_bias_of_any_shape_goes_beside_scales_per_channel(bias_shape, quantize_bias, weight_type, quantize):
    source = rows("y = Gemm(x, w, b)", w=(4, 4), b=np.full(bias_shape, 2, "f"))
    options = {"activation_type": QuantType.QUInt8, "weight_type": weight_type, "reduce_range": True}
    result = quantize(source, per_channel=True, extra_options={"QuantizeBias": quantize_bias}, **options)
    assert_close(source, result, optimize=True)
    if quantize_bias and not (bias_shape == (4,) and release_is("<1.20")):
        assert [list(tensor.dims) for tensor in result.graph.initializer if tensor.name == "w_scale"] == [[4]]


@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_row_bias_that_stays_float_costs_no_scales_per_channel(weight_type):
    options = {
        "activation_type": QuantType.QUInt8,
        "weight_type": weight_type,
        "extra_options": {"QuantizeBias": False},
    }
    result = probing.static(rows("y = Gemm(x, w, b)", w=(4, 4), b=(1, 4)), per_channel=True, **options)
    assert [list(tensor.dims) for tensor in result.graph.initializer if tensor.name == "w_scale"] == [[4]]


@pytest.mark.skipif(release_is("<1.27"), reason="needs BlockSize")
@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_a_third_input_that_is_no_bias_goes_beside_blocks():
    text = "g (float[4, 4] x) => (float[4, 4] y) { y = Sum(x, w, x) }"
    source = probing.model(text, 21, 10, w=(4, 4))
    assert_close(source, probing.static(source, op_types_to_quantize=["Sum"], extra_options={"BlockSize": 4}))


def test_a_row_bias_that_upstream_takes_keeps_its_bytes():
    source = rows("y = Gemm(x, w, b)", w=(4, 4), b=(1, 4))
    assert_parity(lambda: onnx.GraphProto(node=probing.operators(source, per_channel=True).graph.node))


@pytest.mark.parametrize(
    ("body", "quantize"), [("y = Pad(x, pads, value)", probing.operators), ("y, i = TopK(x, four)", probing.static)]
)
def test_a_float16_node_that_only_follows_its_input_keeps_upstreams_bytes(body, quantize):
    if "TopK" not in static_op_types() and "TopK" in body:
        pytest.skip("this release does not quantize TopK")
    numbers = {"pads": np.zeros(4, np.int64), "value": np.array(1, "f2"), "four": np.array([4], np.int64)}
    source = rows(body, "float16", **numbers)
    with warns("Nothing was quantized"):
        assert_parity(lambda: quantize(source))


@pytest.mark.skipif(release_is("<1.24") and onnx.__version__ >= "1.19", reason="cannot write float8 with this onnx")
@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_float8_converts_the_nodes_of_an_old_opset():
    source = rows("h = MatMul(x, w)  u = Unsqueeze<axes = [0]>(h)  y = Squeeze<axes = [0]>(u)", opset=11, w=(4, 4))
    assert_close(source, probing.float8(source), 0.15)
