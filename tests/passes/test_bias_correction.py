from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType
from support import needs_quantizer, op_types, refuses, run, warns

from ortquant_fixes.accuracy.check import without_repair
from ortquant_fixes.fixes import probing
from ortquant_fixes.passes import bias_correction
from ortquant_fixes.passes.bias_correction import WeightRounding, correct_bias

LAYERS = {
    "gemm": ("float[4, 16]", "y = Gemm(x, w, b)", (16, 6)),
    "transposed gemm": ("float[4, 16]", "y = Gemm<transB=1>(x, w)", (6, 16)),
    "matmul": ("float[2, 4, 16]", "z = MatMul(x, w)  y = Add(b, z)", (16, 6)),
    "conv": ("float[1, 4, 3, 3]", "y = Conv(x, w)", (6, 4, 3, 3)),
    "grouped conv": ("float[1, 4, 3]", "y = Conv<group=2>(x, w, b)", (6, 2, 3)),
}


def build(kind, body, shape):
    output = f"float[{', '.join('ABCD'[: kind.count(',') + 1])}]"
    model = probing.model(f"g ({kind} x) => ({output} y) {{ {body} }}", w=shape, b=(6,))
    model.graph.node[0].name = "layer"
    return model


def with_weight_of(quantized, model):
    """`model`, with the rounded weight that the quantizer really made."""
    (node,) = (node for node in quantized.graph.node if node.input[0] == "w_quantized")
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in quantized.graph.initializer}
    integers, scale, zero_point = (arrays[name].astype(np.float32) for name in node.input)
    axis = node.attribute[0].i if node.attribute else 0
    shape = [-1 if index == axis else 1 for index in range(integers.ndim)]
    rounded = (integers - zero_point.reshape(shape)) * scale.reshape(shape)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(rounded, "w"))
    return model


@needs_quantizer
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize(
    ("per_channel", "reduce_range", "weight_type"),
    [(True, True, "QInt8"), (False, False, "QInt8"), (False, True, "QUInt8"), (False, False, "QUInt8")],
)
def test_the_mean_error_of_onnxruntimes_rounding_is_cancelled(layer, per_channel, reduce_range, weight_type):
    model, options = build(*layer), {"per_channel": per_channel, "reduce_range": reduce_range}
    if not WeightRounding(per_channel, reduce_range, weight_type).is_predictable:
        pytest.skip("this release rounds such weights in its own way")
    noise = probing.samples(model, 1)[0]["x"]
    channels = np.arange(1, 17, dtype=np.float32) if len(layer[2]) == 2 else np.float32([5, 6, 7, 8])
    mean = np.zeros_like(noise) + channels.reshape(-1, *[1] * (len(layer[2]) - 2))
    samples = [{"x": mean + noise}, {"x": mean - noise}]
    assert correct_bias(model, "out.onnx", samples, weight_type=weight_type, **options) == 1
    corrected = onnx.load("out.onnx")
    assert op_types(corrected) == op_types(model)
    with without_repair():  # Full-range weights saturate on some processors.
        quantized = probing.static(
            corrected, samples, weight_type=QuantType[weight_type], activation_type=QuantType.QUInt8, **options
        )
    (wanted,), (got,) = run(model, {"x": mean}), run(with_weight_of(quantized, corrected), {"x": mean})
    (uncorrected,) = run(with_weight_of(quantized, model), {"x": mean})
    assert np.abs(got - wanted).max() < np.abs(uncorrected - wanted).max() / 100


@pytest.mark.parametrize(
    ("options", "count"),
    [({"op_types": ["Gemm"]}, 1), ({"op_types": ["Conv"]}, 0), ({"exclude": ["layer"]}, 0), ({"exclude": ["x"]}, 1)],
)
def test_layers_that_stay_float_are_not_corrected(options, count):
    model = build(*LAYERS["gemm"])
    assert correct_bias(model, "out.onnx", probing.samples(model), **options) == count
    assert (Path("out.onnx").read_bytes() != model.SerializeToString()) == count


def test_each_reader_of_a_weight_is_corrected_by_its_own_mean():
    model = build("float[4, 16]", "t = Neg(x)  p = Gemm(x, w)  q = Gemm(t, w)  y = Sub(p, q)", (16, 6))
    assert correct_bias(model, "out.onnx", [{"x": np.ones((4, 16), np.float32)}]) == 2
    first, second = map(onnx.numpy_helper.to_array, onnx.load("out.onnx").graph.initializer[-2:])
    assert first.any() and np.array_equal(first, -second)


def test_rows_of_zeros_before_a_norm_get_no_bias():
    model = build("float[4, 16]", "h = Gemm(x, w)  y = LpNormalization(h)", (16, 6))
    assert correct_bias(model, "out.onnx", probing.samples(model)) == 0


def test_a_matmul_gets_no_new_node():
    model = build("float[4, 16]", "y = MatMul(x, w)", (16, 6))
    assert correct_bias(model, "out.onnx", probing.samples(model)) == 0


@pytest.mark.parametrize("rows", [np.full((4, 16), np.nan, np.float32), np.zeros((0, 16), np.float32)])
def test_a_layer_without_a_mean_is_left_alone(rows):
    assert correct_bias(build("float[N, 16]", "y = Gemm(x, w, b)", (16, 6)), "out.onnx", [{"x": rows}]) == 0


@pytest.mark.parametrize("options", [{"per_channel": False}, {"weight_type": "QUInt8"}])
def test_old_releases_get_only_the_correction_that_fits_them(options, monkeypatch):
    model = build(*LAYERS["gemm"])
    monkeypatch.setattr(bias_correction, "release_is", lambda releases: releases != ">=1.21")
    assert correct_bias(model, "out.onnx", probing.samples(model)) == 1
    with warns("before onnxruntime 1.21"):
        assert correct_bias(model, "out.onnx", probing.samples(model), **options) == 0


def test_a_channel_of_zeros_has_no_error():
    assert not WeightRounding().error(np.zeros((1, 2, 3, 1), np.float32)).any()


def test_other_weight_types_are_refused():
    with refuses("QInt8 and QUInt8, not 'QInt16'"):
        correct_bias("in.onnx", "out.onnx", [], weight_type="QInt16")
