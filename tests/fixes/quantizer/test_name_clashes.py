"""Tests of the fixes in `fixes/quantizer/name_clashes.py`."""

import numpy as np
import onnx
from fix_support import ROWS, ignores_warnings
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType
from support import assert_parity, dense, every_mode, needs_quantizer

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import name_clashes
from ortquant_fixes.graph import walk

pytestmark = [needs_quantizer, ignores_warnings]


@every_mode
def test_a_name_that_only_looks_generated_changes_no_byte(quantize):
    source = probing.model(
        ROWS + "{ x_one = Gemm(x, w, b)  x_one_ = Relu(x_one)  y = Gemm<transB = 1>(x_one_, v) }",
        w=(4, 4),
        v=(4, 4),
        b=(4,),
    )
    assert_parity(lambda: quantize(source))


def test_overrides_follow_their_tensors_through_the_marks():
    source = probing.model(ROWS + "{ x_scale = MatMul(x, w)  y = Tanh(x_scale) }", w=(4, 4))
    overrides = {"x_scale": [{"scale": np.array(0.25, "f"), "zero_point": np.array(1, np.int8)}]}
    result = probing.static(source, extra_options={"TensorQuantOverrides": overrides})
    onnx.checker.check_model(result)
    assert next(numpy_helper.to_array(t) for t in result.graph.initializer if t.name == "x_scale_scale") == 0.25


def test_marks_come_off_the_names_in_upstreams_records():
    class QDQRecord:
        def __init__(self, name):
            self.name, self.nothing = name, None

    node = helper.make_node("Neg", ["a"], ["b"], "n")
    found = name_clashes._mapped({"k": [("a", 1), {"b"}, node, QDQRecord("c"), QuantType.QInt8]}, str.upper)
    assert found["K"][:3] == [("A", 1), {"B"}, helper.make_node("Neg", ["A"], ["B"], "N")] and found["K"][3].name == "C"


def test_a_mark_is_one_that_no_name_contains():
    model = dense()
    model.graph.node[0].name, model.graph.input[0].name = "a<0|", "<1|t>"
    assert name_clashes._unused_marks(model.graph) == ("<2|t>", "<2|n>")


def test_a_generated_node_name_yields_to_the_users():
    model = dense()
    model.graph.node[1].name = "second_quant"
    result = probing.operators(model)
    names = {node.op_type: node.name for node in walk.nodes(result.graph)}
    assert (names["Tanh"], names["QLinearMatMul"], names["QGemm"]) == ("second_quant", "second_quant_1", "first_quant")
