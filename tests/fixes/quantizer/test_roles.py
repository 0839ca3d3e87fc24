"""What we say that upstream does with a node's constant inputs is held against what it does."""

import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import QuantFormat, QuantType
from support import MODES, upstream

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import planner, roles
from ortquant_fixes.fixes.hosts.request import Mode, NameList, Request
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.patching.selection import Selection, entering

pytest.importorskip("onnxruntime", minversion="1.18")  # The cases below name types that earlier releases lack.
SHAPES = {"w": (4, 4), "b": (4,), "k": (4, 4, 1), "table": (6, 4)}


def model(node):
    text = f"""g (float[4, 4] x, float[1, 4, 4] p, bool[4, 4] c) => (float y)
        <int64[1] i = {{1}}, int64[2] s = {{2, 8}}, int64[4] pads = {{0, 1, 0, 1}}, float v = {{0.5}}>
        {{ y = {node} }}"""
    source = probing.model(text, **SHAPES)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    return source


def roles_of(node, mode, **options):
    """The roles in short, such as "activation channels1 bias", and whether the output has a scale of its own."""
    found = []

    def look(plan):
        (only,) = plan.graph.node
        by_index = roles.roles(plan, only)
        words = [by_index.get(index) for index in range(max(by_index, default=-1) + 1)]
        text = " ".join(f"{r.form.name.lower()}{'' if r.axis is None else r.axis}" if r else "-" for r in words)
        found.append((text, roles.has_own_output_scale(plan, only)))

    spy = Fix("spy", "", bool, (Step(planner.PLAN, look),), releases="")
    with entering(selection=Selection([spy], probing.onnxruntime.__version__)):
        MODES[mode](model(node), **options)
    return found[0]


FORCED = {"extra_options": {"ForceQuantizeNoInputCheck": True}}
PER_CHANNEL = {"per_channel": True}
CASES = [
    ("Gemm(x, w, b)", "qdq", {}, "activation weight bias", True),
    ("Gemm(x, w, b)", "qdq", PER_CHANNEL, "activation channels1 bias", True),
    ("Gemm<transB = 1>(x, w, x)", "qdq", PER_CHANNEL, "activation channels0", True),
    ("Conv(p, k, b)", "qdq", PER_CHANNEL, "activation channels0 bias", True),
    ("ConvTranspose(p, k)", "qdq", PER_CHANNEL, "activation channels1", True),
    ("MatMul(w, x)", "qdq", {}, "weight activation", True),
    ("MatMul(x, w)", "qdq", PER_CHANNEL, "activation channels1", True),
    (
        "MatMul(x, w)",
        "qdq",
        {**PER_CHANNEL, "extra_options": {"QDQOpTypePerChannelSupportToAxis": {"MatMul": -2}}},
        "activation channels0",
        True,
    ),
    (
        "MatMul(x, w)",
        "qdq",
        {"extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]}},
        "activation weight",
        False,
    ),
    ("Add(x, w)", "qdq", {}, "activation activation", True),
    ("Tanh(x)", "qdq", {"op_types_to_quantize": ["Tanh"]}, "activation", True),
    ("Relu(x)", "qdq", {}, "follows", True),
    ("Clip(x, v)", "qdq", {}, "follows", True),
    ("Reshape(x, s)", "qdq", {}, "follows", False),
    ("Reshape(x, s)", "qdq", FORCED, "activation", False),
    ("Gather(table, i)", "qdq", {}, "activation", False),
    ("Gather(x, i)", "qdq", {}, "follows", False),
    ("Where(c, x, w)", "qdq", {}, "- follows follows", True),
    ("Where(c, x, w)", "qdq", FORCED, "- activation activation", True),
    ("Split(x)", "qdq", {}, "activation", False),
    ("Gemm(x, w, b)", "operators", PER_CHANNEL, "activation channels1 bias", True),
    ("Conv(p, k, b)", "operators", {}, "activation weight bias", True),
    ("MatMul(x, w)", "operators", PER_CHANNEL, "activation channels1", True),
    ("MatMul(x, x)", "operators", {}, "activation activation", True),
    ("Add(x, w)", "operators", {}, "activation activation", True),
    ("Sigmoid(x)", "operators", {}, "activation", True),
    ("Tanh(x)", "operators", {}, "", True),
    ("Gather(table, i)", "operators", {}, "activation", False),
    ("Gather(x, i)", "operators", {}, "", False),
    ("Where(c, x, w)", "operators", {}, "", True),
    ("Where(c, x, w)", "operators", FORCED, "- activation activation", True),
    ("Pad(x, pads, v)", "operators", {}, "follows - private", False),
    ("Reshape(x, s)", "operators", {}, "follows", False),
    ("Reshape(w, s)", "operators", FORCED, "activation", False),
    ("Reshape(x, s)", "operators", FORCED, "", False),
    ("Relu(x)", "operators", {}, "follows", False),
    ("Clip(x, v)", "operators", {}, "follows", False),
    ("GlobalAveragePool(p)", "operators", {}, "follows", True),
    ("MatMul(x, w)", "dynamic", PER_CHANNEL, "activation channels1", False),
    ("MatMul(x, x)", "dynamic", {}, "", False),
    ("Conv(p, k, b)", "dynamic", PER_CHANNEL, "activation weight", False),
]


@pytest.mark.parametrize(("node", "mode", "options", "expected", "has_scale"), CASES)
def test_roles(node, mode, options, expected, has_scale):
    assert roles_of(node, mode, **options) == (expected, has_scale)
    with upstream():
        theirs = MODES[mode](model(node), **options)
    names = {tensor.name for tensor in theirs.graph.initializer}
    for name, role in zip(model(node).graph.node[0].input, expected.split(), strict=False):
        if name in SHAPES and role != "-":
            assert (f"{name}_quantized" in names) == (role != "follows")


def request(mode=Mode.QDQ, types=("MatMul",), included=None, excluded=None, **fields):
    return Request(mode, NameList(types), NameList(included), NameList(excluded), **fields)


def test_which_nodes_a_request_wants():
    gemm, conversion = helper.make_node("Gemm", [], [], "n"), helper.make_node("QuantizeLinear", [], [])
    assert request(Mode.DYNAMIC).wants(gemm) and not request().wants(gemm)
    assert not request(Mode.DYNAMIC, ["Conv"]).wants(gemm) and not request(types=["QuantizeLinear"]).wants(conversion)
    for mode, name, is_meant in (
        (Mode.QDQ, "n", True),
        (Mode.QDQ, "n_MatMul", False),
        (Mode.DYNAMIC, "n_MatMul", True),
    ):
        assert request(mode, ["Gemm"], included=[name]).wants(gemm) == is_meant
        assert request(mode, ["Gemm"], excluded=[name]).wants(gemm) != is_meant


def test_an_alias_extends_the_list_that_has_the_name():
    asked = request(included=["a"], excluded=("b",))
    assert asked.changed_arguments() == {}
    asked.alias("a", ["a2"])
    assert (
        asked.changed_arguments() == {"nodes_to_quantize": ["a", "a2"]} and asked.lists("a2") and not asked.lists("b2")
    )
    asked.alias("b", ["b2"])
    assert asked.changed_arguments()["nodes_to_exclude"] == ["b", "b2"]


def test_a_list_may_be_any_container():
    assert (NameList("name").spelt, NameList(range(3)).spelt, NameList(None).spelt) == (["name"], [], [])
    assert 2 in NameList(range(3)) and NameList(range(3)) and not NameList([])


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({}, False),
        ({"UseQDQContribOps": True}, True),
        ({"TensorQuantOverrides": {"t": [{"quant_type": QuantType.QInt8}, {"scale": 1}]}}, False),
        ({"TensorQuantOverrides": {"t": [{"quant_type": QuantType.QInt16}]}}, True),
        ({"TensorQuantOverrides": {"t": [{"convert": {"quant_type": QuantType.QInt16}}]}}, True),
    ],
)
def test_which_requests_write_contrib_operators(extra, expected):
    assert request(extra=extra).writes_contrib_operators == expected


def test_a_request_from_an_entry_points_arguments():
    lists = {"op_types_to_quantize": None, "nodes_to_quantize": ["a"], "nodes_to_exclude": ["b"], "extra_options": None}
    arguments = {**lists, "per_channel": 0, "reduce_range": 1, "weight_type": QuantType.QInt8}
    dynamic = Request.of_entry_point(arguments, ())
    assert (dynamic.mode, dynamic.included.spelt, dynamic.excluded.spelt) == (Mode.DYNAMIC, ["a"], ["b"])
    assert (dynamic.per_channel, dynamic.reduce_range, dynamic.is_whole_job) == (False, True, True)
    assert (dynamic.weight_type, dynamic.activation_type) == (TensorProto.INT8, TensorProto.UINT8)
    static = Request.of_entry_point({**arguments, "quant_format": QuantFormat.QOperator}, ())
    assert static.mode is Mode.OPERATORS and "Add" in static.op_types and "Add" not in dynamic.op_types


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("dynamic", {"weight_type": QuantType.QInt16}, "weight_type cannot be int16: quantize_dynamic takes QInt8"),
        ("operators", {"activation_type": QuantType.QUInt16}, "activation_type cannot be uint16: the QOperator format"),
        ("operators", {"weight_type": QuantType.QInt16}, "weight_type cannot be int16: the QOperator format takes 8"),
        ("qdq", {"weight_type": QuantType.QUInt8}, "weight_type cannot be uint8: with activation_type QInt8 it must"),
        ("qdq", {"weight_type": QuantType.QFLOAT8E4M3FN}, "weight_type cannot be float8e4m3fn: it must be float8 if"),
    ],
)
def test_a_type_that_the_mode_cannot_take_is_named(mode, options, message):
    with pytest.raises(ortquant_fixes.OrtQuantError, match=f"^{message}"):
        MODES[mode](model("MatMul(x, w)"), **options)
