"""Tests of the fixes in `fixes/quantizer/stored_weights.py`."""

import numpy as np
import pytest
from fix_support import ROWS, ignores_warnings, request_for, rows, stored
from onnx import TensorProto, helper
from onnxruntime.quantization import QuantType
from support import assert_close, every_mode, needs_quantizer, op_types, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer import stored_weights

pytestmark = [needs_quantizer, ignores_warnings]


@every_mode
def test_a_weight_from_a_cast(quantize):
    source = probing.model(ROWS + "{ w = Cast<to = 1>(half)  y = MatMul(x, w) }", half=np.eye(4, dtype=np.float16))
    assert_close(source, result := quantize(source, per_channel=True))
    assert "w_quantized" in {tensor.name for tensor in result.graph.initializer}


def test_a_tied_lstm_weight():
    text = "g (float[2, 1, 4] x) => (float[2, 1, 1, 4] y) <int64[1] one = {1}> "
    text += "{ a = LSTM<hidden_size = 4>(x, w, w)  b = Squeeze(a, one)  y = LSTM<hidden_size = 4>(b, w, w) }"
    source = probing.model(text, w=(1, 16, 4))
    assert_close(source, result := probing.dynamic(source, per_channel=True, reduce_range=True), 0.15)
    assert op_types(result).count("DynamicQuantizeLSTM") == 2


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


@pytest.mark.parametrize(
    ("op_type", "asked", "slots"),
    [
        ("LSTM", request_for(Mode.DYNAMIC), (1, 2)),
        ("Add", request_for(Mode.DYNAMIC), ()),
        ("Conv", request_for(Mode.CALIBRATION, per_channel=True), ()),
        ("Add", request_for(per_channel=True), ()),
        ("Conv", request_for(), ()),
        ("Conv", request_for(per_channel=True), (1,)),
        ("Conv", request_for(Mode.OPERATORS), (2,)),
        ("Gemm", request_for(Mode.OPERATORS, weight_type=TensorProto.INT8), (1, 2)),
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
