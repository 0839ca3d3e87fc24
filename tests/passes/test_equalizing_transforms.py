"""Each model gets a random shift and scale, whether that helps or not, and must still give its results."""

from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import graphs, op_types, run

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph.dataflow import Dataflow
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.passes.equalization.transforms import Transform, find_fold, nodes_needed, rewritten, usual_peak
from ortquant_fixes.passes.layer_groups import find_groups

SHAPES = {"w": (8, 8), "v": (8, 8), "u": (8, 8), "a": (8,), "b": (8,), "c": (8,), "grid": (4, 8), "wide": (8, 16)}
SHAPES |= {"k": (8, 8, 3, 3), "k1": (8, 8, 1, 1), "depthwise": (16, 1, 3, 3), "grouped": (8, 4, 1, 1), "map": (8, 1, 1)}
SHAPES |= {"halves": (8, 4, 1, 1)}
CONSTANTS = {
    "two": np.array(2, np.float32),
    "flat": np.int64([-1, 8]),
    "yes": np.array(True),
    "n": np.array(2, np.int64),
}
CONSTANTS |= {"positive": np.linspace(1, 2, 8, dtype=np.float32)}
SEQUENCE, IMAGE = "float[2, 4, 8] x", "float[1, 8, 8, 8] x"


def build(body, inputs=SEQUENCE, outputs="float[A, B, C] y", **options):
    words = set(body.replace(",", " ").replace("(", " ").replace(")", " ").split())
    weights = {name: value for name, value in (SHAPES | CONSTANTS).items() if name in words}
    model = probing.model(f"g ({inputs}) => ({outputs}) {{ {body} }}", **options, **weights)
    return onnx.shape_inference.infer_shapes(model)


def rewrite(model, shift=True, scale=True, levels=False, only=None, feeds=None, tolerance=1e-5):
    """The result, and the operators that it has more of."""
    random, transforms, before = np.random.default_rng(0), {}, model.SerializeToString()
    for index, group in enumerate(find_groups(Dataflow(model))):
        layer = group.layers[0]
        shifts, scales = random.uniform(0.5, 4, (2, layer.input_channels)).astype(np.float32)
        if only is None or any(each.value.name == only for each in group.activations):
            transforms[index] = Transform(
                shifts if shift and not layer.is_conv else None, scales if scale else None, levels
            )
    assert transforms
    with scratch() as weights:
        result, count = rewritten(weights.set_aside(model), transforms, weights)
        weights.bring_all_in(result)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    assert result.graph.output == model.graph.output
    for feed in feeds or probing.samples(model, 1):
        for wanted, got in zip(run(model, feed), run(result, feed), strict=True):
            assert got.shape == wanted.shape and got.dtype == wanted.dtype
            assert np.linalg.norm(np.float64(got) - wanted) <= tolerance * np.linalg.norm(np.float64(wanted))
    read = {name for graph in graphs(result.graph) for node in graph.node for name in node.input}
    assert all(tensor.name in read for graph in graphs(result.graph) for tensor in graph.initializer)
    added = Counter(op_types(result)) - Counter(op_types(model))
    assert added.total() == count
    return result, " ".join(sorted(added.elements()))


def initializers(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


RMS = "p = Mul(x, x)  m = ReduceMean<axes=[-1]>(p)  r = Sqrt(m)  d = Div(x, r)"
# What gives `t`, and the nodes that shifting and scaling it adds.
PRODUCERS = {
    "layer norm": ("t = LayerNormalization(x, a, b)", ""),
    "layer norm without a bias": ("t = LayerNormalization(x, a)", ""),
    "layer norm with one tensor for both": ("t = LayerNormalization(x, a, a)", ""),
    "layer norm over two axes": ("t = LayerNormalization<axis=-2>(x, grid)", "Sub"),
    "layer norm with a computed scale": ("s = Abs(a)  t = LayerNormalization(x, s, b)", "Div Sub"),
    "layer norm with a computed bias": ("s = Abs(b)  t = LayerNormalization(x, a, s)", "Div Sub"),
    "spelt out layer norm": (f"{RMS}  s = Mul(d, a)  t = Add(s, b)", ""),
    "constants on the left": (f"{RMS}  s = Mul(a, d)  t = Add(b, s)", ""),
    "spelt out RMS norm": (f"{RMS}  t = Mul(a, d)", "Sub"),
    "RMS norm and a number": (f"{RMS}  s = Mul(a, d)  t = Mul(s, two)", "Sub"),
    "division by a vector": ("t = Div(x, positive)", "Sub"),
    "division by a number": ("s = Mul(x, a)  t = Div(s, two)", "Sub"),
    "a divisor": ("s = Mul(x, a)  t = Div(two, s)", "Div Sub"),
    "a number alone": ("t = Mul(x, two)", "Div Sub"),
    "a bias alone": ("t = Add(x, a)", "Div Sub"),
    "a sum of tensors": ("s = Mul(x, a)  t = Add(s, x)", "Div Sub"),
    "a table of positions": ("s = Mul(x, a)  t = Add(s, grid)", ""),
    "a weight and its bias": ("s = MatMul(x, v)  t = Add(s, b)", ""),
    "a weight alone": ("t = MatMul(x, v)", "Add"),
    "relu": ("s = MatMul(x, v)  h = Add(s, b)  t = Relu(h)", "Sub"),
    "tanh": ("s = MatMul(x, v)  t = Tanh(s)", "Div Sub"),
    "a gate": ("g = Sigmoid(x)  s = MatMul(x, v)  t = Mul(g, s)", "Sub"),
    "a gate on the right": ("g = Sigmoid(x)  s = MatMul(x, v)  t = Mul(s, g)", "Sub"),
    "swish": ("s = MatMul(x, v)  g = Sigmoid(s)  t = Mul(s, g)", "Div Sub"),
    "a square": ("s = MatMul(x, v)  t = Mul(s, s)", "Div Sub"),
    "identity": ("s = LayerNormalization(x, a, b)  t = Identity(s)", ""),
    "transposed rows": ("s = LayerNormalization(x, a, b)  t = Transpose<perm=[1, 0, 2]>(s)", ""),
    "a pool over the channels": ("s = Mul(x, a)  t = MaxPool<kernel_shape=[3], pads=[1, 1]>(s)", "Div Sub"),
    "a reader of the shape": ("t = LayerNormalization(x, a, b)  unused = Shape(t)", ""),
    "the model's input": ("t = Identity(x)", "Div Sub"),
    "a second output": ("s = Mul(x, a)  first, t = Split<axis=0>(s)", "Div Sub"),
}


@pytest.mark.parametrize(("producer", "added"), PRODUCERS.values(), ids=PRODUCERS)
def test_a_transform_is_folded_where_it_can_be(producer, added):
    model = build(f"{producer}  z = MatMul(t, w)  y = Add(z, c)")
    assert rewrite(model, only="t")[1] == added
    assert rewrite(model, only="t", shift=False)[1] == ("Div" if "Div" in added else "")
    assert rewrite(model, only="t", scale=False)[1] == added.replace("Div", "").strip()
    fold = find_fold(find_groups(Dataflow(model))[-1].activations[0])
    assert nodes_needed(fold) == ("Sub" in added, "Div" in added)
    rewrite(model, levels=True)


@pytest.mark.parametrize(("count", "added"), [(7, ""), (8, "Div")])
def test_a_fold_looks_a_bounded_way_back(count, added):
    chain = "  ".join(f"t{index + 1} = Relu(t{index})" for index in range(count))
    assert rewrite(build(f"t0 = Mul(x, a)  {chain}  y = MatMul(t{count}, w)"), shift=False)[1] == added


READERS = {
    "gemm": ("y = Gemm(t, wide)", ""),
    "transposed": ("y = Gemm<transB=1>(t, w, c)", ""),
    "alpha": ("y = Gemm<alpha=3.0>(t, w, c)", ""),
    "beta": ("y = Gemm<beta=3.0>(t, w, c)", "Add"),
    "one number as the bias": ("y = Gemm(t, w, two)", ""),
    "the tensor as the bias": ("y = Gemm(t, w, t)", "Add Div Sub"),
    "matmul": ("y = MatMul(t, w)", "Add"),
    "a product with two readers": ("z = MatMul(t, w)  s = Add(z, c)  y = Mul(s, z)", "Add"),
    "a product that is multiplied": ("z = MatMul(t, w)  y = Mul(z, c)", "Add"),
    "two layers": ("p = Gemm(t, w)  q = Gemm(t, v)  y = Mul(p, q)", ""),
    "a residual": ("p = Gemm(t, w)  y = Add(p, t)", "Div Sub"),
    "a residual before the reshape": ("p = Gemm(t, w)  q = Reshape(h, flat)  y = Add(p, q)", "Div Sub"),
    "two reshapes": ("p = Gemm(t, w)  s = Reshape(h, flat)  q = Gemm(s, v)  y = Add(p, q)", "Div Sub"),
    "a transposed tensor": ("p = Gemm(t, w)  y = Gemm<transA=1>(t, p)", "Div Sub"),
}


@pytest.mark.parametrize(("reader", "added"), READERS.values(), ids=READERS)
def test_every_reader_gets_its_values(reader, added):
    model = build(f"h = LayerNormalization(x, a, b)  t = Reshape(h, flat)  {reader}", outputs="float[A, B] y")
    assert rewrite(model, only="t")[1] == added
    rewrite(model)


def test_a_reshape_that_mixes_channels_stops_a_fold():
    model = build("h = MatMul(x, wide)  t = Reshape(h, flat)  y = Gemm(t, w)", outputs="float[A, B] y")
    assert rewrite(model, only="t")[1] == "Div Sub"


def test_a_transpose_that_swaps_channels_stops_a_fold():
    model = build("h = Mul(x, a)  t = Transpose<perm=[0, 2, 1]>(h)  y = MatMul(t, w)", "float[2, 8, 8] x")
    assert rewrite(model, shift=False)[1] == "Div"


def test_a_residual_is_restored_after_the_fold_so_that_the_layer_reads_the_normalization_directly():
    result, _ = rewrite(build("t = LayerNormalization(x, a, b)  z = MatMul(t, w)  y = Add(z, t)"), shift=False)
    norm, restore, layer, _ = result.graph.node
    assert norm.output[0] == restore.input[0] == layer.input[0] == "t_equalized" and restore.output == ["t"]
    assert {value.name for value in result.graph.value_info} == {"t_equalized", "t", "z"}


def test_graph_outputs_keep_their_values():
    body = "t = LayerNormalization(x, a, b)  z = MatMul(t, w)  y = Add(z, c)"
    assert rewrite(build(body, outputs="float[2, 4, 8] y, float[2, 4, 8] t, float[2, 4, 8] z"))[1] == "Add Div Sub"


@pytest.mark.parametrize("levels", [False, True])
def test_a_name_that_stays_keeps_its_values(levels):
    model = build("s = MatMul(x, v)  h = Add(s, b)  t = Relu(h)  z = MatMul(t, w)  p = Add(z, c)  y = Tanh(p)")
    result, _ = rewrite(model, shift=not levels, levels=levels)
    assert {name for node in result.graph.node for name in node.output} & set("shtzpy") == {"p", "y"}
    assert {"v", "b", "w", "c"} <= set(initializers(result))


@pytest.mark.parametrize("weight", ["s = Transpose(w)", "s = Transpose<perm=[1, 0]>(w)", "s = Identity(w)"])
def test_a_tied_weight_stays_as_it_is_for_its_other_reader(weight):
    model = build(f"{weight}  z = MatMul(x, s)  row = Gather(w, n)  y = Add(z, row)")
    result, _ = rewrite(model, shift=False)
    assert np.array_equal(initializers(result)["w"], initializers(model)["w"])
    assert op_types(result) == ["Div", "MatMul", "Gather", "Add"]


def test_a_chain_of_any_length_goes_with_the_weight_behind_it():
    chain = " ".join(f"w{i + 1} = Identity(w{i})" for i in range(2000))
    model = build(f"w0 = Identity(w)  {chain}  y = MatMul(x, w2000)")
    assert op_types(rewrite(model, shift=False)[0]) == ["Div", "MatMul"]


def test_a_weight_that_is_read_both_ways_gets_a_copy_for_each():
    model = build("z = Gemm(x, w)  t = Tanh(z)  y = Gemm<transB=1>(t, w)", "float[4, 8] x", "float[4, 8] y")
    assert len(find_groups(Dataflow(model))) == 2
    assert sum(array.shape == (8, 8) for array in initializers(rewrite(model)[0]).values()) == 2


def test_constant_nodes_are_weights_too():
    model = build("z = MatMul(x, w)  s = Constant<value_floats=[1., 2., 3., 4., 5., 6., 7., 8.]>()  y = Add(z, s)")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    assert op_types(rewrite(model)[0]) == ["Sub", "Div", "MatMul", "Add"]


def test_an_initializer_that_can_be_overridden_is_no_weight():
    assert not find_groups(Dataflow(build("y = MatMul(x, w)", f"{SEQUENCE}, float[8, 8] w", ir_version=4)))


def test_an_old_model_lists_its_new_initializers_as_inputs():
    result, _ = rewrite(build("y = MatMul(x, w)", f"{SEQUENCE}, float[8, 8] w", ir_version=3, opset=8))
    assert {value.name for value in result.graph.input} == {"x", *initializers(result)}


@pytest.mark.parametrize("body", ["y = MatMul(x, a)", "y = MatMul(w, v)", "s = Abs(w)  y = MatMul(x, s)"])
def test_other_products_are_no_layers(body):
    assert not find_groups(Dataflow(build(body)))


def test_float16_stays_float16():
    weights = {name: np.random.default_rng(0).normal(size=SHAPES[name]).astype(np.float16) for name in "wa"}
    text = "g (float16[4, 8] x) => (float16[4, 8] y) { t = Mul(x, a)  y = MatMul(t, w) }"
    result, added = rewrite(probing.model(text, **weights), levels=True, tolerance=2e-2)
    assert added == "Add Div Sub" and {array.dtype.name for array in initializers(result).values()} == {"float16"}


def branch(body):
    return f"branch () => (float[2, 4, 8] out) {{ {body} }}"


BOTH_BRANCHES = [
    {"x": np.random.default_rng(0).random((2, 4, 8), np.float32), "on": np.array(on)} for on in (True, False)
]


def with_if(before, then, otherwise):
    body = f"{before}  y = If<then_branch = {branch(then)}, else_branch = {branch(otherwise)}>(on)"
    return build(body, f"{SEQUENCE}, bool on")


def test_weights_that_branches_share_stay_shared():
    layers = "t = LayerNormalization(s, a, b)  z = MatMul(t, w)  out = Add(z, c)"
    model = with_if("", f"s = Tanh(x)  {layers}", f"s = Relu(x)  {layers}")
    assert len(find_groups(Dataflow(model))) == 1
    result, added = rewrite(model, feeds=BOTH_BRANCHES)
    assert not added and list(initializers(result)) == list(initializers(model))


def test_branches_may_use_one_name_for_different_tensors():
    model = with_if("", "t = Mul(x, a)  out = MatMul(t, w)", "t = Tanh(x)  out = MatMul(t, v)")
    assert len(find_groups(Dataflow(model))) == 2
    assert rewrite(model, shift=False, feeds=BOTH_BRANCHES)[1] == "Div"


def test_nodes_for_an_outer_tensor_go_into_the_branch_that_needs_them():
    result, _ = rewrite(with_if("", "out = MatMul(x, w)", "out = Relu(x)"), shift=False, feeds=BOTH_BRANCHES)
    assert op_types(result) == ["If", "Div", "MatMul", "Relu"]


def test_a_branch_that_reads_a_folded_tensor_gets_it_restored():
    model = with_if("t = LayerNormalization(x, a, b)", "z = MatMul(t, w)  out = Add(z, c)", "out = Relu(t)")
    assert rewrite(model, feeds=BOTH_BRANCHES)[1] == "Div Sub"


def test_a_loop_body_keeps_the_weight_that_it_reads():
    signature = "(int64 i, bool go, float[2, 4, 8] s) => (bool on, float[2, 4, 8] r)"
    body = f"body {signature} {{ on = Identity(go)  r = MatMul(s, w) }}"
    model = build(f"z = MatMul(x, w)  y = Loop<body = {body}>(n, yes, z)")
    assert [len(group.layers) for group in find_groups(Dataflow(model))] == [1]
    rewrite(model)


PAD = "<pads=[1, 1, 1, 1]>"
CONVS = {
    "relu": f"h = Conv(x, k1, b)  t = Relu(h)  y = Conv{PAD}(t, k)",
    "depthwise": "h = Conv(x, k1)  t = LeakyRelu(h)  y = Conv<group=8>(t, depthwise)",
    "grouped": "t = Conv<group=2>(x, halves, b)  y = Conv<group=2>(t, grouped)",
    "pool": "h = Conv(x, k1, b)  t = MaxPool<kernel_shape=[2, 2]>(h)  y = Conv(t, k)",
    "batch norm": "h = BatchNormalization(x, a, b, c, positive)  t = Relu(h)  y = Conv(t, k)",
    "a scale per map": "h = Mul(x, map)  t = Add(h, two)  y = Conv(t, k)",
    "channels last": "h = Mul(x, a)  t = Transpose<perm=[0, 3, 1, 2]>(h)  y = Conv(t, k)",
}
UNFOLDABLE_CONVS = {
    "a residual": f"h = Conv(x, k1)  t = Relu(h)  z = Conv{PAD}(t, k)  y = Add(z, t)",
    "a scale along the width": "t = Mul(x, a)  y = Conv(t, k)",
    "a product along the width": "t = MatMul(x, w)  y = Conv(t, k)",
    "a computed bias": "s = Abs(b)  t = Conv(x, k1, s)  y = Conv(t, k)",
    "a clip": "h = Conv(x, k1)  t = Clip(h, two)  y = Conv(t, k)",
}


@pytest.mark.parametrize("body", CONVS.values(), ids=CONVS)
def test_the_input_of_a_conv_is_scaled_without_a_node(body):
    assert rewrite(build(body, IMAGE, "float[A, B, C, D] y"), only="t")[1] == ""


@pytest.mark.parametrize("body", UNFOLDABLE_CONVS.values(), ids=UNFOLDABLE_CONVS)
def test_no_fold_for_a_conv_after(body):
    groups = find_groups(Dataflow(build(body, IMAGE, "float[A, B, C, D] y")))
    assert find_fold(groups[-1].activations[0]) is None


def test_a_batch_norm_does_not_scale_the_last_axis():
    model = build("t = BatchNormalization(x, a, b, c, positive)  y = MatMul(t, w)", IMAGE, "float[A, B, C, D] y")
    assert rewrite(model, shift=False)[1] == "Div"


def test_leveling_shrinks_only_the_columns_that_stand_out():
    weight = np.ones((8, 20), np.float32)
    weight[3, 5], weight[:, 6] = 50, 0.1
    model = probing.model("g (float[4, 8] x) => (float[4, 20] y) { y = Gemm(x, w, b) }", w=weight, b=(20,))
    result, added = rewrite(model, shift=False, scale=False, levels=True)
    assert added == "Div"
    assert np.allclose(initializers(result)["w"].max(axis=0), [1] * 6 + [0.1] + [1] * 13)


def test_the_usual_peak_counts_what_each_column_stands_for():
    assert usual_peak(np.array([9, 1, 2]), np.array([1, 10, 9])) == 2
    assert usual_peak(np.array([9, 1, 2]), np.array([3, 10, 7])) == 9


# Each takes one or two earlier tensors. Constants repeat, so that many are shared.
OPERATIONS = [
    *("MatMul({0}, w)", "MatMul({0}, v)", "Gemm({0}, u)", "Gemm<transB=1>({0}, w, b)", "Gemm<beta=0.5>({0}, v, a)"),
    *("Gemm({0}, u, {1})", "Add({0}, b)", "Add(a, {0})", "Mul({0}, a)", "Mul({0}, two)", "Div({0}, positive)"),
    *("LayerNormalization({0}, a, b)", "LayerNormalization({0}, c)", "Relu({0})", "Tanh({0})", "Identity({0})"),
    *("Reshape({0}, flat)", "Transpose<perm=[1, 0]>({0})", "Add({0}, {1})", "Mul({0}, {1})"),
]
STEPS = st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 2), st.integers(0, 3)), min_size=2, max_size=8)


@given(STEPS, st.booleans(), st.booleans(), st.booleans())
def test_random_graphs_keep_their_results(steps, shift, scale, levels):
    lines = ["t0 = Identity(x)"]
    for index, (operation, *back) in enumerate([*steps, ("MatMul({0}, w)", 0)]):
        lines.append(f"t{index + 1} = " + operation.format(*(f"t{max(index - each, 0)}" for each in back)))
    outputs = f"float[8, 8] t{len(steps) + 1}, float[8, 8] t{len(steps) // 2}"
    rewrite(build("  ".join(lines), "float[8, 8] x", outputs), shift, scale, levels, tolerance=1e-3)
