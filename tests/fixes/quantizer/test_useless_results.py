"""A result that is sound but large or slow keeps upstream's bytes, and gets one warning that names the next step."""

from support import assert_parity, needs_quantizer, warns

from ortquant_fixes.fixes import probing

pytestmark = needs_quantizer


def recurrent(op_type, gates):
    text = f"""g (float[2, 1, 64] x) => (float[2, 1, 1, 4] y) {{
        h = {op_type}<hidden_size = 64>(x, w, r)  y = MatMul(h, v) }}"""
    return probing.model(text, w=(1, gates * 64, 64), r=(1, gates * 64, 64), v=(64, 4))


def test_a_gru_that_holds_most_weights_is_named():
    with warns("GRU") as caught:
        assert_parity(lambda: probing.dynamic(recurrent("GRU", 3)))
    assert len([each for each in caught if "GRU" in str(each.message)]) == 1


def test_conv_integer_keeps_its_bytes_and_is_said_to_be_slow():
    source = probing.model("g (float[2, 4, 3] x) => (float[2, 4, 1] y) { y = Conv(x, w) }", w=(4, 4, 3))
    with warns("ConvInteger nodes can be several times slower.*quantize_static"):
        assert_parity(lambda: probing.dynamic(source))
