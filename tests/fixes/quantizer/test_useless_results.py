"""A result that is valid but of no use keeps upstream's bytes, and gets one warning that names the next step."""

import warnings

import numpy as np
import pytest
from onnx import TensorProto
from onnxruntime.quantization import QuantType
from support import assert_parity, needs_quantizer, no_warning, static_modes, warns

from ortquant_fixes.fixes import probing

pytestmark = needs_quantizer


def recurrent(op_type, gates):
    text = f"""g (float[2, 1, 64] x) => (float[2, 1, 1, 4] y) {{
        h = {op_type}<hidden_size = 64>(x, w, r)  y = MatMul(h, v) }}"""
    return probing.model(text, w=(1, gates * 64, 64), r=(1, gates * 64, 64), v=(64, 4))


def joined(factor):
    text = """g (float[2, 4] x) => (float[2, 8] y) {
        scores = Sigmoid(x)  boxes = Mul(x, k)  y = Concat<axis = 1>(boxes, scores) }"""
    source = probing.model(text, k=np.float32([factor]))
    source.graph.node[2].name = "head"
    return source


def test_a_gru_that_holds_most_weights_is_named():
    with warns("GRU") as caught:
        assert_parity(lambda: probing.dynamic(recurrent("GRU", 3)))
    assert len([each for each in caught if "GRU" in str(each.message)]) == 1


def test_weights_in_a_subgraph_ask_for_the_option():
    text = """g (float[2, 128] x) => (float[2, 4] y) <bool c = {1}> { h = If(c) <
        then_branch = a () => (float[2, 128] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 128] t) { t = Neg(x) }>  y = MatMul(h, v) }"""
    with warns("EnableSubgraph"):
        assert_parity(lambda: probing.dynamic(probing.model(text, w=(128, 128), v=(128, 4))))


def test_an_lstm_warns_only_if_it_ignores_the_weight_type():
    with warns("LSTM ignores weight_type"):
        assert_parity(lambda: probing.dynamic(recurrent("LSTM", 4), weight_type=QuantType.QUInt8))
    with no_warning():
        probing.dynamic(recurrent("LSTM", 4), weight_type=QuantType.QInt8)


@static_modes
def test_uint8_weights_warn_only_if_they_become_int8_that_can_saturate(quantize):
    source = probing.model("g (float[2, 4, 3] x) => (float[2, 4, 1] y) { y = Conv(x, w) }", w=(4, 4, 3))
    options = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8, "per_channel": True}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        is_signed = TensorProto.INT8 in {tensor.data_type for tensor in quantize(source, **options).graph.initializer}
    assert is_signed or quantize is probing.static  # Recent releases keep uint8 in the QDQ format.
    with warns(r"weight_type is ignored.*reduce_range=True\): weight 'w'") if is_signed else no_warning():
        assert_parity(lambda: quantize(source, **options))
    for harmless in ({"reduce_range": True}, {"per_channel": False}, {"weight_type": QuantType.QInt8}):
        with no_warning():
            quantize(source, **options | harmless)


@static_modes
def test_a_concat_that_drowns_an_input_names_it_and_its_advice_works(quantize):
    with warns(r"'scores' keeps \d of the levels.*nodes_to_exclude=\['head'\]"):
        assert_parity(lambda: quantize(joined(300)))
    with no_warning():
        quantize(joined(300), nodes_to_exclude=["head"])


@static_modes
@pytest.mark.parametrize("factor", [1, 3])
def test_a_concat_of_like_ranges_is_quiet(quantize, factor):
    with no_warning():
        quantize(joined(factor))
