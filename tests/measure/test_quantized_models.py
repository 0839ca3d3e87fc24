"""What is read off a quantized model: its encodings, its nodes, the rules that it breaks, and its speed."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import dense, needs_quantizer, refuses, upstream

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import qdq
from ortquant_fixes.measure import hardware, timing
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.sessions import Runner

CONSTANTS = {
    "s": np.array(0.5, "f"),
    "rows": np.float32([1, 2]),
    **{name: np.zeros((), name) for name in ("int8", "uint8", "int16", "int32")},
    "shifted": np.array(3, np.int8),
}


def model(body, inputs="float[2] x", **constants):
    return probing.model(f"g ({inputs}) => (float[2] y) {{ {body} }}", **CONSTANTS, **constants)


def offenders(profile, source, binding=True):
    """For each broken rule, what follows its text."""
    return [message.partition(": ")[2] for message in hardware.hardware_named(profile).check(source, binding)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = QuantizeLinear(x, s, int8)", None),
        ("y = QuantizeLinear(x, s, shifted)", ""),
        ("y = QuantizeLinear(x, s, uint8)", " (uint8)"),
        ("y = QuantizeLinear(x, s, int16)", " (int16)"),
        ("y = QuantizeLinear(x, s)", " (uint8)"),
        ("y = QuantizeLinear<output_dtype = 3>(x, s)", None),
        ("y = QuantizeLinear(x, s, x)", None),
        ("y = DequantizeLinear(int32, s)", " (int32)"),
        ("y = DequantizeLinear(x, s)", None),
        ("y = MatMulInteger(x, x)", ""),
        ("y = QLinearAdd(x, x)", ""),
        ("y = DynamicQuantizeLinear(x)", ""),
        ("y = com.microsoft.Gelu(x)", ""),
        ("y = SimplifiedLayerNormalization(x, s)", ""),
        ("y = Unique(x)", ""),
        ("y = RMSNormalization(x, s)", None),
        ("y = QuantizeLinear<output_dtype = 19>(x, s)", " (float8e5m2)"),
        ("y = QuantizeLinear<output_dtype = 17>(x, s)", None),
    ],
)
def test_the_rules_of_tensorrt(body, expected):
    source = model(body)
    named = [] if expected is None else [f"{source.graph.node[0].op_type} node that gives 'y'{expected}."]
    assert offenders("tensorrt", source) == named and offenders("tensorrt", source, binding=False) == []


def test_tensorrt_lacks_later_opsets_and_types():
    source = model("y = QuantizeLinear<output_dtype = 26>(x, s)")
    source.opset_import[0].version = 26
    assert [each.endswith(("(int2).", "(type 26).", "opset 26.")) for each in offenders("tensorrt", source)] == [
        True
    ] * 2


@pytest.mark.parametrize("operator", ["Swish", "DFT"])
def test_what_tensorrt_11_added_is_a_note(operator):
    source = model(f"y = {operator}(x)")
    assert [len(offenders("tensorrt", source, binding)) for binding in (True, False)] == [0, 1]


@pytest.mark.parametrize(
    ("body", "broken", "noted"),
    [
        ("y = com.microsoft.MatMulNBits(x, x)", 0, 0),
        ("y = MatMulInteger(x, x)", 0, 1),
        ("y = QLinearMatMul(x, s, int8, x, s, int8, s, int8)", 0, 1),
        ("y = QLinearMatMul(x, s, int8, x, rows, int8, s, int8)", 1, 1),
        ("y = com.microsoft.QLinearAdd(x, x)", 1, 0),
        ("y = QuantizeLinear<output_dtype = 17>(x, s)", 1, 0),
        ("y = If(x)", 0, 1),
        ("y, z = If(x)", 1, 1),
        ("y = Loop(x)", 1, 0),
        ("y = Trilu(x)", 0, 1),
    ],
)
def test_the_rules_of_qnn(body, broken, noted, monkeypatch):
    monkeypatch.setattr("ortquant_fixes.measure.hardware.plugin", lambda: None)
    assert [len(offenders("qnn", model(body), binding)) for binding in (True, False)] == [broken, noted]


@needs_quantizer
@pytest.mark.parametrize("is_static", [True, False])
def test_for_arm_a_shared_weight_loads_and_does_not_saturate(is_static):
    text = "g (float[4, 16] x) => (float[4, 16] y) { t = MatMul(x, w)  r = Abs(t)  y = MatMul(r, w) }"
    onnx.save(source := probing.model(text, w=np.ones((16, 16), "f")), "a.onnx")
    with upstream():
        onnx.save((probing.static if is_static else probing.dynamic)(source), "b.onnx")
    assert (
        ortquant_fixes.compare("a.onnx", "b.onnx", probing.samples(source), profile="arm").comparison.worst_cosine
        > 0.99
    )


def test_qnn_wants_fixed_shapes():
    source = model("y = Neg(x)", "float[0, 2] x, float[N] a, float[1] b, float[1] c, float[?] d")
    source.graph.input[2].type.tensor_type.shape.dim[0].dim_value = -1
    source.graph.input[3].type.tensor_type.ClearField("shape")
    assert offenders("qnn", source, binding=False) == ["input 'a', input 'b', input 'c' and 1 more."]
    with refuses(r"^There is no profile 'gpu'\. Choose among cpu, arm, tensorrt, qnn\.$"):
        hardware.hardware_named("gpu")


def test_encodings_are_found_under_the_float_models_names():
    source = model(
        """k = Constant<value = float {0.25}>()  a = QuantizeLinear(x, k, shifted)  b = QuantizeLinear(rows, s, int8)
        h_quantized = QLinearAdd(a, h_scale, big_scale)  c = QuantizeLinear(t, rows, int8)  d = QuantizeLinear(u, s)
        e = QuantizeLinear(v, one, int8)  y = DequantizeLinear(e, s, int8)  f = Mul(x, other_scale)""",
        **{name: np.float32([2]) for name in ("one", "h_scale", "big_scale", "other_scale")},
        h_zero_point=np.uint8([7]),
    )
    found = qdq.activation_encodings(source.graph)
    assert {name: (each.holder, each.scale.item(), each.zero_point.item()) for name, each in found.items()} == {
        "x": ("a", 0.25, 3),
        "h": ("h_quantized", 2, 7),
        "y": ("e", 2, 0),
    }
    assert qdq.scales(source.graph).keys() == {"k", "s", "rows", "one", "h_scale", "big_scale"}


def test_a_node_is_quantized_if_both_its_operands_are():
    source = model("a = DequantizeLinear(int8, s)  b = Gemm(a, a, x)  c = MatMul(a, x)  d = Add(a, a)  y = QGemm(x)")
    found = [[node.output[0] for node in nodes] for nodes in qdq.heavy_nodes(source.graph)]
    assert found == [["b", "y"], ["c"]]


@pytest.mark.parametrize(("count", "low", "high"), [(1, 0, 0), (6, 0, 5), (12, 2, 9), (100, 39, 60)])
def test_the_interval_of_a_median(count, low, high):
    assert timing.Speed.of(range(count)[::-1]) == timing.Speed((count - 1) / 2, low, high)


@pytest.mark.parametrize(("seconds", "pairs"), [(0, 6), (40, 10), (1e9, 200)])
def test_timing_takes_turns_until_the_time_is_up(seconds, pairs, monkeypatch):
    clock, fed = [100], []

    def runner(cost):
        def run(feed):
            clock[0] += cost
            fed.append(feed)
            return cost

        return SimpleNamespace(session=SimpleNamespace(seconds=run))

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    samples = SimpleNamespace(spread=lambda most: "abc"[:most])
    assert timing.time_against(runner(3), runner(1), samples, seconds) == timing.Speed(3, 3, 3)
    assert "".join(fed) == ("aabbcc" * pairs)[: 2 * pairs]


def test_a_runner_has_the_profiles_settings_and_names_what_fails():
    onnx.save(dense(), "m.onnx")
    settings = hardware.ARM.open(Path("m.onnx"), "it", 2).session.settings
    assert settings.threads == 2
    runner = hardware.QNN.open(Path("m.onnx"), "the model", 1)
    assert runner.session.settings.level == sessions.NONE
    with refuses(r"^Sample 3 makes the model fail: .*\['x'\].* Check the data") as caught:
        runner.run({}, source="Sample 3")
    assert caught.value.label == "the model"
    for domain, has_advice in (("example", True), ("", False)):
        source = dense()
        source.graph.node[1].domain, source.graph.node[1].op_type = domain, "Mystery"
        source.opset_import.append(helper.make_opsetid("example", 1))
        onnx.save(source, "m.onnx")
        with refuses("^onnxruntime cannot load it: .*Mystery") as caught:
            Runner(Path("m.onnx"), "it")
        assert str(caught.value).endswith(" Name its library with --custom-ops-library.") == has_advice


def test_the_size_of_a_model_counts_its_external_data():
    onnx.save(dense(32), "m.onnx", save_as_external_data=True, location="data")
    size = timing.model_bytes(Path("m.onnx"), onnx.load("m.onnx", load_external_data=False))
    assert size == Path("m.onnx").stat().st_size + Path("data").stat().st_size


@pytest.mark.parametrize("kind", ["input", "output"])
def test_models_with_other_interfaces_are_not_compared(kind):
    onnx.save(probing.model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "a.onnx")
    x, y = ("other", "y") if kind == "input" else ("x", "other")
    onnx.save(probing.model(f"g (float[2] {x}) => (float[2] {y}) {{ {y} = Neg({x}) }}"), "b.onnx")
    with refuses(rf"^'b.onnx' lacks the {kind} '[xy]'\. Is it made from 'a.onnx'"):
        ortquant_fixes.compare("a.onnx", "b.onnx", profile="qnn")


@needs_quantizer
def test_without_samples_only_a_profiles_rules_can_be_checked():
    source = model("q = QuantizeLinear(x, s, shifted)  y = DequantizeLinear(q, big, shifted)")
    source.graph.initializer.append(helper.make_tensor("big", TensorProto.FLOAT, [3], [9999, 1e4, 1]))
    source.graph.initializer[0].CopyFrom(helper.make_tensor("s", TensorProto.FLOAT, [], [0]))
    onnx.save(source, "a.onnx")
    for options in ({}, {"profile": "tensorrt", "target": "sqnr=3"}):
        with refuses(r"^Comparing needs samples\. Give them with --data\.$"):
            ortquant_fixes.compare("a.onnx", "a.onnx", **options)
    result = ortquant_fixes.compare("a.onnx", "a.onnx", profile="tensorrt")
    facts = result.comparison
    assert result.ok is True and result.verdict.endswith("It breaks 1 of the rules for tensorrt.")
    assert (facts.absurd_scales, facts.quantized_nodes, facts.float_nodes) == ({"s": "0", "big": "1e+04"}, 0, 0)
    assert facts.notes == ["Accuracy is measured on this machine's CPU. Speed on tensorrt is not judged."]
