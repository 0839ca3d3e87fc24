import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnxruntime.quantization import quant_utils
from support import TIES_ZEROS_AND_EXTREMES, needs_quantizer, upstream

import ortquant_fixes

pytestmark = needs_quantizer
bounds = TIES_ZEROS_AND_EXTREMES | st.floats(width=32) | st.floats(-8, 8, width=32)


def outcome(*arguments):
    try:
        with np.errstate(all="ignore"):
            return [(part.dtype, part.shape, part.tobytes()) for part in quant_utils.compute_scale_zp(*arguments)]
    except AssertionError:  # Upstream's answer to NaN.
        return None


@settings(max_examples=max(150, settings().max_examples))
@given(
    st.lists(st.tuples(bounds, bounds), min_size=5, max_size=20),
    st.sampled_from([TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16]),
    st.sampled_from([(), (1,)]),
    st.booleans(),
    st.booleans(),
)
def test_scale_and_zero_point_are_upstreams_to_the_bit(pairs, kind, shape, symmetric, reduce_range):
    limits = quant_utils.get_qmin_qmax_for_qType(kind, reduce_range, symmetric)
    calls = [(*(np.full(shape, bound, np.float32) for bound in sorted(pair)), *limits, symmetric) for pair in pairs]
    with upstream():
        theirs = [outcome(*arguments) for arguments in calls]
    assert [outcome(*arguments) for arguments in calls] == theirs


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("least_range", [None, 100.0])
def test_ordinary_ranges_and_a_least_range(symmetric, least_range):
    limits = quant_utils.get_qmin_qmax_for_qType(TensorProto.INT8, False, symmetric)
    ranges = [(-1, 2), (-3, 0.5), (0.25, 0.5), (-0.5, -0.25), (0, 0)]
    calls = [(np.array(low, "f"), np.array(high, "f"), *limits, symmetric, least_range) for low, high in ranges]
    ours = [outcome(*arguments) for arguments in calls]
    # Not plain upstream: on 1.18 a least range gives it a float64 scale, which another fix corrects.
    ortquant_fixes.install(skip=["single-numbers"])
    assert ours == [outcome(*arguments) for arguments in calls]
