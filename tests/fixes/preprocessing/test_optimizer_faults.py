"""Tests of the fixes in `fixes/preprocessing/optimizer_faults.py`."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close, assert_parity, dense, no_warning

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.preprocessing import optimizer_faults
from ortquant_fixes.graph import walk
from ortquant_fixes.runtime.release import release_is

PADS = np.int64([0, 0, 1, 1, 0, 0, 1, 1])


def pooled(first, pool="MaxPool", value=""):
    text = f"""g (float[1, 4, 4, 4] x) => (float[1, 4, 3, 3] y) <float low = {{-9}}> {{
        n = {first}(x)  p = Pad(n, pads{value})  y = {pool}<kernel_shape = [2, 2], strides = [2, 2]>(p) }}"""
    return probing.model(text, pads=PADS)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_pad_before_a_pool_keeps_its_zeros(pool):
    assert_close(source := pooled("Neg", pool), probing.preprocessed(source), 1e-6, optimize=True)


@pytest.mark.parametrize("source", [pooled("Relu"), pooled("Neg", value=", low")], ids=["positive", "not zero"])
def test_a_pad_that_the_optimizer_gets_right_keeps_its_bytes(source):
    assert_parity(lambda: probing.preprocessed(source))


def dequantized(dtype, then):
    text = f"""g (float[2, 4] x) => (float[2, 4] y) <float scale = {{0.1}}, int64[2] square = {{4, 4}}> {{
        f = DequantizeLinear(stored, scale)  w = {then}  y = MatMul(x, w) }}"""
    return probing.model(text, stored=np.arange(-8, 8).astype(dtype).reshape(4, 4))


@pytest.mark.parametrize("then", ["Reshape(f, square)", "Transpose(f)"])
def test_signed_integers_without_a_zero_point_keep_their_sign(then):
    assert_close(source := dequantized("i1", then), probing.preprocessed(source), 1e-6)


@pytest.mark.parametrize("source", [dequantized("u1", "Reshape(f, square)"), dequantized("i1", "Neg(f)")])
def test_other_integers_without_a_zero_point_keep_their_bytes(source):
    assert_parity(lambda: probing.preprocessed(source))


def branches_that_both_have_a_size(measured):
    """The optimizer merges `size` and `same`, and may keep the annotation of either."""
    end = "total = ReduceProd<keepdims = 0>(both)  count = Cast<to = 1>(total)"
    return probing.model(f"""g (bool c, float[N, 4] x, float[N, 2, 2] past) => (float[N, 4] y) {{ y = If(c) <
        then_branch = a () => (float[N, 4] u) {{ size = Shape({measured})  both = Neg(size)  same = Neg(both)
            total = ReduceProd<keepdims = 0>(same)  count = Cast<to = 1>(total)  u = Div(x, count) }},
        else_branch = b () => (float[N, 4] v) {{ size = Shape(x)  same = Shape(x)  both = Add(size, same)
            {end}  v = Div(x, count) }}> }}""")


def test_no_branch_keeps_the_shape_of_a_removed_tensor_whose_name_the_other_uses():
    for branch in walk.branches(probing.preprocessed(branches_that_both_have_a_size("past")).graph):
        assert {value.name for value in branch.value_info} <= walk.defined_names(branch)


@pytest.mark.skipif(release_is("<1.19"), reason="upstream orders the annotations of a subgraph by memory address")
def test_a_leftover_shape_that_agrees_with_the_other_branch_keeps_its_bytes():
    assert_parity(lambda: probing.preprocessed(branches_that_both_have_a_size("x")))


@pytest.mark.parametrize(("loads", "is_hoisted"), [([True], False), ([False, False], False), ([False, True], True)])
def test_branch_constants_move_only_if_that_makes_the_model_load(loads, is_hoisted, pipeline_run, monkeypatch):
    source = probing.model("""g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] u) <float[2] k = {3, 4}> { u = Mul(x, k) },
        else_branch = b () => (float[2] v) { v = Neg(x) }> }""")
    assert optimizer_faults._loads_optimized(source) and not optimizer_faults._loads_optimized(onnx.ModelProto())
    answers = iter(loads)
    monkeypatch.setattr(optimizer_faults, "_loads_optimized", lambda model: model.HasField("graph") and next(answers))
    assert bool(optimizer_faults._hoist_in_unoptimized(source, pipeline_run).graph.initializer) == is_hoisted
    assert not optimizer_faults._hoist_if_it_helps(dense(), pipeline_run)


@pytest.mark.parametrize("skip_optimization", [False, True])
@pytest.mark.parametrize("body", ["R = MatMul(x, w)", "t = Transpose(w)  R = MatMul(x, t)", "R = Neg(w)"])
def test_a_foldable_if_loads_with_optimizations(body, skip_optimization):
    branches = [
        f"{side}_branch = {side} () => (float[16, 16] {side}_) {{ {body.replace('R ', f'{side}_ ')} }}"
        for side in ("then", "else")
    ]
    text = (
        f"g (float[16, 16] x) => (float[16, 16] y) {{ c = Not(k)  z = If(c) <{', '.join(branches)}>  y = Add(z, x) }}"
    )
    source = probing.model(text, k=np.array(False))
    for index, branch in enumerate(source.graph.node[1].attribute):
        weight = numpy_helper.from_array(np.full((16, 16), index + 1, np.float32))
        branch.g.node.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    with no_warning():
        result = probing.preprocessed(source, skip_optimization=skip_optimization)
    assert_close(source, result, 1e-6, optimize=True)
