import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from support import assert_parity, files, refuses

from ortquant_fixes.fixes import probing

ANY = object()
RULES = {
    "resize-axes": (
        "float[N, 2, 4, 4] x",
        "int64[2] s = {8, 6}",
        "y = Resize<axes = [2, 3]>(x, , , s)",
        ["N", 2, 8, 6],
    ),
    "split-at-run-time": ("float[2, 6] x, int64[2] s", "", "y, z = Split<axis = 1>(x, s)", [2, ANY]),
    "squeeze-at-run-time": ("float[1, 3, 1] x, int64[1] s", "", "y = Squeeze(x, s)", [ANY, ANY]),
    "allowzero": ("float[0, 3, 4] x", "int64[3] s = {3, 4, 0}", "y = Reshape<allowzero = 1>(x, s)", [3, 4, 0]),
    "backward-slice": (
        "float[20] x",
        "int64[1] a = {20}, int64[1] b = {0}, int64[1] c = {-1}",
        "y = Slice(x, a, b, b, c)",
        [19],
    ),
    "tail-of-a-symbol": ("float[N] x", "int64[1] a = {-3}, int64[1] b = {9999999999}", "y = Slice(x, a, b)", [ANY]),
    "gather-batch": ("float[2, 3, 4] x, int64[2, 1] i", "", "y = GatherND<batch_dims = 1>(x, i)", [2, 4]),
    "loss": ("float[N, 5] x, int64[N] i", "", 'y = SoftmaxCrossEntropyLoss<reduction = "none">(x, i)', ["N"]),
    "reduce-at-run-time": ("float[2, 3] x, int64[1] a", "", "y = ReduceSum<keepdims = 0>(x, a)", [ANY]),
    "window": ("int64 n", "", "y = HannWindow(n)", [ANY]),
    "two-nonzeros": ("float[N] x, float[M] z", "", "a = NonZero(x)  b = NonZero(z)  y = Add(a, b)", [1, ANY]),
    "optional": ("float[N] x", "", "o = Optional(x)  y = OptionalGetElement(o)", ["N"]),
    "contrib": ("float[N, 3] x", "", "y = com.microsoft.Inverse(x)", ["N", 3]),
    "position-table": (
        "float[512, 8] table, float[S, 8] x",
        "int64[1] zero = {0}",
        "s = Shape<end = 1>(x)  p = Slice(table, zero, s)  y = Add(p, x)",
        ["S", 8],
    ),
}


def model(inputs, constants, body):
    result = probing.model(f"g ({inputs}) => (float y) {f'<{constants}>' if constants else ''} {{ {body} }}", opset=18)
    result.graph.output[0].ClearField("type")
    return result


@pytest.mark.parametrize(("inputs", "constants", "body", "expected"), RULES.values(), ids=RULES)
def test_shape(inputs, constants, body, expected):
    found = probing.inferred(model(inputs, constants, body))["y"]
    assert [ANY if isinstance(size, str) and size not in expected else size for size in found] == expected


def test_symbols_that_can_differ_are_not_merged_unless_asked():
    source = model("float[N] x, float[M] z", "", "y = Add(x, z)")
    assert probing.inferred(source)["y"][0] not in ("N", "M")
    merged = SymbolicShapeInference.infer_shapes(source, auto_merge=True).graph
    assert len({value.type.tensor_type.shape.dim[0].dim_param for value in (*merged.input, *merged.output)}) == 1


SPARSE = helper.make_sparse_tensor(
    numpy_helper.from_array(np.int64([2, 3]), "v"), numpy_helper.from_array(np.int64([0, 1])), [2]
)
FORMS = {
    "sparse_value": (SPARSE, [2], onnx.TensorProto.INT64),
    "value_ints": ([2, 3], [2], onnx.TensorProto.INT64),
    "value_int": (0, [], onnx.TensorProto.INT64),
    "value_float": (0.5, [], onnx.TensorProto.FLOAT),
    "value_floats": ([0.5], [1], onnx.TensorProto.FLOAT),
    "value_string": ("é", [], onnx.TensorProto.STRING),
    "value_strings": (["a", "b"], [2], onnx.TensorProto.STRING),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_constant(form):
    value, dims, element = FORMS[form]
    is_shape = dims == [2] and element == onnx.TensorProto.INT64
    source = model("float[6] x", "", "y = Reshape(x, c)" if is_shape else "y = Identity(c)")
    source.graph.node.insert(0, helper.make_node("Constant", [], ["c"], **{form: value}))
    infos = {info.name: info.type for info in SymbolicShapeInference.infer_shapes(source).graph.value_info}
    assert infos["c"] == helper.make_tensor_type_proto(element, dims)
    assert probing.inferred(source)["y"] == ([2, 3] if is_shape else dims)


def test_an_unknown_operator_is_named_and_leaves_no_file():
    source = model("float[2] x", "", "t = example.Mystery(x)  y = Relu(t)")
    source.opset_import.append(helper.make_opsetid("example", 1))
    with refuses("Mystery node that gives 't'"):
        SymbolicShapeInference.infer_shapes(source)
    assert files() == {}


SOUND = {
    "vague-stays-vague": ("float[N] x, float[M] z", "", "y = Pow(x, z)"),
    "arithmetic": (
        "float[N, 6] x",
        "int64[2] s = {-1, 3}",
        "a = Reshape(x, s)  b = Concat<axis = 0>(a, a)  y = NonZero(b)",
    ),
    "slice": ("float[N, 6] x", "int64[1] a = {1}, int64[1] b = {9999999999}", "y = Slice(x, a, b)"),
    "loop": (
        "float[N] x, int64 n, bool c",
        "",
        "y, all = Loop(n, c, x) <body = b (int64 i, bool d, float[N] v) => (bool e, float[N] w, float[N] z) "
        "{ e = Identity(d)  w = Neg(v)  z = Abs(v) }>",
    ),
}


@pytest.mark.parametrize("parts", SOUND.values(), ids=SOUND)
def test_what_upstream_gets_right_is_unchanged(parts):
    assert_parity(lambda: SymbolicShapeInference.infer_shapes(model(*parts)))
