"""Repairs that only some releases need, called directly, so that every release's run of the suite guards them."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import QuantType
from packaging.specifiers import SpecifierSet
from support import assert_close, needs_quantizer, op_types, warns

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.calibration import minmax
from ortquant_fixes.fixes.hosts import planner
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer import (
    float8,
    gemm,
    integer_kernels,
    optimized_sessions,
    softmax,
    subgraphs,
    weight_formats,
)
from ortquant_fixes.graph import opsets
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching import selection

pytestmark = [needs_quantizer, pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")]
UINT8, INT8, INT16 = TensorProto.UINT8, TensorProto.INT8, TensorProto.INT16


def pretend(monkeypatch, module, release):
    monkeypatch.setattr(module, "release_is", lambda releases: release in SpecifierSet(releases))


def with_step(monkeypatch, stage, step):
    """Run a step as if its fix were on."""
    steps = selection.steps
    monkeypatch.setattr(selection, "steps", lambda asked: [*steps(asked), step] if asked is stage else steps(asked))


def rows(body, outputs="float[4, 4] y", **weights):
    return probing.model(f"g (float[4, 4] x) => ({outputs}) {{ {body} }}", **weights)


@pytest.mark.parametrize(
    ("mode", "types", "index", "rank", "releases"),
    [
        (Mode.DYNAMIC, (UINT8, INT8), 1, 3, "1.18 1.20 1.31 1.32"),
        (Mode.QDQ, (UINT8, UINT8), 0, 2, "1.20 1.31"),
        (Mode.QDQ, (UINT8, INT8), 0, 2, ""),
        (Mode.QDQ, (UINT8, INT8), 1, 3, "1.18 1.20 1.31"),
        (Mode.QDQ, (UINT8, INT8), 1, 1, ""),
        (Mode.QDQ, (INT16, INT8), 1, 3, ""),
    ],
)
def test_which_releases_run_an_odd_matmul_in_integers(mode, types, index, rank, releases, monkeypatch):
    plan = SimpleNamespace(mode=mode, request=SimpleNamespace(activation_type=types[0], weight_type=types[1]))
    for release in ("1.18", "1.20", "1.31", "1.32"):
        pretend(monkeypatch, weight_formats, release)
        assert weight_formats._runs_in_integers(plan, index, rank) == (release in releases)


@pytest.mark.parametrize(
    ("release", "is_per_tensor"), [("1.19", False), ("1.20", True), ("1.26", True), ("1.27", False)]
)
@pytest.mark.usefixtures("unchecked")
def test_which_releases_refuse_an_asymmetric_conv_per_channel(release, is_per_tensor, monkeypatch):
    pretend(monkeypatch, weight_formats, release)
    source = probing.model("g (float[1, 2, 3] x) => (float[1, 2, 3] y) { y = Conv(x, w) }", w=(2, 2, 1))
    result = probing.operators(source, per_channel=True, extra_options={"WeightSymmetric": False})
    assert [not tensor.dims for tensor in result.graph.initializer if tensor.name == "w_scale"] == [is_per_tensor]


@pytest.mark.parametrize(("weight_type", "changed"), [(QuantType.QInt8, {"w"}), (QuantType.QUInt8, set())])
def test_only_the_int8_weights_of_a_dynamic_conv_become_uint8(weight_type, changed, monkeypatch):
    types = {}

    def look(plan):
        weight_formats._find_conv_weights(plan)
        for name in "wv":
            weight = plan.initializers[name]
            types[name] = weight_formats._use_uint8(lambda _q, _w, kind: kind, plan.quantizer, weight, INT8)

    with_step(monkeypatch, planner.PLAN, look)
    text = "g (float[1, 2, 3] x) => (float[1, 2, 3] y) { c = Conv(x, w)  y = MatMul(c, v) }"
    probing.dynamic(probing.model(text, w=(2, 2, 1), v=(3, 3)), weight_type=weight_type)
    assert types == {name: UINT8 if name in changed else INT8 for name in "wv"}


@pytest.mark.parametrize(
    ("reader", "outputs", "stays_float"),
    [
        ("y = MatMul(t, w)", "", False),
        ("y = MatMul(t, w)", ", float[4, 4] t", True),
        ("y = MatMul(x, t)", "", True),
        ("y = Neg(t)", "", True),
    ],
)
def test_an_old_release_moves_integers_only_for_readers_that_take_them(reader, outputs, stays_float, monkeypatch):
    pretend(monkeypatch, integer_kernels, "1.20")
    reasons = set()

    def ask(plan, quantizer, node):
        if node.op_type == "Transpose":
            reasons.add(integer_kernels._veto_moved_activation(plan, done(quantizer, node), node))

    def done(quantizer, node):
        return SimpleNamespace(quantized_value_map={node.input[0]}, q_matmul_const_b_only=True)

    steps = planner.steps
    monkeypatch.setattr(planner, "steps", lambda stage: [ask] if stage is planner.VETO else steps(stage))
    probing.dynamic(rows(f"t = Transpose(x)  {reader}", f"float[4, 4] y{outputs}", w=(4, 4)))
    assert reasons == {"its result is read as floats" if stays_float else None}


def test_each_node_before_a_float8_quantizer_gets_a_second_reader():
    body = "a = Abs(x)  b = Neg(x)  p = QuantizeLinear(a, s, f)  q = QuantizeLinear(b, s)  r = QuantizeLinear(x, s, f)"
    source = rows(f"{body}  y = Sum(a, b)", s=np.array(1, "f"))
    assert not float8._add_second_readers(source)
    source.graph.initializer.add(name="f", data_type=TensorProto.FLOAT8E4M3FN)
    assert float8._add_second_readers(source)
    assert [(node.input, node.output) for node in source.graph.node if node.op_type == "Size"] == [(["a"], ["a_size"])]


def test_a_max_goes_after_each_float8_dequantizer_and_no_other():
    source = rows("a = DequantizeLinear(f, s)  b = DequantizeLinear(i, s)  y = Sum(x, a, b)", s=np.array(1, "f"))
    source.graph.initializer.append(helper.make_tensor("i", INT8, [1], [2]))
    assert not float8._add_max_after_dequantizing(source)
    source.graph.initializer.add(name="f", data_type=TensorProto.FLOAT8E4M3FN)
    assert float8._add_max_after_dequantizing(source)
    assert op_types(source) == ["DequantizeLinear", "Max", "DequantizeLinear", "Sum"]
    first, between = source.graph.node[:2]
    assert between.input == first.output != ["a"] and between.output == ["a"]


def test_a_softmax_has_a_range_only_while_upstream_sets_it(monkeypatch):
    seen = []

    def look(plan):
        softmax._with_placeholder_ranges(lambda _: seen.append(set(plan.ranges)), plan.quantizer)
        seen.append(set(plan.ranges))

    with_step(monkeypatch, planner.PLAN, look)
    source = rows("h = MatMul(x, w)  y = Softmax(h)", w=(4, 4))
    assert_close(source, probing.static(source, op_types_to_quantize=["MatMul"]))
    assert seen == [{"x", "h", "y"}, {"x", "h"}]


@pytest.mark.parametrize(
    ("body", "is_spoilt", "is_repaired"),
    [
        ("y = Neg(x)", True, False),
        ("y = Neg(x)  unread = Abs(x)", False, False),
        ("y = Neg(x)  unread = Abs(x)", None, True),
        ("y, mask = Dropout(x)", None, False),
        ("y, mask = Dropout(x)", True, True),
    ],
)
def test_unread_outputs_are_repaired_if_they_do_harm(body, is_spoilt, is_repaired, monkeypatch):
    monkeypatch.setattr(optimized_sessions, "_second_run_differs", lambda _plan: is_spoilt)
    result = copy_of(source := rows(body))
    optimized_sessions._remove_unread_outputs_if_harmful(SimpleNamespace(graph=result.graph))
    assert (result != source) == is_repaired
    assert_close(source, result, 0)


@pytest.mark.parametrize(
    ("inputs", "body", "is_spoilt"),
    [
        ("float[N, 4] x", "y = MatMul(x, w)", False),
        ("float[N, 4] x", "r = RandomNormalLike(x)  y = MatMul(r, w)", True),
        ("float[N, M] x", "y = MatMul(x, w)", None),
        ("float[N, 4] x", "s = Constant<value_ints = [4, 4]>()  r = Reshape(x, s)  y = MatMul(r, w)", None),
    ],
)
def test_two_runs_show_whether_a_model_is_spoilt(inputs, body, is_spoilt, monkeypatch):
    found = []
    with_step(monkeypatch, planner.FINISH, lambda plan: found.append(optimized_sessions._second_run_differs(plan)))
    probing.static(probing.model(f"g ({inputs}) => (float[?, 4] y) {{ {body} }}", w=(4, 4)))
    assert found == [is_spoilt]


def test_a_graph_that_upstream_cannot_sort_is_sorted_here():
    def failing(_wrapper):
        raise AssertionError("Graph is not a DAG")

    source = rows("y = Neg(h)  h = Abs(x)")
    subgraphs._sort_with_subgraph_reads(failing, SimpleNamespace(model=source))
    assert op_types(source) == ["Abs", "Neg"]


@pytest.mark.parametrize("attribute", ["", "<axis = 0>", "<axis = -1>"])
def test_hardmax_is_flattened_where_the_converter_has_not_done_it(attribute):
    text = f"g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ n = Neg(x)  y = Hardmax{attribute}(n) }}"
    source, result = probing.model(text, 12), probing.model(text, 13)
    result.graph.node[1].name = "pick"
    opsets._keep_hardmax_flattening(result)
    assert_close(source, result, 0)
    assert [node.name for node in result.graph.node if node.op_type == "Hardmax"] == ["pick"]
    assert len(result.graph.node) == (2 if "-1" in attribute else 5)


def test_an_old_release_transposes_a_gemms_only_weight_under_its_own_name(monkeypatch):
    pretend(monkeypatch, gemm, "1.31")
    text = "g (float[2, 4] x, float[3, 4] w) => (float[2, 3] y) { y = Gemm<transB = 1>(x, w) }"
    result = copy_of(source := probing.model(text, w=(3, 4)))
    result.graph.value_info.append(result.graph.input[1])
    assert gemm._replace_gemms(None, SimpleNamespace(model=result)) == {}
    assert [(tensor.name, list(tensor.dims)) for tensor in result.graph.initializer] == [("w", [4, 3])]
    assert [value.name for value in (*result.graph.input, *result.graph.value_info)] == ["x"]
    assert_close(source, result, 1e-6)


def test_an_old_release_calibrates_an_empty_tensor(monkeypatch):
    pretend(monkeypatch, minmax, "1.20")
    source = probing.model("g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }")
    with probing.saved(source) as (path, augmented):
        seams.upstream().create_calibrator(path, ["Neg"], augmented_model_path=augmented)
        result = onnx.load(augmented)

    def extremes(values):
        outputs = probing.run(result, {"x": np.float32(values).reshape(-1, 2)})
        return [array.item() for array in outputs[1:3]]

    assert "Concat" in op_types(result) and extremes([2, 5]) == [2, 5] and extremes([]) == [np.inf, -np.inf]


def test_the_user_hears_of_uint8_for_an_int8_conv(monkeypatch):
    with_step(monkeypatch, planner.PLAN, weight_formats._find_conv_weights)
    source = probing.model("g (float[1, 2, 3] x) => (float[1, 2, 3] y) { y = Conv(x, w) }", w=(2, 2, 1))
    with warns("Quantized to uint8, as this onnxruntime has no ConvInteger for int8: weight 'w'"):
        probing.dynamic(source, weight_type=QuantType.QInt8)
