import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnxruntime.quantization import QuantType
from support import MODES, assert_parity, needs_quantizer

from ortquant_fixes.fixes import probing

pytestmark = needs_quantizer
TIES_ZEROS_AND_EXTREMES = st.sampled_from(
    [0, -0.0, 0.5, 1.5, -2.5, 63.5, 127, -127, 255, 1e-44, 1e-36, 1e29, -1e29]
).map(np.float32)


@given(
    arrays(np.float32, (3, 5), elements=TIES_ZEROS_AND_EXTREMES | st.floats(-4, 4, width=32)),
    st.sampled_from(sorted(MODES)),
    st.sampled_from([QuantType.QInt8, QuantType.QUInt8]),
    st.booleans(),
    st.sampled_from([{}, {"WeightSymmetric": True}, {"WeightSymmetric": False}]),
)
def test_all_channels_at_once_give_upstreams_bytes(weight, mode, kind, reduce_range, extra):
    source = probing.model("g (float[2, 3] x) => (float[2, 5] y) { y = MatMul(x, w) }", w=weight)
    options = {"per_channel": True, "reduce_range": reduce_range, "weight_type": kind}
    options |= {} if mode == "dynamic" else {"activation_type": QuantType.QUInt8}
    assert_parity(lambda: MODES[mode](source, extra_options=dict(extra), **options))
