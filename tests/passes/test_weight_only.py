"""Chosen layers get int8 weights with a scale per channel, and compute in float."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

from ortquant_fixes.graph import walk, weights
from ortquant_fixes.passes.weight_only import store_in_int8

RANDOM = np.random.default_rng(0)


def build(text, **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def unequal(shape, axis):
    sizes = np.logspace(-3, 3, shape[axis]).reshape([-1 if each == axis else 1 for each in range(len(shape))])
    return (RANDOM.uniform(1, 2, shape) * sizes).astype(np.float32)


def run(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feed)


def store(model, feed, is_chosen=lambda node: True):
    """Return the types of the stored matrices, after checking that each output value is within 1%."""
    with weights.scratch() as disk:
        result = disk.set_aside(model)
        store_in_int8(result, is_chosen)
        disk.bring_all_in(result)
    onnx.checker.check_model(result)
    for expected, found in zip(run(model, feed), run(result, feed), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0.01)
    return sorted(tensor.data_type for tensor, _ in walk.tensors(result) if np.prod(tensor.dims) > 32)


@pytest.mark.parametrize(
    ("nodes", "input_shape", "shape", "axis"),
    [
        ("y = MatMul(x, w)", [2, 16], [16, 32], 1),
        ("y = MatMul(w, x)", [32, 2], [16, 32], 0),
        ("y = Gemm<transB = 1>(x, w)", [2, 32], [16, 32], 0),
        ("t = Transpose(w)  u = Identity(t)  y = MatMul(x, u)", [2, 32], [16, 32], 0),
        ("y = Conv(x, w)", [1, 4, 8], [16, 4, 3], 0),
        ("y = ConvTranspose(x, w)", [1, 4, 8], [4, 16, 3], 1),
        ("y = ConvTranspose<group = 16>(x, w)", [1, 16, 8], [16, 1, 3], 0),
    ],
)
def test_each_channel_keeps_its_precision(nodes, input_shape, shape, axis):
    rank = ", ".join("?" * len(shape))
    model = build(f"g (float{input_shape} x) => (float[{rank}] y) {{ {nodes} }}", w=unequal(shape, axis))
    assert store(model, {"x": np.ones(input_shape, np.float32)}) == [TensorProto.INT8]


@pytest.mark.parametrize("condition", [True, False])
def test_a_table_tied_to_layers_in_branches_is_stored_once(condition):
    text = """g (int64[2] ids, bool c) => (float[2, 16] y) {
        x = Gather(w, ids)
        y = If(c) <then_branch = a () => (float[2, 16] p) { t = Transpose(w)  p = MatMul(x, t) },
                   else_branch = b () => (float[2, 16] q) { q = Gemm<transB = 1>(x, w) }> }"""
    feed = {"ids": np.array([0, 15], np.int64), "c": np.array(condition)}
    assert store(build(text, w=unequal([16, 32], 0)), feed) == [TensorProto.INT8]


def test_a_constant_node_is_replaced_and_other_readers_keep_their_floats():
    text = "g (float[2, 16] x) => (float[2, 32] y, float[2, 32] z) { y = MatMul(x, w)  z = MatMul(x, w) }"
    model, feed = build(text), {"x": np.ones((2, 16), np.float32)}
    value = numpy_helper.from_array(unequal([16, 32], 1))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=value))
    assert store(model, feed) == [TensorProto.INT8]
    assert store(model, feed, lambda node: node.output[0] == "y") == [TensorProto.FLOAT, TensorProto.INT8]
