"""Tests of the fixes in `fixes/quantizer/form.py`."""

import numpy as np
import onnx
import pytest
from fix_support import ROWS, ignores_warnings, quantized_count, request_for, rows, rows_of_width, stored, unchecked
from onnx import TensorProto, helper
from onnxruntime.quantization import QuantType
from support import (
    assert_close,
    assert_parity,
    dense,
    every_mode,
    needs_matching_onnx,
    needs_quantizer,
    op_types,
    refuses,
    static_modes,
    warns,
)

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.request import Mode, NameList, Request, static_op_types
from ortquant_fixes.fixes.quantizer import form
from ortquant_fixes.graph import opsets
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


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
    source = rows_of_width(
        "a = MatMul(x, w)  b = Conv(a, w)  c = Gemm(b, w)  d = MatMul(c, w)  e = Relu(d)  y = LSTM(e, w, w)"
    )
    wanted = {"MatMul", "Conv", "Gemm", "Relu"} | ({"LSTM"} if mode is Mode.DYNAMIC else set())
    assert form._tensors_needing_types(source, Request(mode, NameList(wanted), extra=extra)) == set(needed.split())


def test_added_types_leave_the_known_annotations_as_they_are():
    source = rows_of_width("n = Neg(x)  g = com.microsoft.Gelu(n)  h = MatMul(g, w)  y = Tanh(h)", w=(4, 4))
    source = onnx.shape_inference.infer_shapes(source)
    before = source.graph.value_info[0].SerializeToString()
    result = probing.static(source)
    assert before in [value.SerializeToString() for value in result.graph.value_info]
    assert_close(source, result)


@pytest.mark.parametrize("attribute", ["", "<axis = 0>", "<axis = -1>"])
def test_hardmax_is_flattened_where_the_converter_has_not_done_it(attribute):
    text = f"g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ n = Neg(x)  y = Hardmax{attribute}(n) }}"
    source, result = probing.model(text, 12), probing.model(text, 13)
    result.graph.node[1].name = "pick"
    opsets._keep_hardmax_flattening(result)
    assert_close(source, result, 0)
    assert [node.name for node in result.graph.node if node.op_type == "Hardmax"] == ["pick"]
    assert len(result.graph.node) == (2 if "-1" in attribute else 5)


@unchecked
@static_modes
@pytest.mark.skipif(release_is("<1.23"), reason="these releases do not run opset 23")
@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_opset_23(quantize):
    source = probing.model("g (float[2, 8] x) => (float[2, 8] y) { y = MatMul(x, w) }", 23, 10, w=(8, 8))
    assert_close(source, result := quantize(source, reduce_range=True), optimize=True)
    assert "QuantizeLinear" in op_types(result)


@needs_matching_onnx
@pytest.mark.skipif(not hasattr(QuantType, "QInt4"), reason="this release has no int4")
def test_int4_weights_raise_an_old_ir_version():
    source = dense(8)
    result = probing.static(source, weight_type=QuantType.QInt4)
    assert TensorProto.INT4 in {tensor.data_type for tensor in result.graph.initializer}
    assert_close(source, result, tolerance=0.3)


@every_mode
def test_the_default_domain_imported_twice(quantize):
    source = dense()
    source.opset_import.append(source.opset_import[0])
    assert_close(dense(), quantize(source))


@every_mode
def test_another_domain_changes_no_byte(quantize):
    source = dense()
    source.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    assert_parity(lambda: quantize(source))


@every_mode
@pytest.mark.parametrize("opset", [7, 9, 11])
def test_old_opsets_per_channel(quantize, opset):
    bounds = "" if opset > 10 else "<min = -1.0, max = 1.0>"
    source = probing.model(ROWS + f"{{ h = MatMul(x, w)  y = Clip{bounds}(h) }}", opset, w=(4, 4))
    assert_close(source, result := quantize(source, per_channel=True, reduce_range=True))
    assert any(list(tensor.dims) == [4] and tensor.name == "w_scale" for tensor in result.graph.initializer)


@every_mode
def test_unsorted_nodes_with_one_name(quantize):
    source = dense()
    nodes = [helper.make_node(node.op_type, node.input, node.output, "same") for node in source.graph.node]
    del source.graph.node[:]
    source.graph.node.extend(reversed(nodes))
    assert_close(dense(), result := quantize(source))
    assert quantized_count(result) == 2


AXIS = {"TensorQuantOverrides": {"w": [{"axis": 0}]}}


@pytest.mark.parametrize(
    ("body", "kind", "opset", "asked", "needed"),
    [
        ("y = MatMul(x, w)", "float", 9, request_for(Mode.DYNAMIC), 11),
        ("y = MatMul(x, w)", "float", 10, request_for(), 10),
        ("y = MatMul(x, w)", "float", 11, request_for(Mode.OPERATORS, per_channel=True), 11),
        *(
            (f"y = {op}(x, w)", "float", 11, request_for(per_channel=True), 13)
            for op in ("MatMul", "Gemm", "Conv", "ConvTranspose")
        ),
        ("y = MatMul(x, w)", "float", 14, request_for(per_channel=True), 14),
        ("y = MatMul(x, b)", "float", 11, request_for(per_channel=True), 11),
        ("y = Add(x, w)", "float", 11, request_for(per_channel=True), 11),
        ("y = Add(x, w)", "float", 11, request_for(extra=AXIS), 13),
        ("y = Add(x, x)", "float16", 18, request_for(), 19),
        ("y = Add(x, x)", "float16", 20, request_for(), 20),
        ("y = Add(x, x)", "float16", 18, request_for(extra={"UseQDQContribOps": True}), 18),
        ("y = Transpose(x)", "float16", 18, request_for(), 18),
        ("y = Transpose(x)", "float16", 18, request_for(extra={"ForceQuantizeNoInputCheck": True}), 19),
        ("y = Transpose(x)", "float16", 18, request_for(extra=AXIS), 19),
    ],
)
def test_the_opset_that_the_quantized_nodes_need(body, kind, opset, asked, needed):
    assert form._needed_opset(rows(body, kind, w=(4, 4), b=(4,)), asked, opset) == needed


def test_a_failed_upgrade_is_a_warning_only_where_per_tensor_scales_will_do(monkeypatch):
    def fail(_model, version):
        raise ortquant_fixes.OrtQuantError(f"Cannot reach {version}.")

    monkeypatch.setattr(form, "upgraded", fail)
    with warns("^Cannot reach 13"):
        assert form._upgrade_opset(rows("y = MatMul(x, w)", opset=10, w=(4, 4)), request_for(per_channel=True)) is False
    for kind, opset in (("float", 9), ("float16", 17)):
        with refuses("^Cannot reach"):
            form._upgrade_opset(rows("y = MatMul(x, w)", kind, opset, w=(4, 4)), request_for(per_channel=True))


@pytest.mark.parametrize("mode", ["dynamic", "static"])
def test_a_layer_after_an_operator_that_onnx_does_not_know_is_quantized(mode):
    text = "g (float[1, 2, 4] x) => (float[1, 2, 4] y) { a = com.microsoft.Gelu(x)  c = Conv(a, k)  y = Tanh(c) }"
    source = probing.model(text, k=(2, 2, 1))
    assert_close(source, result := getattr(probing, mode)(source))
    assert stored(result, TensorProto.FLOAT, 3) == 0


def test_types_are_not_added_for_nodes_that_only_follow_their_input():
    source = rows("g = com.microsoft.Gelu(x)  r = Relu(g)  y = Neg(r)")
    with warns("Nothing was quantized"):
        assert_parity(lambda: probing.static(source))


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
