"""Models and checks that the tests of the float16 converter share."""

import numpy as np
import onnx
from support import run

from ortquant_fixes.fixes import probing

TRUE = "top = ReduceMax<keepdims = 0>(x)  c = Equal(top, top)"


def layers(body, outputs="float[4, 8] y", opset=17, ir_version=8, after="", **weights):
    text = f"g (float[4, 8] x) => ({outputs}) {{ {body} }} {after}"
    return probing.model(text, opset, ir_version, w=(8, 8), **weights)


def branches(first, second, constants=""):
    return layers(f"""{TRUE}  h = MatMul(x, w)  y = If(c) <
        then_branch = a () => (float[4, 8] p) {constants} {{ {first} }},
        else_branch = b () => (float[4, 8] p) {constants} {{ {second} }}>""")


def assert_right(source, result, keeps_types):
    onnx.checker.check_model(result, full_check=True)
    for before, after in ((source.graph.input, result.graph.input), (source.graph.output, result.graph.output)):
        assert [value.name for value in after] == [value.name for value in before]
    feed, kind = probing.samples(source)[0], np.float32 if keeps_types else np.float16
    got = run(result, {name: values.astype(kind) for name, values in feed.items()}, optimize=True)
    for wanted, values in zip(run(source, feed), got, strict=True):
        assert (values.shape, values.dtype) == (wanted.shape, kind)
        assert np.linalg.norm(values - wanted) < 0.02 * np.linalg.norm(wanted)
