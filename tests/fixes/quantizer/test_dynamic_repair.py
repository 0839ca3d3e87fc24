"""A dynamic result is checked on made-up inputs, and repaired alike on every processor."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnxruntime.quantization import QuantType, quant_utils
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from support import assert_close, assert_parity, dense, needs_quantizer, no_warning, op_types, run, upstream, warns

from ortquant_fixes.accuracy import check, processors
from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.passes.row_scales import scale_rows

pytestmark = needs_quantizer
RANDOM = np.random.default_rng(0)
SIGNED = {"weight_type": QuantType.QInt8}
IDS = {"ids": RANDOM.integers(200, size=(1, 24), dtype="i8")}


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("f")


def with_outlier_channels():
    """As in a transformer, two channels are large and nearly constant, and the next weight ignores them."""
    weight, shift = normal(64, 64) / 8, np.float32([400, -300] + [0] * 62)
    weight[:2] = 0
    text = "g (int64[B, S] ids) => (float[B, S, 64] y) { e = Gather(table, ids)  h = Add(e, shift)  y = MatMul(h, w) }"
    return probing.model(text, table=(200, 64), shift=shift, w=weight)


def test_a_sound_result_keeps_its_bytes():
    with no_warning():
        assert_parity(lambda: probing.dynamic(dense(32), **SIGNED))


def test_outlier_channels_are_found_and_equalized_the_same_way_each_time():
    source = with_outlier_channels()
    with warns("On made-up inputs the result was ruined.*outlier channels equalized"):
        result, again = (probing.dynamic(source, **SIGNED) for _ in range(2))
    assert_close(source, result, 0.05, IDS, optimize=True)
    assert "MatMulInteger" in op_types(result) and result == again


def test_one_loud_token_gets_a_scale_of_its_own():
    text = """g (float[1, 8, 64] x) => (float[1, 8, 64] y) { m = Mul(x, loud)  h = MatMul(m, w)  y = Div(h, loud) }"""
    source = probing.model(text, loud=np.float32([3000] + [1] * 7)[:, None], w=normal(64, 64) / 8)
    with warns("a scale per row"):
        result = probing.dynamic(source, **SIGNED)
    assert_close(source, result, 0.05, optimize=True)
    assert "MatMulInteger" in op_types(result)


@pytest.mark.parametrize("opset", [11, 18])
def test_row_scales_keep_the_float_results(opset):
    text = "g (float[N, 4] x) => (float[N, 4] y) { h = Gemm<transB = 1>(x, w, b)  k = MatMul(x, w)  y = Add(h, k) }"
    source, changed = (probing.model(text, opset, w=(4, 4), b=(4,)) for _ in range(2))
    assert scale_rows(changed, lambda _: True) == 2 and op_types(changed).count("ReduceMax") == 1
    assert_close(source, changed, 1e-6, {"x": np.float32([[0, 0, 0, 0], [1, -2, 3, 1e4]])})


def saturating():
    """One low feature lifts the others near 255, and weights with a scale per channel fill their 8 bits."""
    weight = np.sign(normal(64, 64)) * (1 + normal(64, 64) / 20)
    weight[0] = 0
    text = "g (float[N, 64] x) => (float[N, 64] y) { t = Tanh(x)  h = Add(t, shift)  y = MatMul(h, w) }"
    return probing.model(text, w=weight, shift=np.float32([-8] + [0] * 63))


def test_weights_that_saturate_without_vnni_get_7_bits_on_every_processor():
    with warns("is repaired.*reduce_range=True"):
        result = probing.dynamic(saturating(), per_channel=True, **SIGNED)
    signed = [numpy_helper.to_array(t) for t in result.graph.initializer if t.data_type == TensorProto.INT8]
    assert max(np.abs(each).max() for each in signed) == 64


def test_asking_for_all_8_bits_gets_them_with_a_warning():
    source = saturating()
    with warns("With reduce_range=False the weights saturate"):
        assert_parity(lambda: probing.dynamic(source, reduce_range=False, **SIGNED))


@pytest.mark.parametrize("saturates", [True, False])
def test_another_processor_is_imitated_exactly(saturates):
    weight, x = RANDOM.integers(-127, 128, (34, 5)).astype("i1"), RANDOM.integers(100, 256, (2, 3, 34)).astype("u1")
    text = "g (uint8[2, 3, 34] x) => (int32[2, 3, 5] y) { y = MatMulInteger(x, w, a, b) }"
    source = probing.model(text, w=weight, a=np.array(0, "u1"), b=np.array(0, "i1"))
    pairs = (x[..., None].astype(int) * weight).reshape(2, 3, 17, 2, 5).sum(3)
    expected = (pairs.clip(-(2**15), 2**15 - 1) if saturates else pairs).sum(2)
    with weights.scratch() as store:
        store.bring_all_in(imitation := processors.as_on_processor(source, store, saturates))
    assert (run(imitation, {"x": x})[0] == expected).all()


def built_by_a_client(source, kind=ONNXQuantizer):
    unsigned, mode = QuantType.QUInt8, quant_utils.QuantizationMode.IntegerOps
    return kind(source, False, False, mode, False, unsigned, unsigned, None, [], [], ["MatMul", "Gather"], {})


def test_a_clients_quantizer_is_repaired_within_its_choices():
    source = with_outlier_channels()
    with warns("is repaired"):
        result = built_by_a_client(source).quantize_model()
    assert_close(source, result, 0.05, IDS, optimize=True)
    stored = {tensor.name: tensor for tensor in result.graph.initializer}
    assert stored["w_quantized"].data_type == TensorProto.UINT8 and not stored["w_scale"].dims


def test_a_model_that_the_client_edits_after_the_constructor_is_not_made_again():
    quantizer = built_by_a_client(with_outlier_channels())
    quantizer.model.model.doc_string = "edited"
    with no_warning():
        assert quantizer.quantize_model().doc_string == "edited"


def test_a_subclass_is_only_told():
    class Mine(ONNXQuantizer):
        __hash__ = None  # As in a dataclass.

        def quantize_model(self):
            return super().quantize_model()

    source = with_outlier_channels()  # Upstream 1.18 strips the weights from the model that it is given.
    with warns("ruined.*because a subclass or a patch controls"):
        assert_parity(lambda: built_by_a_client(copy_of(source), Mine).quantize_model())


def test_made_up_inputs_that_never_end_a_loop_cost_only_the_check(monkeypatch):
    monkeypatch.setattr(check, "_SECONDS_PER_RUN", 0.2)
    text = """g (float[2, 4] x) => (float[2, 4] y) <bool yes = {1}, int64 most = {9000000000000}> {
        h = MatMul(x, w)  y = Loop(most, yes, h) <
        body = b (int64 i, bool on, float[2, 4] a) => (bool again, float[2, 4] c) {
            again = Identity(on)  c = Neg(a) }> }"""
    with no_warning():
        assert_parity(lambda: probing.dynamic(probing.model(text, w=(4, 4))))


def test_a_model_that_takes_text_goes_through_unchecked():
    source = probing.model("g (string[4] s) => (float[4] y) { x = Cast<to = 1>(s)  y = MatMul(x, w) }", w=(4, 4))
    with no_warning():
        result = probing.dynamic(source)
    with upstream():
        assert result == probing.dynamic(source)
    onnx.checker.check_model(result)
