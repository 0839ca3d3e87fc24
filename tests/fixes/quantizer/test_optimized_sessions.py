"""Tests of the fixes in `fixes/quantizer/optimized_sessions.py`."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from fix_support import ignores_warnings, rows_of_width, square, with_scalars, with_step
from onnxruntime.quantization import QuantType
from support import assert_close, assert_parity, needs_quantizer, no_warning, op_types, python, run, warns

from ortquant_fixes.accuracy.check import without_repair
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import planner
from ortquant_fixes.fixes.quantizer import optimized_sessions
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]
UNEQUAL = np.random.default_rng(0).normal(size=(4, 4)).astype("f") * np.outer([1, 9, 3, 1], [1, 3, 1, 9]).astype("f")


def with_axis(layer, axis, output_is_quantized, **options):
    """A layer with a square weight, and its quantized form with scales along `axis`."""
    operator, weight = layer.partition("<")[0], UNEQUAL
    if layer == "Conv":
        weight = UNEQUAL.reshape(4, 4, 1)
    elif layer == "Batched":
        layer, operator, weight = "MatMul", "MatMul", np.stack([UNEQUAL, UNEQUAL.T])
    shape = "3, 4" if operator == "Gemm" else "2, 4, 4"
    source = probing.model(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = {layer}(x, w) }}", w=weight)
    extra = {
        "TensorQuantOverrides": {"w": [{"quant_type": QuantType.QInt8, "axis": axis}]},
        "OpTypesToExcludeOutputQuantization": [] if output_is_quantized else [operator],
        **options,
    }
    return source, probing.static(source, activation_type=QuantType.QUInt8, reduce_range=True, extra_options=extra)


@pytest.mark.parametrize("pair_on_weight", [False, True])
@pytest.mark.parametrize(
    ("layer", "axis", "output_is_quantized"),
    [
        ("MatMul", 0, False),
        ("Batched", 2, False),
        ("Batched", 1, False),
        ("Gemm", 0, True),
        ("Gemm", 0, False),
        ("Gemm<transB = 1>", 1, True),
        ("Conv", 1, True),
    ],
)
def test_scales_along_another_axis_are_not_fused(layer, axis, output_is_quantized, pair_on_weight):
    with warns("no integer kernel takes scales along that axis"):
        source, result = with_axis(layer, axis, output_is_quantized, AddQDQPairToWeight=pair_on_weight)
    assert_close(source, result, optimize=True)


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
def test_the_newest_optimizer_itself_checks_the_axis_of_a_matmul_with_a_quantized_output():
    source, result = with_axis("MatMul", 0, True)
    assert_close(source, result, optimize=True)
    assert ("Max" in op_types(result)) == release_is("<1.32")


@pytest.mark.parametrize(
    ("layer", "axis", "output_is_quantized"),
    [
        ("MatMul", 1, False),
        ("MatMul", -1, True),
        ("Gemm", 1, True),
        ("Gemm<transB = 1>", 0, True),
        ("Conv", 0, True),
        ("Conv", 1, False),
    ],
)
def test_scales_that_do_no_harm_keep_upstreams_nodes(layer, axis, output_is_quantized):
    with no_warning():
        assert_parity(lambda: onnx.GraphProto(node=with_axis(layer, axis, output_is_quantized)[1].graph.node))


def test_a_loop_that_reads_a_moved_tensor_loads_in_the_operator_format():
    """In a process of its own, as the fault ends it."""
    done = python(
        "-c",
        '''
import ortquant_fixes.apply
from ortquant_fixes.fixes import probing
text = """g (float[4, 4] x) => (float[4, 4] y) <int64 n = {2}, bool on = {1}, int64[1] a = {0}, int64[1] b = {4}> {
    h = MatMul(x, w)  t = Slice(h, a, b)
    y = Loop(n, on, x) <body = body (int64 i, bool c, float[4, 4] u) => (bool d, float[4, 4] v) {
        d = Identity(c)  v = Sub(u, t) }> }"""
source = probing.model(text, w=(4, 4))
print(probing.differs(source, probing.operators(source), optimize=True))
''',
    )
    assert done.stdout.strip() == "False", done.stderr


def test_an_unread_output_of_a_needed_node_gets_a_reader():
    text = "g (float[2, 4] x) => (float[2, 2] y) { y, rest = Split<axis = 1>(x)  a = Neg(rest)  b = Neg(a) }"
    source = probing.model(text)
    result = onnx.ModelProto.FromString(source.SerializeToString())
    optimized_sessions._remove_unread_outputs(result.graph)
    assert op_types(result) == ["Split", "Size", "Cast"] and result.graph.node[1].input == ["rest"]
    assert_close(source, result, 0)


@pytest.mark.parametrize(("rows", "read"), [("2", "q"), ("N", "y")])
def test_a_shape_that_the_session_folds_reads_the_integers(rows, read):
    body = "q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)  dims = Shape(y)"
    source = probing.model(f"g (float[{rows}, 4] x) => (float[?, 4] y, int64[2] dims) {{ {body} }}", s=np.array(1, "f"))
    optimized_sessions._remove_unread_outputs(source.graph)
    assert source.graph.node[-1].input == [read]


def test_a_folded_shape_does_not_spoil_later_runs():
    text = """g (float[2, 4] x) => (float[2, 8] a, float[2, 8] y) {
        h = Gemm(x, w, b)  dims = Shape(h)  a = Reshape(h, dims)
        again = Shape(h)  g = Reshape(h, again)  y = MatMul(g, v) }"""
    result = probing.static(probing.model(text, w=(4, 8), b=(8,), v=(8, 8)), extra_options={"UseQDQContribOps": True})
    assert optimized_sessions._repeats_its_results(result, result.SerializeToString())


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
@pytest.mark.parametrize("quantize", [probing.static, probing.operators])
def test_a_preprocessed_float16_normalization_gives_the_same_on_every_run(quantize):
    """On 1.18, preprocessing expands it into nodes of which some are unread."""
    text = """g (float16[2, 8] x) => (float16[2, 8] y) {
        n = LayerNormalization(x, gain)  h = MatMul(n, w)  y = Add(h, n) }"""
    source = probing.model(text, gain=np.ones(8, "f2"), w=np.eye(8, dtype="f2"))
    result = quantize(probing.preprocessed(source))
    assert optimized_sessions._repeats_its_results(result, result.SerializeToString())
    assert run(result, probing.samples(source)[0])[0].shape == (2, 8)


@pytest.mark.filterwarnings("ignore::ortquant_fixes.OrtQuantWarning")
@pytest.mark.parametrize("weight_type", [QuantType.QUInt8, QuantType.QInt8])
def test_a_left_operand_with_a_scale_per_column_runs(weight_type):
    source = probing.model("g (float[4, 4] x) => (float[4, 4] y) { y = MatMul(w, x) }", w=UNEQUAL)
    extra = {"QDQOpTypePerChannelSupportToAxis": {"MatMul": 1}}
    types = {"activation_type": QuantType.QUInt8, "weight_type": weight_type}
    assert_close(source, probing.static(source, per_channel=True, extra_options=extra, **types), optimize=True)


PAIR = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"


@pytest.mark.parametrize(
    ("body", "offered"),
    [
        ("t = Transpose(d)  i = Identity(t)  y = Neg(i)", ["t", "i"]),
        ("i = Identity(d)  y = Neg(i)", []),
        ("n = Neg(d)  y = Transpose(n)", []),
        ("y = Transpose(x)", []),
        ("t = Transpose(d)  r = QuantizeLinear(t, s, z)  y = DequantizeLinear(r, s, z)", []),
    ],
    ids=["moved", "not-moved", "computed", "never-quantized", "has-a-pair"],
)
def test_a_pair_is_written_after_values_that_were_only_moved(body, offered):
    source, asked = with_scalars(f"{PAIR}  {body}"), []
    result = copy_of(source)
    assert not optimized_sessions._write_pairs(result, lambda *_: False) and result == source
    assert optimized_sessions._write_pairs(result, lambda *choice: not asked.append(choice)) == bool(offered)
    assert asked == [(name, onnx.TensorProto.INT8) for name in offered]
    assert len(result.graph.node) == len(source.graph.node) + 2 * len(offered)
    assert_close(source, result, 0)


def test_only_a_moved_tensor_that_a_branch_reads_gets_a_pair():
    body = """t = Transpose(d)  other = Transpose(d)  y = If(c) <
        then_branch = a () => (float[4, 4] u) { u = Neg(t) }, else_branch = b () => (float[4, 4] v) { v = Neg(x) }>"""
    source = with_scalars(f"{PAIR}  {body}", c=np.array(True))
    optimized_sessions._write_captured_pairs(SimpleNamespace(model=source, graph=source.graph))
    assert op_types(source).count("DequantizeLinear") == 2


def test_nodes_that_nothing_reads_are_removed():
    source = with_scalars(f"{PAIR}  n = Neg(x)  r = QuantizeLinear(x, s, z)  y = DequantizeLinear(r, s, z)")
    optimized_sessions._remove_unread_outputs_if_harmful(SimpleNamespace(graph=source.graph))
    assert [node.output[0] for node in source.graph.node] == ["r", "y"]


@pytest.mark.parametrize("shape", ["2, 4", "N, 4"])
def test_a_harmless_unread_pair_keeps_upstreams_bytes(shape):
    text = f"g (float[{shape}] x) => (float[?, 1] y) {{ y, unread = Split<axis = 1>(x, sizes) }}"
    source = probing.model(text, sizes=np.array([1, 3], np.int64))

    def nodes():
        return onnx.GraphProto(node=probing.static(source).graph.node)

    assert_parity(nodes)


@pytest.mark.parametrize(
    ("inputs", "body", "has_one_plan"),
    [
        ("float[N, 4] x", "y = Neg(x)", True),
        ("float[N, M] x", "y = Neg(x)", False),
        ("bool x", "y = If(x) <then_branch = a () => (float u) {}, else_branch = b () => (float v) {}>", False),
    ],
)
def test_a_few_runs_stand_for_all_only_if_the_batch_size_alone_varies(inputs, body, has_one_plan):
    source = probing.model(f"g ({inputs}) => (float y) {{ {body} }}")
    assert optimized_sessions._has_one_memory_plan(source.graph) is has_one_plan


def test_a_clip_of_a_computed_tensor_stays():
    assert not optimized_sessions._rewrite_clipped_inputs(with_scalars("n = Neg(x)  y = Clip(n, low, high)"))


@pytest.mark.parametrize(
    ("clip", "is_rewritten"),
    [("Clip(x, low)", True), ("Clip(x, , low)", True), ("Clip(x)", False), ("Clip(n, low)", False)],
)
def test_only_a_clip_of_an_input_with_a_bound_becomes_max_and_min(clip, is_rewritten):
    source, result = (rows_of_width(f"n = Neg(x)  y = {clip}", low=np.array(0.5, "f")) for _ in range(2))
    assert optimized_sessions._rewrite_clipped_inputs(result) == is_rewritten == ("Clip" not in op_types(result))
    assert_close(source, result, 0)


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
    result = copy_of(source := square(body))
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
    with without_repair():  # Calibration on so few random numbers ruins the result at times.
        probing.static(probing.model(f"g ({inputs}) => (float[?, 4] y) {{ {body} }}", w=(4, 4)))
    assert found == [is_spoilt]
