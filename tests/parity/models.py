"""The models of the parity suite. In the last two, upstream has a fault on some releases or with some jobs."""

import numpy as np
from onnx import helper, numpy_helper

from ortquant_fixes.fixes import probing


def weight(*shape, fan_in=None):
    fan_in = fan_in or (np.prod(shape[1:]) if len(shape) > 2 else shape[0])
    return (np.random.default_rng(shape).standard_normal(shape) / np.sqrt(fan_in)).astype("f")


def named(model):
    for node in model.graph.node:
        node.name = f"to.{node.output[0]}"
    return model


def cnn(opset=17):
    text = """g (float[N, 4, 6, 6] x) => (float[N, 16] y) <int64[2] rows = {0, -1}> {
        c = Conv<pads = [1, 1, 1, 1]>(x, k, kb)  n = BatchNormalization(c, gain, shift, mean, var)  r = Relu(n)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)  f = Reshape(p, rows)  h = Gemm<transB = 1>(f, w, wb)
        t = Transpose(v)  y = MatMul(h, t) }"""
    vectors = dict.fromkeys(("kb", "shift", "mean"), weight(8)) | dict.fromkeys(("gain", "var"), np.ones(8, "f"))
    matrices = {"k": weight(8, 4, 3, 3), "w": weight(16, 72, fan_in=72), "v": weight(16, 16)}
    return named(probing.model(text, opset, wb=weight(16), **vectors, **matrices))


def attention():
    """Across channels: before 1.32, upstream's Softmax over an open length is wrong where that length is 1."""
    text = """g (float[N, 16] x, int64[N] token) => (float[N, 16] y) {
        e = Gather(table, token)  a = Add(x, e)  q = MatMul(a, wq)  t = Transpose(q)  s = MatMul(t, a)  p = Softmax(s)
        c = MatMul(a, p)  h = MatMul(c, w)  y = Add(h, x) }"""
    return named(probing.model(text, table=weight(20, 16), wq=weight(16, 16, fan_in=400), w=weight(16, 16)))


def shared_bias(is_taken=False):
    """Upstream names the copy of the bias `b0`. With `is_taken`, the model has a tensor of that name."""
    hidden = "b0" if is_taken else "h"
    text = f"g (float[N, 16] x) => (float[N, 16] y) {{ {hidden} = Gemm(x, w, b)  y = Gemm({hidden}, v, b) }}"
    return named(probing.model(text, w=weight(16, 16) * 4, v=weight(16, 16).T / 16, b=weight(16) * 4))


CONSTANTS = {
    "value": numpy_helper.from_array(np.float32([2])),
    "value_float": 2.0,
    "value_floats": [2.0],
    "value_int": 2,
    "value_ints": [2],
    "value_string": "2",
    "value_strings": ["2"],
    "sparse_value": helper.make_sparse_tensor(
        numpy_helper.from_array(np.float32([2])), numpy_helper.from_array(np.int64([0])), [1]
    ),
}


def constant(attribute):
    text = """g (float[N, 16] x) => (float[N, 16] y) {
        c = Constant()  f = Cast<to = 1>(c)  h = Mul(x, f)  y = MatMul(h, w) }"""
    model = probing.model(text, w=weight(16, 16))
    model.graph.node[0].attribute.append(helper.make_attribute(attribute, CONSTANTS[attribute]))
    return named(model)


def feeds(model):
    tokens = {"token": np.arange(4, dtype="int64")}
    return [{name: tokens.get(name, value) for name, value in feed.items()} for feed in probing.samples(model)]
