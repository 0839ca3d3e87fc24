"""Tests of the fixes in `fixes/quantizer/diagnostics.py`."""

import numpy as np
import onnx
import pytest
from fix_support import ignores_warnings, rows, rows_of_width, unchecked, warnings_of
from onnxruntime.quantization import QuantFormat, QuantType
from support import assert_parity, dense, every_mode, needs_quantizer, no_warning, refuses, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import verify
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


@pytest.mark.parametrize(
    ("body", "shape", "advice"),
    [
        ("y = ConvTranspose(h, w)", (32, 32, 3), "ConvTranspose is quantized only by quantize_static, so use that"),
        ("y = Sub(h, w)", (3, 32, 32), "Sub reads them and is not quantized; try quant_pre_process"),
        ("y = MatMul(w, h)", (3, 32, 32), "MatMul cannot quantize them in this form; quant_pre_process may fold it"),
        ("y = Sub(h, w)", (1, 32, 32), None),
    ],
    ids=["other-mode", "no-layer", "on-the-left", "only-half"],
)
def test_weights_that_stay_float_are_reported_from_a_half_on(body, shape, advice):
    source = probing.model(
        f"g (float[1, 32, 32] x) => (float[A, B, C] y) {{ h = MatMul(x, v)  {body} }}", v=(32, 32), w=shape
    )
    with (
        warns(f"^75% of the weights stay float, and take up \\d+% of the result: {advice}") if advice else no_warning()
    ):
        probing.dynamic(source)


@pytest.mark.parametrize(("rows_left", "share"), [(28, None), (36, "53%")])
@pytest.mark.parametrize("held_in", ["initializer", "node"])
def test_float_weights_are_reported_when_they_are_more_than_half(rows_left, share, held_in):
    source = rows_of_width(
        'h = MatMul(x, w)  y = Einsum<equation = "ij,kj->ik">(h, left)', width=32, w=(32, 32), left=(rows_left, 32)
    )
    if held_in == "node":
        node = onnx.helper.make_node("Constant", [], ["left"], value=source.graph.initializer.pop())
        source.graph.node.insert(0, node)
    message = warnings_of(lambda: probing.dynamic(source))
    assert message.partition(" of the weights stay float")[0] == (share or "")
    assert ("Einsum reads them and is not quantized; try quant_pre_process" in message) == bool(share)


def test_weights_that_are_quantized_at_load_time_are_not_reported():
    source = rows_of_width("y = MatMul(x, w)", width=32, w=(32, 32))
    assert warnings_of(lambda: probing.static(source, extra_options={"AddQDQPairToWeight": True})) == ""


def test_float8_refuses_reduce_range():
    with refuses("weight_type cannot be float8e4m3fn: reduce_range is for integer types"):
        probing.float8(rows_of_width("y = MatMul(x, w)", 19, w=(4, 4)), reduce_range=True)


class UnreadSamples:
    def __iter__(self):
        return self

    def __next__(self):
        pytest.fail("calibration began")


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt16}, "activation_type"),
        ({"quant_format": QuantFormat.QOperator, "weight_type": QuantType.QInt16}, "weight_type"),
        ({"activation_type": QuantType.QInt8, "weight_type": QuantType.QUInt8}, "weight_type"),
        ({"weight_type": QuantType.QFLOAT8E4M3FN}, "weight_type"),
    ]
    if release_is(">=1.18")
    else [],
)
def test_a_type_that_the_mode_cannot_take_is_refused_before_calibration(options, argument):
    with refuses(f"^{argument} cannot be"):
        probing.static(dense(), UnreadSamples(), **options)


def test_dynamic_quantization_refuses_wide_weights():
    with refuses("weight_type cannot be int16.*quantize_static"):
        probing.dynamic(dense(), weight_type=QuantType.QInt16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op_types_to_quantize": ["Matmul", "Gemm", "MatMul"]}, "'Matmul' .did you mean 'MatMul'"),
        ({"nodes_to_exclude": ["secnd"]}, "'secnd' .did you mean 'second'"),
        ({"extra_options": {"WeightSymetric": True}}, "did you mean 'WeightSymmetric'"),
        ({"op_types_to_quantize": ["Conv"]}, "Nothing was quantized"),
    ],
)
@every_mode
def test_slips_in_options_are_reported(quantize, options, message):
    with warns(message):
        quantize(dense(), **options)


def test_a_warning_points_at_the_callers_line():
    with warns("Matmul") as caught:
        probing.dynamic(dense(), op_types_to_quantize=["Matmul", "Gemm", "MatMul"])
    assert [each.filename for each in caught if "Matmul" in str(each.message)] == [__file__]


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


@unchecked
def test_weights_that_a_fix_stored_in_int8_do_not_count_as_float():
    weight = np.random.default_rng(0).standard_normal((32, 32, 3), "f")
    weight[0] *= 40
    text = "g (float[1, 32, 8] x) => (float[1, 4, 9] y) { c = Conv(x, w)  y = ConvTranspose(c, v) }"
    with warns("wipe out") as caught:
        probing.dynamic(probing.model(text, w=weight, v=(32, 4, 4)))
    assert not any("stay float" in str(each.message) for each in caught)


@unchecked
def test_a_bfloat16_table_is_named():
    text = "g (int64[N] ids) => (float[N, 8] y) { e = Gather(table, ids)  f = Cast<to = 1>(e)  y = MatMul(f, w) }"
    source = probing.model(text, w=(8, 8))
    table = onnx.TensorProto(name="table", data_type=onnx.TensorProto.BFLOAT16, dims=[1000, 8], raw_data=bytes(16000))
    source.graph.initializer.append(table)
    with warns(r"take up 9\d% of the result: 'table' is bfloat16"):
        probing.dynamic(source)


@unchecked
@pytest.mark.parametrize(
    ("nodes", "is_preprocessed"),
    [
        ("q = QuantizeLinear(w, step)  d = DequantizeLinear(q, step)  h = MatMul(x, d)", False),
        ('h = Einsum<equation = "ab,bc->ac">(x, w)', True),
    ],
    ids=["quantized", "preprocessed"],
)
def test_preprocessing_is_not_advised_where_it_cannot_help(nodes, is_preprocessed):
    text = f"g (float[2, 32] x) => (float[2, 4] y) <float step = {{0.1}}> {{ {nodes}  y = MatMul(h, v) }}"
    source = probing.model(text, w=(32, 32), v=(32, 4))
    with warns("float") as caught:
        probing.dynamic(probing.preprocessed(source) if is_preprocessed else source)
    assert not any("quant_pre_process" in str(each.message) for each in caught)


@unchecked
def test_an_option_that_optimum_always_passes_is_not_called_unknown():
    with no_warning():
        probing.dynamic(dense(), extra_options={"ForceSymmetric": False})


@unchecked
def test_a_stored_table_is_named_if_it_makes_the_file_grow():
    text = "g (float[1, 256] x) => (float[1, 256] y) { table = Mul(rows, columns)  y = MatMul(x, table) }"
    source = probing.model(text, rows=(256, 1), columns=(1, 256))
    with warns(r"larger, at 1\d\d\.\d times the size.*'table'"):
        probing.preprocessed(source)
    with no_warning():
        probing.preprocessed(source, skip_optimization=True)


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
