import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import assert_close, dense, needs_quantizer, no_warning, refuses, static_modes, warns

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.tools import config
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer
needs_config = pytest.mark.skipif(release_is("<1.20.1"), reason="came with 1.20.1")
needs_runner = pytest.mark.skipif(not config.has_runner(), reason="came with 1.22")
QuantType = seams.upstream().QuantType


def excluded(source, nodes):
    return seams.upstream().get_qdq_config(source, None, nodes_to_exclude=nodes).nodes_to_exclude


def overriding(**table):
    return {"extra_options": {"TensorQuantOverrides": table}}


def parameters(result, name):
    node = next(node for node in result.graph.node if node.op_type == "QuantizeLinear" and node.input[0] == name)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    return stored[node.input[1]], stored[node.input[2]]


@needs_config
@pytest.mark.parametrize("nodes", [("first",), {"first"}, "first", {"first": 1}, lambda _, node: node.name == "first"])
def test_each_way_to_exclude_a_node(nodes):
    assert excluded(dense(), nodes) == ["first"]


@needs_config
def test_unnamed_nodes_are_excluded_by_type_or_not_at_all():
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, w)  y = MatMul(h, w) }", w=(4, 4))
    assert excluded(source, lambda _, node: True) == [""]
    source.graph.node[0].op_type = "Add"
    settings = seams.upstream().get_qdq_config(source, None, nodes_to_exclude=lambda _, node: node.op_type == "Add")
    assert (settings.nodes_to_exclude, settings.op_types_to_quantize) == ([], ["MatMul"])
    source.graph.node[0].op_type = "MatMul"
    with refuses("gives 'y' cannot be excluded alone.*gives 'h'"):
        excluded(source, lambda _, node: node.output[0] == "y")


@needs_config
def test_a_configuration_reaches_the_layers_in_branches():
    text = """g (float[2, 16] x) => (float[2, 16] y) {
        m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)  y = If(c) <
        then_branch = a () => (float[2, 16] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 16] v) { v = Neg(x) }> }"""
    source, tools = probing.model(text, w=(16, 16)), seams.upstream()
    onnx.save(source, "in.onnx")
    tools.quantize("in.onnx", "out.onnx", tools.get_qdq_config("in.onnx", probing.Reader(probing.samples(source))))
    assert "w" not in {tensor.name for tensor in onnx.load("out.onnx").graph.initializer}
    assert_close(source, onnx.load("out.onnx"))


@static_modes
@pytest.mark.usefixtures("unchecked")  # These ranges clip much.
@pytest.mark.parametrize("number", [float, np.float32, np.float64, np.array, lambda value: np.array([value])])
def test_overrides_in_any_kind_of_number(quantize, number):
    table = {
        "x": [{"scale": number(0.03125), "zero_point": np.int64(100)}],
        "h": [{"rmin": number(-4.0), "rmax": 4}],
        "v": [{"scale": number(0.02), "zero_point": 100}],
    }
    given = repr(table)
    with no_warning():
        result = quantize(dense(), **overriding(**table))
    assert parameters(result, "x") == (0.03125, 100) and repr(table) == given
    onnx.checker.check_model(result, full_check=True)


def test_plain_numbers_take_the_tensors_type():
    source = probing.model(
        "g (float16[2, 4] x) => (float16[2, 4] y) { y = MatMul(x, w) }", 19, 9, w=np.eye(4, dtype="f2")
    )
    result = probing.static(source, **overriding(x=[{"scale": 0.03125, "zero_point": 0}]))
    assert parameters(result, "x")[0].dtype == np.float16
    assert_close(source, result)


def test_plain_numbers_for_a_converted_tensor():
    convert = {"quant_type": QuantType.QUInt8, "scale": 0.01, "zero_point": 128}
    assert_close(dense(), probing.static(dense(), **overriding(t=[{"convert": convert}])))


def test_a_zero_point_outside_its_type_is_refused():
    with refuses("'x' has the zero point 128, but its type holds only -128 to 127"):
        probing.static(dense(), **overriding(x=[{"scale": 0.1, "zero_point": 128}]))


@pytest.mark.parametrize(
    ("later", "pattern"),
    [({"h": [{"symetric": True}]}, "did you mean 'symmetric'"), ({"h": [{"scale": 0.1}]}, "'h'.*both 'scale' and")],
)
def test_each_override_is_checked(later, pattern):
    with warns(pattern):
        probing.static(dense(), **overriding(x=[{"symmetric": True}], **later))


@needs_runner
def test_the_runner_reads_each_kind_of_override():
    table = {
        "x": [{"quant_type": "QInt8", "rmin": -4, "rmax": 4}],
        "t": [{"convert": {"quant_type": "qint8", "recv_nodes": ["second"]}}],
    }
    Path("overrides.json").write_text(json.dumps(table), "utf-8")
    result = config.run_command(dense(), "--tensor_quant_overrides", "overrides.json")
    scale, zero_point = parameters(result, "x")
    assert (scale, zero_point.dtype) == (pytest.approx(8 / 255), np.int8)
    assert_close(dense(), result)


@needs_runner
@pytest.mark.parametrize(
    ("text", "pattern"), [('{"x": {}}', "a list of overrides"), ('{"x": [{"quant_type": 3}]}', "one of qint8")]
)
def test_the_runner_explains_a_bad_file(text, pattern):
    Path("overrides.json").write_text(text, "utf-8")
    with refuses(pattern):
        config.run_command(dense(), "--tensor_quant_overrides", "overrides.json")


@needs_runner
def test_the_runner_explains_a_bad_axis_and_missing_samples():
    with refuses("an operator type and a number"):
        config.run_command(dense(), "--op_per_channel_axis", "MatMul", "last")
    onnx.save(dense(), "alone.onnx")
    with refuses("no samples beside 'alone.onnx'"):
        config.run_command(dense(), "-i", "alone.onnx")
