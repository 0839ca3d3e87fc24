"""Tests of the fixes in `fixes/quantizer/ranges.py`."""

import numpy as np
import pytest
from fix_support import ROWS, ignores_warnings, quantized_count, rows, rows_of_width, unchecked, warnings_of
from onnx import numpy_helper
from onnxruntime.quantization import QuantType
from support import assert_parity, needs_quantizer, no_warning, run, static_modes, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime.release import release_is

pytestmark = [needs_quantizer, ignores_warnings]


@pytest.mark.parametrize(("size", "is_lost"), [(50, False), (80, True)])
def test_a_concat_stays_float_when_an_input_keeps_under_four_levels(size, is_lost):
    source = rows_of_width("big = Mul(x, size)  y = Concat<axis = 1>(big, x)", size=np.array(size, "f"))
    assert ("so unequal" in warnings_of(lambda: probing.static(source, [{"x": np.eye(4, dtype="f")}]))) == is_lost


@pytest.mark.skipif(release_is("<1.24"), reason="needs 4 bits beside any onnx")
def test_a_concat_is_not_blamed_for_a_narrow_type():
    source = rows_of_width("big = Mul(x, size)  y = Concat<axis = 1>(big, x)", 21, size=np.array(3, "f"))
    types = {"activation_type": QuantType.QUInt4, "weight_type": QuantType.QUInt4}
    assert "so unequal" not in warnings_of(lambda: probing.static(source, [{"x": np.eye(4, dtype="f")}], **types))


def joined(factor):
    text = """g (float[2, 4] x) => (float[8, 2] y) { h = MatMul(x, w)
        scores = Sigmoid(h)  boxes = Mul(h, k)  c = Concat<axis = 1>(boxes, scores)  y = Transpose(c) }"""
    return probing.model(text, w=(4, 4), k=np.float32([factor]))


@unchecked
@static_modes
def test_scores_beside_boxes(quantize):
    source = joined(300)
    feed = probing.samples(source)[0]
    with warns("Concat joins ranges so unequal"):
        result = quantize(source, reduce_range=True)
    np.testing.assert_allclose(run(result, feed)[0][4:], run(source, feed)[0][4:], atol=0.03)
    assert_parity(lambda: quantize(joined(2)))


def test_a_mask_stays_float_with_one_warning():
    source = probing.model(
        ROWS + "{ h = MatMul(x, w)  t = Add(h, mask)  y = Softmax(t) }", w=(4, 4), mask=np.float32([0, 0, 0, -np.inf])
    )
    with warns("Add node.*'mask'.*Softmax") as caught:
        result = probing.static(source)
    assert len(caught) == 1 and quantized_count(result) == 1
    assert all(
        np.abs(numpy_helper.to_array(t)).max() < 1 for t in result.graph.initializer if t.name.endswith("_scale")
    )


@pytest.mark.parametrize("given", [{"rmin": -9, "rmax": 9}, {"scale": 0.1, "zero_point": 0}, {"rmin": -9}], ids=str)
def test_a_mask_is_quantized_only_under_a_whole_override(given):
    source = rows("t = Add(x, mask)  y = MatMul(x, w)", mask=np.float32([0, 0, 0, -3e38]), w=(4, 4))
    entry = {key: np.array(value, "i1" if key == "zero_point" else "f") for key, value in given.items()}
    options = {"TensorQuantOverrides": {"mask": [entry], "t": [entry]}}
    with no_warning() if len(given) == 2 else warns(r"as a mask is: Add node that gives 't' \(tensor 'mask'\)"):
        probing.static(source, extra_options=options)
