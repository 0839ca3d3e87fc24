import json

import numpy as np
import pytest
from support import assert_close, needs_quantizer, op_types, run

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import qnn

pytestmark = needs_quantizer
AFFINE = "unit = Div(centred, root)  scaled = Mul(unit, gain)  y = Add(scaled, bias)"
GELU = "d = Div(x, root)  e = Erf(d)  a = Add(e, one)"
NUMBERS = "<float root = {1.4142135}, float one = {1}, float half = {0.5}>"


def norm(first="[-1]", second=None, tail=AFFINE, outputs="", size=8, opset=17):
    def mean(axes, name):
        if opset < 18:
            return f"ReduceMean<axes = {axes}>({name})" if axes else f"ReduceMean({name})"
        return f"ReduceMean({name}, axes)"

    text = f"""g (float[2, 8, 8] x) => (float[2, 8, 8] y{outputs}) <float two = {{2}}, float tiny = {{0.00001}}> {{
        mean = {mean(first, "x")}  centred = Sub(x, mean)  squares = Pow(centred, two)
        spread = {mean(second or first, "squares")}  safe = Add(spread, tiny)  root = Sqrt(safe)  {tail} }}"""
    axes = {"axes": np.array(json.loads(first), np.int64)} if opset >= 18 else {}
    return probing.model(text, opset, gain=(size,), bias=(size,), **axes)


NEAR_MISSES = {
    "another axis": norm("[1]"),
    "two axes": norm("[1, 2]"),
    "all axes": norm(""),
    "unequal axes": norm("[-1]", "[1]"),
    "axes as an input": norm("[1]", opset=18),
    "one gain for all": norm(size=1),
    "no gain": norm(tail="y = Div(centred, root)"),
    "no bias": norm(tail="unit = Div(centred, root)  y = Mul(unit, gain)"),
    "the mean is an output": norm(outputs=", float[2, 8, 1] mean"),
    "half a gelu": probing.model(f"g (float[2, 8] x) => (float[2, 8] y) {NUMBERS} {{ {GELU}  y = Mul(x, a) }}"),
}


@pytest.mark.parametrize("source", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_keeps_its_results(source):
    result, feed = qnn.preprocessed(source, fuse_layernorm=True), probing.samples(source)[0]
    for wanted, got in zip(run(source, feed), run(result, feed), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("source", [norm("[-1]"), norm("[2]"), norm("[2]", opset=18)], ids=["-1", "2", "input"])
def test_the_last_axis_is_still_fused(source):
    # Newer releases fuse it in the session's optimizer, and write the model only if something else has changed too.
    result = qnn.preprocessed(source, fuse_layernorm=True, outputs_to_make_channel_last=["y"])
    assert op_types(result) == ["LayerNormalization", "Transpose"]


@pytest.mark.parametrize("read", ["e", "w", "k"])
def test_what_only_a_branch_reads_survives_a_fusion(read):
    text = f"""g (float[2, 8] x) => (float[2, 8] y) {NUMBERS} {{ {GELU}  m = Mul(x, a)  h = Mul(m, half)
        k = Constant<value = float[1] {{3}}>()  top = ReduceMax<keepdims = 0>(x)  c = Equal(top, top)
        y = If(c) <then_branch = t () => (float[2, 8] p) {{ p = Add(h, {read}) }},
                   else_branch = f () => (float[2, 8] q) {{ q = Neg(h) }}> }}"""
    source = probing.model(text, w=(8,))
    result = qnn.preprocessed(source)
    assert ("Gelu" in op_types(result)) == (read != "e")
    assert_close(source, result, 1e-5)
