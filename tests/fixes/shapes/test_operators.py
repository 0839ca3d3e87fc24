"""Each operator's inferred shape is held against the expected one, and all annotations against real runs.

In an expected shape, "?" is any symbol that the model's inputs do not have.
"""

import numpy as np
import onnx
import pytest
import sympy
from onnx import TensorProto, helper
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from shape_support import feed, model, shape
from support import false_annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.shapes import slices

HUGE = 2**63 - 1


def check(source, expected, sizes=(1, 2, 5), **values):
    annotated = SymbolicShapeInference.infer_shapes(source)
    assert shape(annotated) == expected
    for size in sizes:
        assert false_annotations(annotated, feed(source, size, values)) == []
    return annotated


@pytest.mark.parametrize(
    ("inputs", "constants", "body", "expected"),
    [
        ("float[N, 2, H, W] x", "int64[2] s = {8, 6}", "y = Resize<axes = [2, 3]>(x, , , s)", ["N", 2, 8, 6]),
        (
            "float[2, 2, H, W] x",
            "float[4] s = {1, 1, 2, 3}",
            "y = Resize<axes = [0, 1, 3, 2]>(x, , s)",
            [2, 2, "?", "?"],
        ),
        (
            "float[1, 1, H, W] x",
            "int64[4] s = {1, 1, 6, 8}",
            'y = Resize<keep_aspect_ratio_policy = "not_larger">(x, , , s)',
            [1, 1, "?", "?"],
        ),
    ],
    ids=["sizes", "scales", "aspect-ratio"],
)
def test_upstreams_rule_for_resize_is_not_trusted(inputs, constants, body, expected):
    """With symbolic sizes, onnx's own inference cannot show the rule to be wrong."""
    annotated = SymbolicShapeInference.infer_shapes(source := model(inputs, constants, body))
    assert shape(annotated)[2:] == expected[2:]
    assert false_annotations(annotated, feed(source, 1, {"x": np.ones((*[expected[1]] * 2, 3, 5))})) == []


NONE = "int64[0] none = {}"
OPERATORS = {
    "resize": ("float[3, 1, 2, 2] x", "float[4] s = {1, 1, 2, 2}", "y = Resize(x, , s)", [3, 1, 4, 4]),
    "split-evenly": ("float[N, 6] x", "", "y, z = Split<axis = 1, num_outputs = 2>(x)", ["N", 3]),
    "split-by-sizes": ("float[N, 6] x", "int64[2] s = {2, 4}", "y, z = Split<axis = 1>(x, s)", ["N", 2]),
    "squeeze": ("float[N, 1, 3] x", "int64[1] a = {1}", "y = Squeeze(x, a)", ["N", 3]),
    "squeeze-all": ("float[2, 1, 3] x", "", "y = Squeeze(x)", [2, 3]),
    "squeeze-a-symbol": ("float[N, 1, 3] x", "", "y = Squeeze(x)", None),
    "reduce-all": ("float[N, 3] x", NONE, "y = ReduceMean<keepdims = 0>(x, none)", []),
    "reduce-none": ("float[N, 3] x", NONE, "y = ReduceSum<noop_with_empty_axes = 1>(x, none)", ["N", 3]),
    "reshape-copies-a-size": ("float[N, 4] x", "int64[3] s = {0, 2, 2}", "y = Reshape(x, s)", ["N", 2, 2]),
    "allowzero": ("float[N, 0] x", "int64[2] s = {0, 3}", "y = Reshape<allowzero = 1>(x, s)", [0, 3]),
    "pad-axes": ("float[N, 3] x", "int64[2] p = {1, 2}, int64[1] a = {1}", "y = Pad(x, p, , a)", ["N", 6]),
    "einsum": ("float[N, 2] x, float[2, 3] z", "", 'y = Einsum<equation = "ij, jk -> ik">(x, z)', ["N", 3]),
    "einsum-batch": ("float[N, 2, 3] x", "", 'y = Einsum<equation = "...ij->...ji">(x)', ["N", 3, 2]),
    "einsum-implicit": ("float[N, 3] x", "", 'y = Einsum<equation = "ij">(x)', ["N", 3]),
    "einsum-unsorted": ("float[N, 3] x", "", 'y = Einsum<equation = "ji">(x)', ["?", "?"]),
    "einsum-ellipsis-last": ("float[2, N, 3] x", "", 'y = Einsum<equation = "i...->...i">(x)', ["?", "?", "?"]),
    "einsum-two-batches": (
        "float[N, 2, 3] x, float[N, 3] z",
        "",
        'y = Einsum<equation = "...ij,...j->...i">(x, z)',
        ["N", 2],
    ),
    "einsum-grows": ("float[N, 3] x, float[1, 3] z", "", 'y = Einsum<equation = "ij,ij->ij">(x, z)', ["?", "?"]),
    "einsum-stays": ("float[1, 3] x, float[N, 3] z", "", 'y = Einsum<equation = "ij,ij->ij">(x, z)', ["N", 3]),
    "einsum-batches": ("float[N, 3] x, float[1, 3] z", "", 'y = Einsum<equation = "...j,...j->...">(x, z)', ["?"]),
    "same-padding": (
        "float[1, 1, N] x",
        "",
        'y, i = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [2], strides = [2]>(x)',
        [1, 1, "floor(N/2 + 1/2)"],
    ),
    "float-range": ("float x", "float a = {0}, float b = {2.5}, float c = {1}", "y = Range(a, b, c)", [3]),
    "features": ("float[N, 4] x", "int64[2] i = {0, 1}", "y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", ["N", 2]),
    "features-of-a-vector": ("float[4] x", "int64[2] i = {0, 1}", "y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", [1, 2]),
    "features-by-a-matrix": (
        "float[N, 4] x, int64[2, 3] i",
        "",
        "y = ai.onnx.ml.ArrayFeatureExtractor(x, i)",
        ["N", 6],
    ),
    "scaler": ("float[N, 2] x", "", "y = ai.onnx.ml.Scaler<scale = [2.0], offset = [0.0]>(x)", ["N", 2]),
    "scan": (
        "float[2] s, float[3, 2, 3] x",
        "",
        "t, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [2], body = b (float[2] a, float[3, 2] e) => "
        "(float[2] r, float[3, 2] o) { r = Identity(a)  o = Neg(e) }>",
        [3, 3, 2],
    ),
    "sequence": ("float[N, 3] x, int64 i", "", "s = SplitToSequence<axis = 1>(x)  y = SequenceAt(s, i)", ["N", 1]),
    "broadcast": ("float[N, 1, 3] x, float[M, 1] z", "", "y = Add(x, z)", ["N", "M", 3]),
    "broadcast-symbols": ("float[N, K] x, float[M, K] z", "", "y = Add(x, z)", ["?", "K"]),
    "matmul-batches": ("float[N, 2, 3] x, float[M, 3, K] z", "", "y = MatMul(x, z)", ["?", 2, "K"]),
    "expand": ("float[N, 1] x, float[M, K] z", "", "s = Shape(z)  y = Expand(x, s)", ["?", "K"]),
}


@pytest.mark.parametrize(("inputs", "constants", "body", "expected"), OPERATORS.values(), ids=OPERATORS)
def test_operator(inputs, constants, body, expected):
    check(model(inputs, constants, body), expected)


RUN_TIME = {
    "split": ("float[N, 2] x, int64[2] a", "y, z = Split<axis = 1>(x, a)", ["N", "?"], {}),
    "topk": ("float[N, 3] x, int64[1] a", "y, i = TopK(x, a)", ["N", "?"], {}),
    "squeeze": ("float[2, 1, 3] x, int64[1] a", "y = Squeeze(x, a)", ["?", "?"], {}),
    "unsqueeze": ("float[3] x, int64[2] a", "y = Unsqueeze(x, a)", ["?", "?", "?"], {"a": [0, 1]}),
    "reduce": ("float[2, 3, 4] x, int64[2] a", "y = ReduceMax<keepdims = 0>(x, a)", ["?"], {"a": [0, 1]}),
    "reduce-keepdims": ("float[2, 3] x, int64[1] a", "y = ReduceL1(x, a)", ["?", "?"], {}),
    "slice-axes": ("float[4, 5] x, int64[1] a", "y = Slice(x, a, a, a)", ["?", "?"], {}),
    "tile": ("float[2, 3] x, int64[2] a", "y = Tile(x, a)", ["?", "?"], {}),
    "one-hot": ("int64[2] x, int64 a, float[2] v", "y = OneHot(x, a, v)", [2, "?"], {}),
    "one-hot-of-a-matrix": ("int64[N, 2] x, int64 a, float[2] v", "y = OneHot(x, a, v)", ["N", 2, "?"], {}),
    "slice-steps": ("float[4, 5] x, int64[1] a", "y = Slice(x, a, a, a, a)", ["?", "?"], {}),
    "fill": ("int64[2] a", "y = ConstantOfShape(a)", ["?", "?"], {}),
    "crop": ("float[N, 4] x, int64[1] a", "y = CenterCropPad<axes = [-1]>(x, a)", ["N", "?"], {}),
    "col2im": ("float[1, 1, 1] x, int64[2] a", "y = Col2Im(x, a, a)", [1, "?", "?", "?"], {}),
}


@pytest.mark.parametrize(("inputs", "body", "expected", "values"), RUN_TIME.values(), ids=RUN_TIME)
def test_sizes_that_arrive_at_run_time_leave_the_rank_known(inputs, body, expected, values):
    found = shape(annotated := SymbolicShapeInference.infer_shapes(source := model(inputs, "", body)))
    assert found[-2:] == expected[-2:] and len(found) == len(expected)
    assert false_annotations(annotated, feed(source, 2, values)) == []


def test_a_number_wins_a_broadcast_with_a_symbol():
    check(model("float[N, K] x, float[3, M] z", "", "y = Max(x, z)"), [3, "?"], sizes=(1, 3))


def test_an_uneven_split_of_a_symbol():
    check(model("float[N, 3] x", "", "y, z = Split<num_outputs = 2>(x)"), ["?", 3], sizes=(3, 4))


def test_an_optimizers_results_are_like_its_parameters():
    inputs = "float r, int64 t, float[2] a, float[3] b, float[2] da, float[3] db, float[2] ha, float[3] hb"
    body = "x, y, u, v = ai.onnx.preview.training.Adagrad(r, t, a, b, da, db, ha, hb)"
    annotated = SymbolicShapeInference.infer_shapes(model(inputs, "", body))
    assert [shape(annotated, name) for name in "xyuv"] == [[2], [3], [2], [3]]


def test_a_huge_constant_of_shape_is_not_built():
    source = model("float x", "int64[2] s = {1000000, 1000000}", "y = ConstantOfShape<value = int64[1] {1}>(s)")
    check(source, [10**6, 10**6], sizes=())


def test_the_same_broadcast_gives_the_same_symbol():
    source = model(
        "float[N] a, float[M] b, float[K] c", "", "p = Add(a, b)  q = Mul(b, a)  r = Sub(p, a)  y = Add(r, c)"
    )
    found = probing.inferred(source)
    assert found["p"] == found["q"] == found["r"] != found["y"]


def test_an_input_size_of_minus_one_becomes_a_symbol():
    source = model("float[0, 1, 2] x", "", "y = Neg(x)")
    source.graph.input[0].type.tensor_type.shape.dim[2].dim_value = -1
    check(source, [0, 1, "?"], sizes=())


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slices_positions_are_onnxruntimes(step):
    source = model("int64[5] x, int64[1] a, int64[1] b, int64[1] c", "int64[1] z = {0}", "y = Slice(x, a, b, z, c)")
    session = probing.onnxruntime.InferenceSession(source.SerializeToString(), providers=["CPUExecutionProvider"])
    for start in (-7, -5, -1, 0, 2, 4, 5, 9):
        for end in (-HUGE, -6, -5, -1, 0, 1, 5, 9, HUGE):
            arrays = (np.int64(each) for each in (range(5), [start], [end], [step]))
            (wanted,) = session.run(None, dict(zip("xabc", arrays, strict=True)))
            assert list(slices.indices(5, start, end, step)) == wanted.tolist()


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [
        (0, HUGE, 1, "N"),
        (0, 3, 1, "Min(3, N)"),
        (-3, HUGE, 1, "N - Max(0, N - 3)"),
        (0, HUGE, 2, "floor(N/2 + 1/2)"),
        (-1, -HUGE, -1, "N"),
        (2, -HUGE, -1, "Min(2, N - 1) + 1"),
        (HUGE, -HUGE, -2, "floor(N/2 + 1/2)"),
        (-3, 4, 1, "-Max(0, N - 3) + Min(4, N)"),
    ],
)
def test_the_length_of_a_slice_of_a_symbol(start, end, step, expected):
    constants = f"int64[1] a = {{{start}}}, int64[1] b = {{{end}}}, int64[1] z = {{1}}, int64[1] c = {{{step}}}"
    check(model("float[2, N] x", constants, "y = Slice(x, a, b, z, c)"), [2, expected])


def test_sizes_are_compared_by_trying_numbers():
    n, m = sympy.symbols("n m", integer=True, positive=True)
    assert slices.same(n // 2 + (n + 1) // 2, n) and slices.same((n * n - 1) / (n - 1), n + 1)
    assert not any(slices.same(n, other) for other in (m, -n, n + sympy.Rational(1, 2), sympy.Min(n, 512)))


def test_a_slice_with_attributes():
    source = model("float[2, N] x", "", "y = Slice<starts = [-3], ends = [4], axes = [1]>(x)", opset=9)
    check(source, [2, "-Max(0, N - 3) + Min(4, N)"])


NUMBERS = """int64[1] one = {1}, int64[1] two = {2}, int64[1] seven = {7}, int64[1] minus = {-1}, float[1] half = {0.5},
    int64[2, 2] m = {1, 2, 3, 4}, int64[1] zero = {0}, int64 first = {0}, int64[1] big = {300}"""
VALUES = {
    "negative-quotient": ("a = Neg(seven)  b = Div(a, two)  s = Neg(b)", [3]),
    "symbolic-quotient": ("s = Div(n, two)", ["floor(N/2)"]),
    "negative-symbolic-quotient": ("a = Neg(n)  b = Div(a, two)  s = Neg(b)", ["-ceiling(-N/2)"]),
    "floats": ("a = Cast<to = 1>(seven)  b = Mul(a, half)  c = Add(b, half)  s = Cast<to = 7>(c)", [4]),
    "a-size-is-not-minus-one": ("e = Equal(n, minus)  s = Where(e, one, n)", ["N"]),
    "a-size-may-be-two": ("e = Equal(n, two)  s = Where(e, one, seven)", ["?"]),
    "equal-numbers": ("e = Equal(two, two)  s = Where(e, one, seven)", [1]),
    "booleans": ("b = Cast<to = 9>(seven)  s = Cast<to = 7>(b)", [1]),
    "overflow": ("b = Cast<to = 2>(big)  s = Cast<to = 7>(b)", ["?"]),
    "column": ("s = Gather<axis = 1>(m, first)", [1, 3]),
    "row": ("s = Gather(m, first)", [1, 2]),
    "transposed": ("a = Transpose<perm = [1, 0]>(m)  s = Reshape(a, minus)", [1, 3, 2, 4]),
    "joined": ("a = Concat<axis = 1>(m, m)  s = Gather(a, first)", [1, 2, 1, 2]),
    "sliced": ("a = Slice(m, one, two, one)  s = Reshape(a, minus)", [2, 4]),
    "product": ("a = Concat<axis = 0>(n, two)  s = ReduceProd(a)", ["2*N"]),
    "filled": ("s = ConstantOfShape<value = int64[1] {3}>(two)", [3, 3]),
    "part-of-a-shape": ("s = Shape<start = 1, end = 2>(x)", [3]),
    "whole-shape": ("s = Shape(x)", ["N", 3, 2]),
}


@pytest.mark.parametrize(("body", "expected"), VALUES.values(), ids=VALUES)
def test_values_that_become_a_shape(body, expected):
    # Upstream cannot infer the Add. Only after such a node do we track more values than it does.
    body = f"mixed = Add(p, q)  n = Shape<end = 1>(x)  {body}  y = ConstantOfShape(s)"
    check(model("float[N, 3, 2] x, float[P] p, float[Q] q", NUMBERS, body), expected)


def loop(step, carried="float[2, 3] x"):
    body = f"""y, all = Loop(n, c, x) <body = b (int64 i, bool d, float v) => (bool e, float w, float z) {{
        e = Identity(d)  {step}  z = Neg(k) }}>"""
    source = model(f"{carried}, int64 n, bool c, float[4] k", "int64[1] zero = {0}", body)
    graph = source.graph.node[0].attribute[0].g
    for value in (graph.input[2], *graph.output[1:]):
        value.type.tensor_type.ClearField("shape")
    return source


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("w = Neg(v)", [2, 3]),
        ("w = Concat<axis = 0>(v, x)", ["?", 3]),
        ("w = Transpose(v)", ["?", "?"]),
        ("w = ReduceSum(v, zero)", ["?", 3]),
        ("w = Unsqueeze(v, zero)", None),
    ],
    ids=["same", "grows", "alternates", "shrinks-once", "gains-an-axis"],
)
def test_a_loops_shapes_hold_for_any_number_of_iterations(step, expected):
    annotated = check(source := loop(step), expected, sizes=())
    assert shape(annotated, "all") == ["?", 4]
    for iterations in (0, 1, 2, 3):
        assert false_annotations(annotated, feed(source, 1, {"n": iterations})) == []


def test_a_loop_may_have_no_condition():
    source = loop("w = Neg(v)")
    source.graph.node[0].input[1] = ""
    annotated = check(source, [2, 3])
    condition = annotated.graph.node[0].attribute[0].g.input[1]
    assert condition.type == helper.make_tensor_type_proto(TensorProto.BOOL, [])


@pytest.mark.parametrize(("other", "expected"), [("x", [2, 3]), ("z", None)])
def test_an_if_has_a_rank_only_if_both_branches_agree(other, expected):
    body = f"""y = If(c) <then_branch = a () => (float[A, B] u) {{ u = Neg(x) }},
        else_branch = b () => (float[C, D] v) {{ v = Neg({other}) }}>"""
    source = model("float[2, 3] x, float[2] z, bool c", "", body)
    source.graph.node[0].attribute[1].g.output[0].type.tensor_type.ClearField("shape")
    check(source, expected)


@pytest.mark.parametrize(
    ("start", "expected"),
    [("SequenceEmpty()", 2), ("SequenceConstruct(x)", 2), ("SequenceConstruct(z)", None)],
    ids=["empty", "same-rank", "other-rank"],
)
def test_a_sequence_has_a_rank_only_if_its_elements_agree(start, expected):
    body = f"s = {start}  t = SequenceInsert(s, x)  y = SequenceAt(t, i)"
    found = shape(SymbolicShapeInference.infer_shapes(model("float[2, 3] x, float[2] z, int64 i", "", body)))
    assert (found and len(found)) == expected


def test_a_functions_result_is_inferred_from_its_body():
    source = probing.model(
        """g (float[N, 4] x) => (float[A, B] y) { t = local.F(x)  u = local.F(x)  y = Neg(t) }
        <domain: "local", opset_import: ["": 17]> F (a) => (b) {
        s = Shape<end = 1>(a)  n = NonZero(a)  k = Shape<start = 1>(n)  j = Concat<axis = 0>(s, k)
        b = ConstantOfShape(j) }"""
    )
    found = probing.inferred(source)
    assert len(found["t"]) == 2 and found["t"][1] != found["u"][1]


def test_a_local_function_is_not_taken_for_the_operator_of_its_name():
    source = probing.model("""g (float[2, 3] x) => (float[A, B] y) { y = local.Transpose(x) }
        <domain: "local", opset_import: ["": 17]> Transpose (a) => (b) { b = Neg(a) }""")
    assert probing.inferred(source)["y"] == [2, 3]


def test_an_unknown_operator_gets_what_is_declared_or_else_a_guess():
    source = model("int32[2, 3] x", "", "t = example.Mystery(x)  y = Neg(t)")
    guessed = SymbolicShapeInference.infer_shapes(source, guess_output_rank=True)
    assert shape(guessed) == ["?", "?"] and guessed.graph.output[0].type.tensor_type.elem_type == TensorProto.INT32
    source.graph.value_info.append(helper.make_tensor_value_info("t", TensorProto.FLOAT, [7, -1, 0]))
    declared = SymbolicShapeInference.infer_shapes(source, guess_output_rank=True)
    assert shape(declared) == [7, "?", 0] and declared.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT


def test_an_incomplete_inference_gives_what_it_found():
    with pytest.raises(ValueError, match=r"Mystery.* are unknown\. Declare them in the model") as caught:
        SymbolicShapeInference.infer_shapes(model("float[2] x", "", "t = Neg(x)  y = example.Mystery(t)"))
    assert [value.name for value in caught.value.model.graph.value_info] == ["t"]


def test_a_model_of_only_ml_operators_gains_no_opset():
    source = model("float[N, 2] x", "", "y = ai.onnx.ml.Binarizer(x)")
    del source.opset_import[0]
    assert check(source, ["N", 2], sizes=()).opset_import == source.opset_import


@pytest.mark.parametrize(
    ("declared", "start", "expected"),
    [([0, -1], "", [0, "?"]), (["A", 3], "", ["?", 3]), (["A", 3], "t = Add(p, q)", ["A", 3]), ([6], "", ["?", "?"])],
    ids=["numbers", "a-symbol-as-upstream", "a-symbol-after-a-repair", "another-rank"],
)
def test_what_an_output_declares_fills_in_the_unknown(declared, start, expected):
    source = model("float[6] x, int64[2] s, float[P] p, float[Q] q", "", f"{start}  y = Reshape(x, s)")
    source.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, declared))
    annotated = check(source, expected, sizes=())
    assert annotated.graph.value_info[-1].type == annotated.graph.output[0].type


def test_a_declared_size_yields_to_an_inferred_one():
    source = model("float[N, 3] x", "", "y = Neg(x)")
    source.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 4]))
    check(source, ["N", 3], sizes=())


@pytest.mark.parametrize("operator", ["Add", "Max", "Concat<axis = 1>"])
def test_auto_merge_gives_one_symbol_to_sizes_that_meet(operator):
    source = model("float[N, 2] x, float[M, 2] z", "", f"y = {operator}(x, z)")
    merged = SymbolicShapeInference.infer_shapes(source, auto_merge=True)
    (symbol,) = {value.type.tensor_type.shape.dim[0].dim_param for value in (*merged.graph.input, *merged.graph.output)}
    assert symbol in ("N", "M")


def test_verbose_inference_logs_each_node(caplog):
    source = model("float[N] x", "float[1] w = {1}", "t = Add(x, w)  y = example.Mystery(t)")
    source.graph.node[0].name = "sum"
    unknown = "The type of y, from the Mystery node that gives 'y', is unknown"
    details = [
        "Add: sum",
        "  Input 0: x",
        "  Input 1: w (initializer)",
        "  t: ['N'] FLOAT",
        "Mystery: ",
        "  Input 0: t",
    ]
    for verbose, expected in ((0, []), (2, [unknown]), (3, [*details, unknown])):
        caplog.clear()
        with caplog.at_level("DEBUG", SymbolicShapeInference.__module__), pytest.raises(ValueError, match="Mystery"):
            SymbolicShapeInference.infer_shapes(source, verbose=verbose)
        assert caplog.messages == expected


def test_sparse_initializers_are_inferred_on_a_copy():
    source = model("float[6] x", "", "y = Reshape(x, s)")
    values, indices = (onnx.numpy_helper.from_array(np.int64(each), "s") for each in ([2, 3], [0, 1]))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    check(source, [2, 3])
    assert len(source.graph.sparse_initializer) == 1


@pytest.mark.parametrize(
    ("other", "dims", "expected"), [("Abs(x)", "N, 3", ["N", 3]), ("ReduceSum<keepdims = 0>(x)", "", None)]
)
def test_an_if_keeps_the_shape_on_which_its_branches_agree(other, dims, expected):
    body = f"""y = If(c) <then_branch = a () => (float[N, 3] u) {{ u = Neg(x) }},
        else_branch = b () => (float{f"[{dims}]" if dims else ""} v) {{ v = {other} }}>"""
    source = model("bool c, float[N, 3] x", "", body)
    for condition in (False, True):
        check(source, expected, c=condition)


def test_a_slice_by_run_time_bounds_keeps_the_sizes_of_the_other_axes():
    check(model("float[N, 5] x, int64[1] a", "int64[1] last = {1}", "y = Slice(x, a, a, last)"), ["N", "?"])
