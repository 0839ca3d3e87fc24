"""A repaired model for another runtime lands on the emulator of Qualcomm's HTP, whole. `tox -e qnn` installs that."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType
from support import run, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.measure import hardware

pytestmark = pytest.mark.skipif(hardware.plugin() is None, reason="needs onnxruntime-qnn on x86-64 Linux")
RANDOM = np.random.default_rng(0)
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
FOR_QNN = {"extra_options": {"QDQKeepRemovableActivations": True}}
IMAGES = "g (float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y)"


def kernel():
    return RANDOM.standard_normal((16, 16, 1, 1)).astype("f") / 4


def float_layer_between_quantized_ones():
    """The middle layer has a huge weight for a channel that is always zero."""
    weights = {f"w{index}": kernel() for index in range(5)}
    weights["w1"][0], weights["w2"][:, 0] = 1e-9, 100
    body = "a = Conv(x, w0)  b = Conv(a, w1)  c = Conv(b, w2)  d = Conv(c, w3)  y = Conv(d, w4)"
    return probing.model(f"{IMAGES} {{ {body} }}", **weights)


def pruned_channel():
    weight, bias = kernel(), np.zeros(16, "f")
    weight[0], bias[0], weight[1] = np.abs(weight[0]) * 300, -1e5, 0
    return probing.model(f"{IMAGES} {{ a = Conv(x, w, b)  r = Relu(a)  y = Conv(r, v) }}", w=weight, b=bias, v=kernel())


@pytest.mark.parametrize("make", [float_layer_between_quantized_ones, pruned_channel])
@pytest.mark.parametrize(
    "options", [UNSIGNED | FOR_QNN, {"extra_options": {"ActivationSymmetric": True, "QuantizeBias": False}}]
)
def test_the_repaired_model_runs_rightly_on_the_htp(make, options):
    feeds = probing.samples(source := make(), 8)
    with warns("is repaired"):
        onnx.save(probing.static(source, feeds, **options), "out.onnx")
    runner, fault = hardware.place(Path("out.onnx"), "it")
    assert not fault
    expected = run(source, feeds[0])[0]
    assert np.linalg.norm(runner.run(feeds[0])["y"] - expected) < 0.2 * np.linalg.norm(expected)
