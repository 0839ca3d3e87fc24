import contextlib

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import assert_close, needs_quantizer, refuses, upstream

import ortquant_fixes
from ortquant_fixes.fixes import probing

shims_on_and_off = pytest.mark.parametrize("shims", [contextlib.nullcontext, upstream], ids=["on", "off"])
SHARED_BIAS = "g (float[2, 4] x) => (float[2, 4] y) { b0 = Gemm(x, w, b)  x_scale = Relu(b0)  y = Gemm(x_scale, v, b) }"


def quantize(kind, source, extra=(), **more):
    with probing.saved(source) as (path, output):
        calibrator = quantization.create_calibrator(path, augmented_model_path=output)
        calibrator.collect_data(probing.Reader(probing.samples(source)))
        types = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
        lists = [], [], ["Gemm", "Relu"]
        quantizer = kind(source, False, True, *types, calibrator.compute_data(), *lists, dict(extra), **more)
        quantizer.quantize_model()
        quantizer.model.save_model_to_file(output)
        return quantizer, onnx.load(output)


@shims_on_and_off
def test_shape_inference_reaches_subgraphs(shims):
    branch = "() => (float[2, 3] {0}) {{ s = Constant<value_ints = [2, 3]>()  {0} = Reshape(x, s) }}"
    branches = f"then_branch = a {branch.format('u')}, else_branch = b {branch.format('v')}"
    text = f"g (bool c, float[6] x) => (float[A, B] y) {{ y = If(c) <{branches}> }}"
    with shims():
        result = ortquant_fixes.SymbolicShapeInference.infer_shapes(probing.model(text))
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [2, 3]


@needs_quantizer
@shims_on_and_off
def test_the_quantizer_gives_what_the_shims_give(shims):
    source = probing.model(SHARED_BIAS, w=(4, 4), v=(4, 4), b=(4,))
    before = source.SerializeToString()
    _, expected = quantize(quantization.QDQQuantizer, source)
    with shims():
        quantizer, result = quantize(ortquant_fixes.QDQQuantizer, source)
    assert result == expected and source.SerializeToString() == before
    assert_close(source, result)
    public = {key: value for key, value in vars(quantizer).items() if not key.startswith("_")}
    assert "|t>" not in repr([public, [vars(value.original) for value in quantizer.quantized_value_map.values()]])


@needs_quantizer
def test_the_quantizer_gets_the_fixes_of_functions_outside_its_class():
    """Each release computes the scale of this tiny float16 range wrongly, in one function or another."""
    text = "g (float16[2, 4] x) => (float16[2, 4] y) { h = Gemm(x, w)  y = Gemm(h, w) }"
    source, extra = (
        probing.model(text, 19, 9, w=(np.eye(4) / 999).astype("f2")),
        {"ActivationRestrictedAsymmetric": True},
    )
    _, expected = quantize(quantization.QDQQuantizer, source, extra)
    with upstream():
        assert quantize(ortquant_fixes.QDQQuantizer, source, extra)[1] == expected
        assert not hasattr(quantization.quant_utils.compute_scale_zp, "__wrapped__")


@needs_quantizer
def test_the_name_generator_can_be_replaced():
    source = probing.model(SHARED_BIAS, w=(4, 4), v=(4, 4), b=(4,))
    _, result = quantize(ortquant_fixes.QDQQuantizer, source, name_generator=lambda name, taken: f"{name}.copy")
    assert "b.copy_quantized" in {tensor.name for tensor in result.graph.initializer}
    ortquant_fixes.set_name_generator(lambda name, taken: "b0")
    try:
        with refuses("'b0'.*free name"):
            probing.static(source)
    finally:
        ortquant_fixes.set_name_generator(None)


def test_the_subclasses_follow_skip_but_not_only(monkeypatch):
    source = probing.model("g (float[7] x) => (float[A] y, float[B] z) { y, z = Split<num_outputs = 2>(x) }", 18)

    def first_size():
        result = ortquant_fixes.SymbolicShapeInference.infer_shapes(source)
        return result.graph.output[0].type.tensor_type.shape.dim[0].dim_value

    ortquant_fixes.install(only=["verification"])
    assert first_size() == 4
    ortquant_fixes.install(skip=["false-shapes"])
    assert first_size() != 4
    ortquant_fixes.uninstall()
    assert first_size() == 4
    monkeypatch.setenv("ORTQUANT_FIXES_SKIP", "false-shapes")
    assert first_size() != 4
