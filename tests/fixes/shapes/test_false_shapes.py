"""Which of upstream's shape rules are skipped. Skipping too few states false shapes, and too many costs its bytes."""

import pytest
from onnx import TensorProto, helper
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from shape_support import feed, model, shape
from support import false_annotations

from ortquant_fixes.fixes.shapes import false_shapes, second_opinions

BODY = "body = b (float[2] a, float[{0}] e) => (float[2] r) {{ r = Identity(a) }}"
FILL = "y = ConstantOfShape<value = {}[1] {{1}}>(s)"
RULES = {
    "split-even": ("float[N, 6] x", "", "y, z = Split<axis = 1, num_outputs = 2>(x)", False),
    "split-symbol": ("float[N, 6] x", "", "y, z = Split<num_outputs = 2>(x)", True),
    "split-symbol-last": ("float[6, N] x", "", "y, z = Split<axis = 1, num_outputs = 2>(x)", True),
    "split-in-one": ("float[N, 6] x", "", "y = Split<num_outputs = 1>(x)", False),
    "split-known-sizes": ("float[N, 6] x", "int64[2] s = {2, 4}", "y, z = Split<axis = 1>(x, s)", False),
    "split-given-sizes": ("float[N, 6] x, int64[2] s", "", "y, z = Split<axis = 1>(x, s)", True),
    "squeeze-known-axes": ("float[N, 1] x", "int64[1] a = {1}", "y = Squeeze(x, a)", False),
    "squeeze-given-axes": ("float[2, 1] x, int64[1] a", "", "y = Squeeze(x, a)", True),
    "squeeze-numbers": ("float[2, 1] x", "", "y = Squeeze(x)", False),
    "squeeze-symbols": ("float[N, 1] x", "", "y = Squeeze(x)", True),
    "reduce-axes": ("float[N, 3] x", "int64[1] a = {1}", "y = ReduceSum(x, a)", False),
    "reduce-no-axes": ("float[N, 3] x", "int64[0] a = {}", "y = ReduceSum(x, a)", True),
    "reshape-zero": ("float[N, 4] x", "int64[2] s = {0, 4}", "y = Reshape(x, s)", False),
    "allowzero-unused": ("float[N, 4] x", "int64[2] s = {-1, 2}", "y = Reshape<allowzero = 1>(x, s)", False),
    "allowzero-used": ("float[N, 0] x", "int64[2] s = {0, 3}", "y = Reshape<allowzero = 1>(x, s)", True),
    "resize-scales": ("float[N, 2] x", "float[2] s = {1, 2}", "y = Resize(x, , s)", False),
    "resize-sizes": ("float[2, 2] x", "int64[2] s = {2, 4}", "y = Resize(x, , , s)", False),
    "resize-one-size": ("float[2] x", "int64[1] s = {4}", "y = Resize(x, , , s)", False),
    "resize-empty-sizes": ("float[N, 2] x", "float[2] s = {1, 2}, int64[0] e = {}", "y = Resize(x, , s, e)", True),
    "resize-stretch": (
        "float[2, 2] x",
        "int64[2] s = {2, 4}",
        'y = Resize<keep_aspect_ratio_policy = "stretch">(x, , , s)',
        False,
    ),
    "scan-first-axis": (
        "float[2] s, float[3, 5] x",
        "",
        f"y = Scan(s, x) <num_scan_inputs = 1, {BODY.format(5)}>",
        False,
    ),
    "scan-last-axis": (
        "float[2] s, float[3, 5] x",
        "",
        f"y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [-1], {BODY.format(3)}>",
        False,
    ),
    "scan-repeated-size": (
        "float[2] s, float[3, 5, 3] x",
        "",
        f"y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [2], {BODY.format('3, 5')}>",
        True,
    ),
    "scan-neighbouring-size": (
        "float[2] s, float[3, 3, 5] x",
        "",
        f"y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], {BODY.format('3, 5')}>",
        False,
    ),
    "fill-small": ("float x", "int64[2] s = {1024, 1024}", FILL.format("int64"), False),
    "fill-large": ("float x", "int64[2] s = {1024, 1025}", FILL.format("int64"), True),
    "fill-floats": ("float x", "int64[2] s = {1024, 1025}", FILL.format("float"), False),
    "fill-default": ("float x", "int64[2] s = {1024, 1025}", "y = ConstantOfShape(s)", False),
    "features": ("float[N, 4] x, int64[2] i", "", "y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", False),
    "features-of-a-vector": ("float[4] x, int64[2] i", "", "y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", True),
    "gather-nd": ("float[2, 3] x, int64[2, 1] i", "", "y = GatherND(x, i)", False),
    "gather-nd-batches": ("float[2, 3] x, int64[2, 1] i", "", "y = GatherND<batch_dims = 1>(x, i)", True),
    "pad": ("float[3] x", "int64[2] p = {1, 2}, float v = {1}", "y = Pad(x, p, v)", False),
    "slice-given-ends": ("float[5] x, int64[1] a", "int64[1] o = {0}", "y = Slice(x, a, a, o)", False),
    "slice-given-steps": ("float[5] x, int64[1] a", "int64[1] o = {0}", "y = Slice(x, o, o, o, a)", True),
    "sequence-of-one-size": (
        "float[4] x, int64 i",
        "int64[1] s = {4}",
        "q = SplitToSequence(x, s)  y = SequenceAt(q, i)",
        False,
    ),
    "sequence-of-two-sizes": (
        "float[4] x, int64 i",
        "int64[2] s = {1, 3}",
        "q = SplitToSequence(x, s)  y = SequenceAt(q, i)",
        True,
    ),
    "sequence-of-a-given-size": (
        "float[4] x, int64 i, int64[1] s",
        "",
        "q = SplitToSequence(x, s)  y = SequenceAt(q, i)",
        True,
    ),
}


@pytest.mark.parametrize(("inputs", "constants", "body", "is_skipped"), RULES.values(), ids=RULES)
def test_whether_a_rule_is_skipped(inputs, constants, body, is_skipped, monkeypatch):
    source, answers = model(inputs, constants, body), set()
    operator = source.graph.node[0].op_type
    decide = false_shapes._UNRELIABLE[operator]

    def noting(view, node):
        answers.add(answer := bool(decide(view, node)))
        return answer

    monkeypatch.setitem(false_shapes._UNRELIABLE, operator, noting)
    SymbolicShapeInference.infer_shapes(source)
    assert answers == {is_skipped}


def tensor(*dims, kind=TensorProto.FLOAT):
    return helper.make_tensor_type_proto(kind, dims)


@pytest.mark.parametrize(
    ("first", "second", "contradicts"),
    [
        (tensor(2, "N"), tensor(2, 5), False),
        (tensor(2, 3), tensor(2, 5), True),
        (tensor(2), tensor(2, 1), True),
        (tensor(2), tensor(2, kind=TensorProto.INT64), True),
        (tensor(2), helper.make_tensor_type_proto(TensorProto.FLOAT, None), False),
        (tensor(2), tensor(3, kind=TensorProto.UNDEFINED), False),
        (tensor(2), helper.make_sequence_type_proto(tensor(2)), True),
    ],
)
def test_only_two_different_facts_contradict_each_other(first, second, contradicts):
    assert false_shapes._contradicts(first, second) is false_shapes._contradicts(second, first) is contradicts


@pytest.mark.parametrize(("operator", "states"), [("Adagrad", 1), ("Momentum", 1), ("Adam", 2)])
def test_each_result_of_an_optimizer_is_like_one_of_its_parameters(operator, states):
    node = helper.make_node(operator, ["rate", "step", "a", "b", "c", "more"], list(map(str, range(3 + 3 * states))))
    assert [second_opinions.like_input(node, index) for index in range(len(node.output))] == ["a", "b", "c"] * (
        1 + states
    )


def test_a_loop_loosens_each_carried_value_on_its_own():
    body = """same, y, rows = Loop(n, , x, x) <body = b (int64 i, bool c, float[2, 3] u, float[2, 3] v) =>
        (bool d, float[A, B] kept, float[C, D] grown, float[E, F] row) {
        d = Identity(c)  kept = Neg(u)  grown = Concat<axis = 1>(v, x)  row = Transpose(u) }>"""
    annotated = SymbolicShapeInference.infer_shapes(source := model("float[2, 3] x, int64 n", "", body))
    assert [shape(annotated, name) for name in ("same", "y", "rows")] == [[2, 3], [2, "?"], ["?", 3, 2]]
    for count in (1, 3):
        assert false_annotations(annotated, feed(source, 1, {"n": count})) == []


def test_an_if_keeps_the_rank_only_of_the_results_on_which_its_branches_agree():
    body = """y, odd = If(c) <then_branch = a () => (float[2, 3] p, float[2, 3] q) { p = Neg(x)  q = Abs(x) },
        else_branch = b () => (float[2, 3] r, float s) { r = Abs(x)  s = ReduceMax<keepdims = 0>(x) }>"""
    annotated = SymbolicShapeInference.infer_shapes(model("float[2, 3] x, bool c", "", body))
    assert (shape(annotated), shape(annotated, "odd")) == ([2, 3], None)
