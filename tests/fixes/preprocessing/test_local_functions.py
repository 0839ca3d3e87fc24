"""Tests of the fixes in `fixes/preprocessing/local_functions.py`."""

import numpy as np
from fix_support import ROWS, quantized_count
from onnx import TensorProto, helper
from support import every_mode, needs_quantizer, op_types, refuses, run

from ortquant_fixes.fixes import probing


@needs_quantizer
@every_mode
def test_an_excluded_call_stands_for_its_body(quantize):
    text = (
        ROWS
        + """{ a = local.Dense(x, w)  y = local.Dense(a, v) }
        <domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { m = MatMul(a, b)  c = Tanh(m) }"""
    )
    source = probing.model(text, w=(4, 4), v=(4, 4))
    source.graph.node[0].name = "keep"
    assert quantized_count(quantize(source)) == 2
    assert quantized_count(quantize(source, nodes_to_exclude=["keep"])) == 1


def with_function(body, opsets='"": 17'):
    text = f"""g (float[2, 4] x) => (float[2, 4] y) {{ h = MatMul(x, w)  f = local.F(h, w)  y = MatMul(f, w) }}
        <domain: "local", opset_import: [{opsets}]> F (a, b) => (c) {{ {body} }}"""
    source = probing.model(text, w=(4, 4))
    source.graph.node[1].name = "call"
    return source


def test_a_function_without_anything_to_quantize_stays():
    source = with_function("c = Neg(a)")
    assert op_types(probing.preprocessed(source, skip_optimization=True)) == op_types(source)


def test_a_function_around_an_unknown_operator_asks_for_its_library():
    source = with_function("c = example.Mystery(a)", '"example": 1')
    source.opset_import.append(helper.make_opsetid("example", 1))
    with refuses(r"cannot be optimized\. onnxruntime does not know the operator 'Mystery' of domain 'example'"):
        probing.preprocessed(source)


@needs_quantizer
def test_a_listed_call_stands_for_its_body_and_no_more():
    source = with_function("t = MatMul(a, b)  u = Neg(t)  c = MatMul(u, b)")
    assert op_types(probing.dynamic(source, nodes_to_exclude=["call"])).count("MatMulInteger") == 2
    result = probing.dynamic(source, nodes_to_quantize=["call"])
    assert op_types(result)[-1] == "MatMul" and op_types(result).count("MatMulInteger") == 2
    assert "F" in op_types(probing.dynamic(with_function("c = Neg(a)")))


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
