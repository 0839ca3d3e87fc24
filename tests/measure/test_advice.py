"""Each cure that `compare` names is followed, and must help."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import needs_quantizer, upstream

from ortquant_fixes import compare
from ortquant_fixes.cli.main import main
from ortquant_fixes.fixes import probing
from ortquant_fixes.measure import hardware
from ortquant_fixes.measure.timing import Speed

pytestmark = needs_quantizer
RANDOM = np.random.default_rng(0)
UNEVEN = np.float32([200] + [1] * 15)
FEEDS = [{"x": x} for x in RANDOM.standard_normal((20, 1, 16, 16), "f")]
SAFE = {"reduce_range": True, "activation_type": quantization.QuantType.QUInt8}


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr("ortquant_fixes.measure.comparison.time_against", lambda *_: Speed(2, 1.9, 2.1))


class Reader:
    def __init__(self):
        self.feeds = iter(FEEDS)

    def get_next(self):
        return next(self.feeds, None)


def save(body, named=True, **weights):
    model = probing.model(f"g (float[1, 16, 16] x) => (float[1, 16, 16] y) {{ {body} }}", **weights)
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}" if named else ""
    onnx.save(model, "in.onnx")


def result_of(is_static, **options):
    with upstream():
        if is_static:
            quantization.quantize_static("in.onnx", "out.onnx", Reader(), **options)
        else:
            quantization.quantize_dynamic("in.onnx", "out.onnx", **options)
    return compare("in.onnx", "out.onnx", FEEDS, target="sqnr=20")


def first_cure(is_static, **options):
    arguments = (before := result_of(is_static, **options)).comparison.advice[0].arguments
    after = result_of(is_static, **options | arguments)
    assert before.outcome == "missed" and after.ok and not after.comparison.advice
    return arguments


def test_uneven_channels_want_a_scale_each():
    save("h = MatMul(x, w)  y = Div(h, sizes)", w=RANDOM.standard_normal((16, 16), "f") * UNEVEN, sizes=UNEVEN)
    assert first_cure(False, reduce_range=True) == {"per_channel": True}


def test_outlier_channels_in_an_input_want_equalization():
    weight = np.random.default_rng(1).standard_normal((16, 16), "f") / UNEVEN[:, None]
    save("h = Mul(x, sizes)  y = MatMul(h, w)", w=weight, sizes=UNEVEN)
    options = {"reduce_range": True, "per_channel": True}
    assert "preprocess --equalize" in result_of(False, **options).comparison.advice[0].cure
    assert main(["preprocess", "in.onnx", "in.onnx", "--equalize"]) == 0
    assert result_of(False, **options).ok


def test_a_dynamic_convolution_with_uneven_channels_is_excluded():
    weight = RANDOM.standard_normal((16, 16, 1), "f") * UNEVEN[:, None, None]
    save("h = Conv(x, w)  d = Div(h, sizes)  y = Conv(d, v)", w=weight, sizes=UNEVEN[:, None], v=(16, 16, 1))
    assert first_cure(False, weight_type=quantization.QuantType.QUInt8) == {"nodes_to_exclude": ["to_h"]}


def test_a_harmful_tensor_takes_all_the_nodes_around_it():
    body = "a = MatMul(x, w)  h = Mul(a, sizes)  t = Transpose<perm = [0, 2, 1]>(h)  d = Div(t, rows)  y = MatMul(d, v)"
    weights = {"w": (16, 16), "v": (16, 16), "sizes": UNEVEN, "rows": UNEVEN[:, None]}
    save(body, **weights)
    options = SAFE | {"op_types_to_quantize": ["MatMul", "Mul", "Transpose"]}
    assert {"to_h", "to_t"} <= set(first_cure(True, **options)["nodes_to_exclude"])
    save(body, named=False, **weights)
    (advice,) = result_of(True, **options).comparison.advice
    assert "Only named nodes" in advice.cure and not advice.arguments


@pytest.mark.parametrize("is_static", [True, False])
def test_full_range_weights_tie_a_verdict_to_the_processor(is_static):
    save("y = MatMul(x, w)", w=np.eye(16, dtype="f"))
    full, reduced = result_of(is_static), result_of(is_static, reduce_range=True, per_channel=True)
    assert "without VNNI" in full.verdict and "VNNI" not in reduced.verdict + str(reduced.comparison.notes)
    assert compare("in.onnx", "out.onnx", FEEDS, profile="arm").comparison.saturating_nodes == 0


@pytest.mark.parametrize("is_static", [True, False])
def test_weights_that_would_saturate_elsewhere_are_not_met(is_static):
    """On a processor without VNNI they saturate here, and the target is missed."""
    save("y = MatMul(x, w)", w=np.sign(np.random.default_rng(0).standard_normal((16, 16), "f")))
    full = result_of(is_static)
    (cure,) = [each.arguments for each in full.comparison.advice if "VNNI" in each.cause]
    assert not full.ok and result_of(is_static, **cure).ok


@pytest.mark.parametrize("is_static", [True, False])
def test_saturation_is_imitated_where_it_cannot_be_measured(is_static, monkeypatch):
    monkeypatch.setattr("ortquant_fixes.measure.vnni.saturates_here", lambda: False)
    monkeypatch.setattr(hardware, "CPU", replace(hardware.CPU, imitates_arm=True))  # So that no processor saturates.
    weight = np.random.default_rng(0).standard_normal((16, 16), "f")
    save("y = MatMul(x, w)", w=np.sign(weight))
    assert len(result_of(is_static).comparison.saturated_elsewhere) == 1
    lax = compare("in.onnx", "out.onnx", FEEDS, target="cosine=0.1")
    assert lax.outcome == "not shown" and "reduce_range=True" in lax.verdict
    weight[0, 0] = 9  # Only one weight is large, so no two products overflow.
    save("y = MatMul(x, w)", w=weight)
    facts = result_of(is_static).comparison
    assert facts.saturating_nodes == 1 and not facts.saturated_elsewhere
