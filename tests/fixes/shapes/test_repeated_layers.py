import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

import ortquant_fixes
from ortquant_fixes.fixes import probing

LAYERS = [
    "Conv<pads = [1, 1, 1, 1]>({x}, w)",
    "Conv<strides = [2, 2], pads = [1, 1, 1, 1]>({x}, w)",
    'Conv<strides = [2, 2], auto_pad = "SAME_UPPER">({x}, w)',
    "MaxPool<kernel_shape = [1, 1], strides = [1, 2]>({x})",
    "Transpose<perm = [0, 1, 3, 2]>({x})",
    "Relu({x})",
    "Softmax({x})",
    "Add({x}, {x})",
    "Mul({x}, half)",
    "Add({x}, other)",
    "Compress<axis = 0>({x}, keep)",
]
# Equal in operator and types, and different in the values that shapes depend on.
SIZES = "s = Shape(t0)  a = Add(s, one)  b = Add(s, two)  p = ConstantOfShape(a)  q = ConstantOfShape(b)"


@given(
    st.lists(st.sampled_from(LAYERS), min_size=1, max_size=3),
    st.sampled_from(["N, 2, H, W", "1, 2, 9, 16"]),
    st.booleans(),
)
def test_repeated_layers_get_what_the_rules_give(block, dims, auto_merge):
    layers = [layer.format(x=f"t{index}") for index, layer in enumerate(block * 3)]
    body = " ".join(f"t{index + 1} = {layer}" for index, layer in enumerate(layers))
    head = f"g (float[{dims}] t0, float[M, 2, 1, 1] other) => (float[?, ?, ?, ?] t{len(layers)})"
    constants = {"half": np.array(0.5, "f"), "keep": np.array([True]), "one": np.array([1]), "two": np.array([2])}
    source = probing.model(f"{head} {{ {SIZES} {body} }}", w=(2, 2, 3, 3), **constants)
    ortquant_fixes.install(skip=["repeated-layers", "shape-lookups"])
    wanted = SymbolicShapeInference.infer_shapes(source, auto_merge=auto_merge)
    ortquant_fixes.install()
    assert (
        SymbolicShapeInference.infer_shapes(source, auto_merge=auto_merge).SerializeToString()
        == wanted.SerializeToString()
    )
