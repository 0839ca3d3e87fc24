import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_close, dense, files, no_warning, op_types, refuses, run, warns

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.opsets import upgraded

SKIPS = ("skip_optimization", "skip_onnx_shape", "skip_symbolic_shape")
every_skip = pytest.mark.parametrize(
    "flags", [dict(zip(SKIPS, row, strict=True)) for row in itertools.product([False, True], repeat=3)], ids=str
)


def preprocess(*arguments, **options):
    seams.upstream("quantization.shape_inference").quant_pre_process(*arguments, **options)


@every_skip
@pytest.mark.parametrize("external", [False, True])
def test_external_weights_survive(flags, external, tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(dense(32), "in/m.onnx", save_as_external_data=True, location="weights")
    preprocess("in/m.onnx", "out.onnx", save_as_external_data=external, **flags)
    (tmp_path / "in").rename("gone")
    assert_close(dense(32), "out.onnx", 1e-6)


@every_skip
def test_constants_keep_their_types_also_as_text(flags):
    text = """g (float[N, 4] x) => (uint8[N, 4] q, float scale, uint8 zero, int64[N, 4] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  s = Shape(x)  k = Constant<value_int = 3>()
        f = ConstantOfShape<value = int64[1] {7}>(s)  y = Mul(f, k) }"""
    result = probing.preprocessed(source := probing.model(text), **flags)
    assert_close(source, result, 0)
    for tensor in result.graph.initializer:  # The printer of older onnx releases leaves out raw data.
        tensor.CopyFrom(
            helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, numpy_helper.to_array(tensor).ravel())
        )
    assert_close(source, onnx.parser.parse_model(onnx.printer.to_text(result)), 0)


def test_the_interface_of_an_ir3_model_stays():
    text = "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { t = Transpose(w)  y = MatMul(x, t) }"
    source = probing.model(text, opset=9, ir_version=3, w=(4, 4))
    helper.set_model_props(source, {"author": "us"})
    result = probing.preprocessed(source)
    assert [value.name for value in result.graph.input] == ["x"] and result.graph.output[0] == source.graph.output[0]
    assert source.metadata_props[0] in result.metadata_props
    assert_close(source, result, 1e-6)


OLD = {
    "upsample": (
        9,
        "g (float[1, 1, 3, 3] x) => (float[1, 1, 6, 6] y) <float[4] s = {1, 1, 2, 2}> "
        '{ y = Upsample<mode = "linear">(x, s) }',
    ),
    "shrinking": (
        10,
        "g (float[1, 1, 5, 5] x) => (float[1, 1, 3, 3] y) <float[4] s = {1, 1, 0.6, 0.6}> { y = Resize(x, s) }",
    ),
    "hardmax": (11, "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Hardmax(x) }"),
    "split": (13, "g (float[4] x) => (float[2] y, float[2] z) { y, z = Split(x) }"),
    "scan": (
        8,
        """g (float[2, 3] s, float[2, 5, 3] x) => (float[2, 3] y) { y = Scan(s, x) <num_scan_inputs = 1,
        body = b (float[3] a, float[3] e) => (float[3] r) { r = Add(a, e) }> }""",
    ),
}


@pytest.mark.parametrize(("opset", "text"), OLD.values(), ids=OLD)
def test_an_opset_upgrade_keeps_the_results(opset, text):
    source = probing.model(text, opset)
    if opset == 8:
        source.graph.node[0].input.insert(0, "")  # No sequence_lens, which older parsers cannot write.
    assert_close(source, probing.preprocessed(source), 1e-6)
    assert_close(source, upgraded(copy_of(source), 19), 1e-6)


def test_an_unknown_operator_gives_a_valid_model_and_one_warning():
    source = probing.model("g (float[2] x) => (float[2] y) { t = example.Mystery(x)  u = Relu(t)  y = Relu(u) }")
    source.opset_import.append(helper.make_opsetid("example", 1))
    with warns("optimizer failed.*--custom-ops-library.*Mystery node that gives 't' is unknown") as caught:
        result = probing.preprocessed(source)
    onnx.checker.check_model(result)
    assert len(caught) == 1 and result.graph.output == source.graph.output and files() == {}


def test_a_model_that_fails_verification_is_named_and_not_written():
    source = probing.model("g (float[2] x, int64[2] i) => (float[2] y) { y = Add(x, i) }")
    source.graph.node[0].name = "mixer"
    onnx.save(source, "in.onnx")
    with refuses("in.onnx.*verification.*mixer"):
        preprocess("in.onnx", "out.onnx")
    assert list(files()) == ["in.onnx"]


@pytest.mark.parametrize("skip_optimization", [False, True])
@pytest.mark.parametrize("body", ["R = MatMul(x, w)", "t = Transpose(w)  R = MatMul(x, t)", "R = Neg(w)"])
def test_a_foldable_if_loads_with_optimizations(body, skip_optimization):
    branches = [
        f"{side}_branch = {side} () => (float[16, 16] {side}_) {{ {body.replace('R ', f'{side}_ ')} }}"
        for side in ("then", "else")
    ]
    text = (
        f"g (float[16, 16] x) => (float[16, 16] y) {{ c = Not(k)  z = If(c) <{', '.join(branches)}>  y = Add(z, x) }}"
    )
    source = probing.model(text, k=np.array(False))
    for index, branch in enumerate(source.graph.node[1].attribute):
        weight = numpy_helper.from_array(np.full((16, 16), index + 1, np.float32))
        branch.g.node.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    with no_warning():
        result = probing.preprocessed(source, skip_optimization=skip_optimization)
    assert_close(source, result, 1e-6, optimize=True)


def test_a_function_is_inlined_with_its_default_attribute():
    text = """g (float[2, 4] x) => (float[2, 4] y) { y = local.Layer(x, w) }
        <domain: "local", opset_import: ["": 17]> Layer (a, b) => (c) {
        m = MatMul(a, b)  c = LeakyRelu<alpha: float = @slope>(m) }"""
    source = probing.model(text, ir_version=9, w=np.eye(4, dtype="f"))
    source.functions[0].attribute_proto.append(helper.make_attribute("slope", 0.5))
    result = probing.preprocessed(source, skip_optimization=True)
    assert op_types(result) == ["MatMul", "LeakyRelu"]
    assert {value.type.tensor_type.elem_type for value in result.graph.value_info} == {TensorProto.FLOAT}
    assert (run(result, {"x": -np.ones((2, 4), "f")})[0] == -0.5).all()
