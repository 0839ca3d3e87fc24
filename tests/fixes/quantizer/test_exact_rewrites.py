"""Each rewrite of the float model computes what the model did."""

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from support import needs_quantizer, run

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import job
from ortquant_fixes.fixes.hosts.opening import annotated
from ortquant_fixes.fixes.hosts.request import Mode, NameList, Request
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.opsets import upgraded

pytestmark = needs_quantizer
SCALES = (0.3, 0.5, 0.75, 1, 1.5, 2, 2.5)


def scales(pick, choices=SCALES):
    return {"s": np.float32([1, 1, pick(choices), pick(choices)])}


# For each operator whose meaning or signature changed: an old opset, a body that computes y from x, and its weights.
OLD_FORMS = {
    "Resize": lambda pick: (10, f'y = Resize<mode = "{pick(["nearest", "linear"])}">(x, s)', scales(pick)),
    "Resize, computed scales": lambda pick: (10, "t = Abs(s)  y = Resize(x, t)", scales(pick)),
    "Upsample": lambda pick: (
        9,
        f'y = Upsample<mode = "{pick(["nearest", "linear"])}">(x, s)',
        scales(pick, SCALES[3:]),
    ),
    "Softmax": lambda pick: (11, f"y = {pick(['Softmax', 'LogSoftmax', 'Hardmax'])}<axis = {pick(range(4))}>(x)", {}),
    "Softmax, no axis": lambda pick: (pick([9, 11]), f"y = {pick(['Softmax', 'LogSoftmax', 'Hardmax'])}(x)", {}),
    "Clip": lambda pick: (9, f"y = Clip<{pick(['min = 0.1', 'max = 0.2', 'min = -0.5, max = 0.5'])}>(x)", {}),
    "Pad": lambda pick: (
        10,
        f'y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "{pick(["constant", "edge", "reflect"])}">(x)',
        {},
    ),
    "Slice": lambda pick: (9, f"y = Slice<starts = [{pick([1, -3])}], ends = [{pick([4, -1])}], axes = [2]>(x)", {}),
    "Split": lambda pick: (pick([11, 13]), f"a, y = Split<axis = {pick([1, 3])}>(x)", {}),
    "Reduce": lambda pick: (
        11,
        f"y = Reduce{pick(['Sum', 'Mean', 'Max', 'L2'])}<{pick(['axes = [1], ', ''])}keepdims = {pick([0, 1])}>(x)",
        {},
    ),
    "Squeeze": lambda pick: (11, f"u = Unsqueeze<axes = [{pick([0, 2])}]>(x)  y = Squeeze(u)", {}),
    "TopK": lambda pick: (9, f"y, i = TopK<k = 2, axis = {pick([1, 2])}>(x)", {}),
    "Pool": lambda pick: (
        10,
        f"y = {pick(['MaxPool', 'AveragePool'])}<kernel_shape = [2, 2], strides = [2, {pick([1, 2])}]>(x)",
        {},
    ),
    "RoiAlign": lambda pick: (
        pick([10, 13]),
        f"y = RoiAlign<output_height = 2, output_width = 2, sampling_ratio = {pick([0, 2])}>(x, r, i)",
        {"r": np.float32([[0.5, 1, 4, 3.5]]), "i": np.int64([0])},
    ),
    "GridSample": lambda pick: (
        16,
        f'y = GridSample<mode = "{pick(["bilinear", "nearest"])}">(x, g)',
        {"g": (1, 3, 3, 2)},
    ),
    "DFT": lambda pick: (
        17,
        f"u = Unsqueeze(x, a)  y = DFT{pick(['', '<axis = 2>'])}(u)",
        {"a": np.int64([4])},
    ),
    "Dropout": lambda pick: (10, f"y = Dropout<ratio = {pick([0.1, 0.9])}>(x)", {}),
}


def with_body(body, opset, given_weights, shape="1, 4, 5, 6"):
    note(f"opset {opset}: {body} {given_weights}")
    source = probing.model(f"g (float[{shape}] x) => (float y) {{ {body} }}", opset, **given_weights)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    return annotated(source)


def assert_same(source, result):
    for feed in probing.samples(source, 2):
        for wanted, got in zip(run(source, feed), run(result, feed), strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("form", OLD_FORMS)
@settings(max_examples=max(settings().max_examples // 5, 1))
@given(st.randoms(use_true_random=True))
def test_a_later_opset_computes_the_same(form, random):
    opset, body, given_weights = OLD_FORMS[form](random.choice)
    source = with_body(body, opset, given_weights)
    target = random.choice([version for version in (11, 13, 19, 21) if version > opset])
    note(f"to opset {target}")
    assert_same(source, upgraded(copy_of(source), target))


@given(st.randoms(use_true_random=True), st.sampled_from([Mode.QDQ, Mode.OPERATORS, Mode.DYNAMIC]))
def test_the_rewrites_before_quantization_compute_the_same(random, mode):
    pick = random.choice
    attributes = (
        f"alpha = {pick([1.0, 0.5])}, beta = {pick([1.0, 2.0])}, transA = {pick([0, 1])}, transB = {pick([0, 1])}"
    )
    weight = pick(["k = Identity(w)", f"k = Constant<value = float[2, 2] {{1, 2, {pick([3, -3])}, 4}}>()"])
    body = f"{weight}  h = Gemm<{attributes}>(x, {pick('kw')}, b)  y = {pick(['Relu(h)', 'MatMul(h, w)'])}"
    source = with_body(body, pick([9, 11, 17]), {"w": (2, 2), "b": pick([(2,), (1, 2), (2, 1), (1,)])}, "2, 2")
    with weights.scratch():
        request = Request(mode, NameList(["Gemm", "MatMul", "Relu"]), per_channel=pick([False, True]))
        assert_same(source, job.rewritten(copy_of(source), request))
