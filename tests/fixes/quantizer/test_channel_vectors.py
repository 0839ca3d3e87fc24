import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnxruntime.quantization import QuantType
from support import MODES, TIES_ZEROS_AND_EXTREMES, assert_parity, needs_quantizer

from ortquant_fixes.fixes import probing

pytestmark = needs_quantizer


@given(
    arrays(np.float32, (3, 5), elements=TIES_ZEROS_AND_EXTREMES | st.floats(-4, 4, width=32)),
    st.sampled_from(sorted(MODES)),
    st.sampled_from([QuantType.QInt8, QuantType.QUInt8]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([{}, {"WeightSymmetric": True}, {"WeightSymmetric": False}]),
)
def test_weights_get_upstreams_bytes(weight, mode, kind, per_channel, reduce_range, extra):
    source = probing.model("g (float[2, 3] x) => (float[2, 5] y) { y = MatMul(x, w) }", w=weight)
    options = {"per_channel": per_channel, "reduce_range": reduce_range, "weight_type": kind}
    options |= {} if mode == "dynamic" else {"activation_type": QuantType.QUInt8}
    # Older releases turn these uint8 weights into int8.
    skip = ["channel-weight-type", "ruined-results", "wiped-channels"]
    assert_parity(lambda: MODES[mode](source, extra_options=dict(extra), **options), skip=skip)
