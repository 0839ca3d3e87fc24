from pathlib import Path

import numpy as np
import onnx
import pytest
from fp16_support import assert_right, branches, layers
from support import dense, needs_quantizer, no_warning, refuses

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16_conversion import converted
from ortquant_fixes.graph.edit import copy_of

pytestmark = needs_quantizer


def annotated_weight():
    source = layers("h = MatMul(x, w)  y = Max(h, floor)", floor=(8,))
    source.graph.value_info.append(onnx.helper.make_tensor_value_info("floor", onnx.TensorProto.FLOAT, (8,)))
    return source


def resized():
    body = "h = MatMul(x, w)  s = Constant<value = float[2] {0.5, 0.33334}>()  t = Tile(h, n)  y = Resize(t, , s)"
    return layers(body, "float[2, N] y", n=np.array([1, 3], np.int64))


FUNCTION = (
    '<domain: "local", opset_import: ["": 17]> Half (a) => (b) { k = Constant<value = float {0.5}>()  b = Mul(a, k) }'
)
LOOP = """n = Constant<value = int64 {2}>()  y = Loop(n, , x) <body = b (int64 i, bool go, float[4, 8] v) =>
    (bool on, float[4, 8] u) { on = Identity(go)  m = MatMul(v, w)  t = Max(m, v)  u = Min(t, x) }>"""
MODELS = {
    "unnamed blocked nodes": layers("h = MatMul(x, w)  a = Max(h, x)  b = Min(a, h)  y = Max(b, x)"),
    "sibling branches": branches("t = Max(h, x)  p = Neg(t)", "t = Neg(h)  p = Min(t, x)"),
    "initializers of one name": branches("p = Mul(h, k)", "p = Add(h, k)", "<float k = {2}>"),
    "a loop": layers(LOOP),
    "numbers": layers("k = Constant<value_floats = [0.5]>()  h = MatMul(x, w)  y = Mul(h, k)"),
    "zeros": layers("s = Shape(x)  z = ConstantOfShape(s)  h = MatMul(x, w)  y = Add(h, z)"),
    "a window": layers("n = Constant<value = int64 {8}>()  k = HannWindow(n)  h = MatMul(x, w)  y = Mul(h, k)"),
    "a function": layers("h = MatMul(x, w)  y = local.Half(h)", after=FUNCTION),
    "a huge variance": layers(
        """v = Constant<value = float[8] {1e9, 1e9, 1e9, 1e9, 1e9, 1e9, 1e9, 1e9}>()  h = MatMul(x, w)
        t = Mul(h, wide)  y = BatchNormalization(t, k, k, k, v)""",
        k=(8,),
        wide=np.float32([30000]),
    ),
    "float32 only": layers("h = MatMul(x, w)  y = Celu(h)"),
    "a second output type": layers(
        "h = MatMul(x, w)  y, m = LayerNormalization(h, k)", "float[4, 8] y, float[4, 1] m", k=(8,)
    ),
    "no annotations": layers("a = com.microsoft.Gelu(x)  b = Max(a, k)  c = Neg(b)  y = MatMul(c, w)", k=(8,)),
    "an annotated weight": annotated_weight(),
    "an input as output": layers("y = MatMul(x, w)", "float[4, 8] x, float[4, 8] y"),
    "an output twice": layers("y = MatMul(x, w)", "float[4, 8] y, float[4, 8] y"),
    "a constant output": layers("y = MatMul(x, w)", "float[4, 8] y, float[8] k, float[8, 8] w", k=(8,)),
    "scales that round": resized(),
    "a Scatter that adds": layers(
        'h = MatMul(x, w)  y = ScatterElements<reduction = "add">(x, i, h)', i=np.zeros((4, 8), np.int64)
    ),
    "a ScatterND that multiplies": layers(
        'h = MatMul(x, w)  y = ScatterND<reduction = "mul">(x, i, h)', i=np.int64([[3], [2], [1], [0]])
    ),
    "a function with float32 constants": layers("h = MatMul(x, w)  y = MeanVarianceNormalization<axes = [1]>(h)"),
    "optional tensors in branches": branches(*["o = Optional(h)  t = OptionalGetElement(o)  p = Add(t, x)"] * 2),
    "noise": layers("r = RandomNormal<shape = [8], scale = 0.001>()  h = MatMul(x, w)  y = Add(h, r)"),
    "an identity matrix": layers("e = EyeLike<dtype = 1>(i)  h = MatMul(x, w)  y = Add(h, e)", i=np.ones((4, 8), "i8")),
    "a cast to the same type": layers("h = MatMul(x, w)  t = CastLike(h, x)  y = Mul(t, t)"),
    "an optional tensor": layers("h = MatMul(x, w)  o = Optional(h)  t = OptionalGetElement(o)  y = Add(t, x)"),
    "an optional sequence": layers(
        "h = MatMul(x, w)  s = SequenceConstruct(h)  o = Optional(s)  t = OptionalGetElement(o)  y = SequenceAt(t, i)",
        i=np.array(0, np.int64),
    ),
    "a tiny scale": layers(
        "b = DequantizeLinear(q, s)  h = MatMul(x, w)  y = Add(h, b)",
        opset=19,
        q=np.full(8, 10**9, np.int32),
        s=np.array(3e-9, np.float32),
    ),
    "reversed sequences": layers(
        "h = MatMul(x, w)  y = ReverseSequence<batch_axis = 0, time_axis = 1>(h, n)", n=np.int64([1, 3, 8, 5])
    ),
    "an old Resize": layers("h = MatMul(x, w)  y = Resize(h, s)", "float[4, 16] y", 10, s=np.array([1, 2], "f4")),
}


@pytest.mark.parametrize("keeps_types", [False, True])
@pytest.mark.parametrize("source", MODELS.values(), ids=MODELS)
def test_the_result_loads_and_keeps_the_interface(source, keeps_types):
    given = copy_of(source)
    with no_warning():
        result = converted(given, keep_io_types=keeps_types)
    assert_right(source, result, keeps_types)
    assert given == source and not any("#" in node.name for node in result.graph.node)
    assert any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in result.graph.initializer)


def test_converting_twice():
    source = MODELS["unnamed blocked nodes"]
    assert_right(source, converted(converted(source, keep_io_types=True), keep_io_types=True), True)


def test_external_data_is_loaded_or_asked_for():
    Path("model").mkdir()
    onnx.save(dense(32), "model/in.onnx", save_as_external_data=True)
    assert_right(dense(32), converted(Path("model/in.onnx")), False)
    with refuses("lacks the external data of 'w'"):
        converted(onnx.load("model/in.onnx", load_external_data=False))


def test_placing_the_casts_ends_although_two_of_them_have_one_name():
    """Without `fp16-names`, older releases give the casts of unnamed nodes in sibling branches the same names."""
    source = branches("a = Neg(h)  p = Max(a, a)", "b = Abs(h)  p = Min(b, b)")
    ortquant_fixes.install(skip=["fp16-names"])
    converted(dense())  # Imports the converter, which takes many calls.
    assert probing.calls(lambda: converted(source), "get", most=20_000) < 20_000
