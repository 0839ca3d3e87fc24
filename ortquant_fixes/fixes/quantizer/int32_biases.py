"""Fixes for biases that overflow int32 or round to zero. They edit the scales after upstream has quantized."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLANNER, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.layers import channel_axis
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Part, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

# --- Reading and rewriting int32 biases ---
# Both fixes below change a scale in the quantized graph, and then quantize the biases that depend on it again.


INT32_MAX = 2**31 - 1

# The positions of the input's scale, the weight's scale and the bias.
_SLOTS = {"QLinearConv": (1, 4, 8), "QGemm": (1, 4, 6)}


class BiasedLayer(NamedTuple):
    """Holds the names of a layer's two scales and of its int32 bias, and the channel axis of its weight."""

    input_scale: str
    weight_scale: str
    bias: str
    axis: int


def _biased_nodes(graph: GraphProto) -> Iterator[BiasedLayer]:
    dequantizers = Pairs(graph).dequantizers
    for node in graph.node:
        if node.op_type in _SLOTS:
            input_scale, weight_scale, bias = (walk.operand(node, slot) for slot in _SLOTS[node.op_type])
            yield BiasedLayer(input_scale, weight_scale, bias, channel_axis(node, 2))
        elif len(node.input) > 2 and all(name in dequantizers for name in node.input[:3]):
            x, w, b = (dequantizers[name] for name in node.input[:3])
            if not walk.attribute(w, "block_size"):
                yield BiasedLayer(x.input[1], w.input[1], b.input[0], walk.attribute(w, "axis", 1))


class Biases:
    """Reads and rewrites the int32 biases of a quantized graph, and their scales.

    `floats` are the initializers from before quantization. `uses` are the layers whose bias was one of them.
    """

    def __init__(self, graph: GraphProto, floats: dict[str, TensorProto]) -> None:
        self.floats, self.tensors = floats, {tensor.name: tensor for tensor in graph.initializer}
        self.uses = list(filter(self.was_quantized_here, _biased_nodes(graph)))

    def read(self, name: str) -> NDArray[Any]:
        return weights.to_array(self.tensors[name])

    def write(self, name: str, values: NDArray[Any]) -> None:
        old = self.read(name)
        self.tensors[name].CopyFrom(
            numpy_helper.from_array(np.asarray(values).reshape(old.shape).astype(old.dtype), name)
        )

    def was_quantized_here(self, use: BiasedLayer) -> bool:
        is_int32 = use.bias in self.tensors and self.tensors[use.bias].data_type == TensorProto.INT32
        has_scales = use.input_scale in self.tensors and use.weight_scale in self.tensors
        return is_int32 and has_scales and use.bias.removesuffix("_quantized") in self.floats

    def bias(self, use: BiasedLayer) -> NDArray[Any]:
        return weights.to_array(self.floats[use.bias.removesuffix("_quantized")]).astype(np.float64)

    def scale(self, use: BiasedLayer) -> NDArray[Any]:
        return self.read(use.input_scale) * self.read(use.weight_scale)  # type: ignore[no-any-return]

    def is_stale(self, use: BiasedLayer) -> bool:
        """Return whether a scale has changed since this bias was quantized."""
        scale = self.scale(use).astype(np.float64)
        error = np.abs(self.read(use.bias) * scale - self.bias(use))
        return bool(scale.all() and (error > scale + np.abs(self.bias(use)) / 100).any())

    def requantize(self, use: BiasedLayer) -> None:
        scale = self.scale(use)
        self.write(use.bias, np.clip((self.bias(use) / np.where(scale, scale, 1)).round(), -INT32_MAX, INT32_MAX))
        if f"{use.bias}_scale" in self.tensors:
            self.write(f"{use.bias}_scale", scale)


def _after_quantizing(repair: Callable[[Plan, Biases], None]) -> tuple[Part, ...]:
    """Return the parts of a fix that calls `repair` right after upstream has quantized the model."""

    def around(proceed: Any, quantizer: Any) -> Any:
        plan = root_plan(quantizer)
        if plan is None or plan.mode is Mode.DYNAMIC:
            return proceed(quantizer)
        floats = {tensor.name: tensor for tensor in plan.graph.initializer if tensor.data_type in FLOAT_TYPES}
        for node in plan.graph.node:
            if node.op_type == "Gemm" and walk.attribute(node, "beta", 1.0) == 0:
                floats.pop(walk.operand(node, 2), None)  # Its integers are meant to be zeros.
        result = proceed(quantizer)
        repair(plan, Biases(plan.graph, floats))
        return result

    return PLANNER, *(Patch(target, around) for target in seams.QUANTIZE_MODEL)


# --- bias-saturation ---
# If a bias does not fit int32 at its scale, the weight's scale is raised until it does. Other layers stay as they are.


# This is half of the int32 range, because the kernel adds the products to the bias in the same accumulator.
_LARGEST_BIAS = 2**30


def _widen_weight_scale(biases: Biases, use: BiasedLayer) -> bool:
    """If the bias overflows, raise the weight's scale and round the weight again. Return whether that was done."""
    bias, scale = np.abs(biases.bias(use)), biases.scale(use)
    saturates = bias > scale.astype(np.float64) * INT32_MAX
    source = use.weight_scale.removesuffix("_scale")
    stored = biases.tensors.get(f"{source}_quantized")
    if not saturates.any():
        return False
    if stored is not None:
        is_packed = weights.byte_size(stored) < np.prod(stored.dims)  # Two 4-bit values to a byte.
        if is_packed or source not in biases.floats:
            return False
    old = biases.read(use.weight_scale)
    least_positive = np.nextafter(old.dtype.type(0), old.dtype.type(1))
    needed = np.where(saturates, np.maximum(bias / _LARGEST_BIAS, least_positive), 0)
    needed = needed.reshape(-1, old.size).max(axis=0).reshape(old.shape) / biases.read(use.input_scale).item()
    biases.write(use.weight_scale, np.maximum(old, needed))
    if stored is not None:
        values = weights.to_array(biases.floats[source])
        shape = [old.size if axis == use.axis % max(values.ndim, 1) else 1 for axis in range(values.ndim)]
        steps, zero_point = biases.read(use.weight_scale).reshape(shape), biases.read(f"{source}_zero_point")
        limits = np.iinfo(zero_point.dtype)
        biases.write(stored.name, np.clip((values / steps).round() + zero_point.reshape(shape), limits.min, limits.max))
    return True


def _fit_biases(plan: Plan, biases: Biases) -> None:
    """Raise the weight scale of each layer whose bias overflows, and quantize the affected biases again."""
    if getattr(plan.quantizer, "qdq_disable_weight_adjust_for_int32_bias", False):
        return
    widened = {use.weight_scale for use in biases.uses if _widen_weight_scale(biases, use)}
    for use in biases.uses:
        # In the QOperator format, upstream may raise the scale of a tied weight itself without updating the biases that
        # it has already quantized. In float16, its division overflows long before int32 does.
        is_suspect = plan.mode is Mode.OPERATORS or biases.scale(use).dtype == np.float16
        if not widened.isdisjoint(use[:2]) or (is_suspect and biases.is_stale(use)):
            biases.requantize(use)
            log_change(BIAS_SATURATION, [f"bias {plan.plain(use.bias)!r}"])


def _let_upstream_widen(
    proceed: Any, quantizer: Any, input_scale: Any, weight_scale: Any, *args: Any, **kwargs: Any
) -> Any:
    """Work around two faults in upstream's own check of whether a bias fits int32."""
    if weight_scale.size > 1 and release_is("<1.27"):
        return False, weight_scale  # These releases then quantize the weight again without its axis.
    # Upstream writes into this array, which is read-only if it has raised the same scale before.
    return proceed(quantizer, input_scale, weight_scale.copy(), *args, **kwargs)


def _probe_bias_saturation() -> bool:
    text = "g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) { y = Conv(x, w, b) }"
    source = probing.model(text, w=np.full((1, 1, 1, 1), 1e-9, np.float32), b=np.array([3], np.float32))
    return probing.differs(source, probing.operators(source))


BIAS_SATURATION = Fix(
    name="bias-saturation",
    fault="With tiny weights, a layer's bias overflows int32 and is lost.",
    probe=_probe_bias_saturation,
    cure=(
        *_after_quantizing(_fit_biases),
        Patch(seams.operators(*seams.BIAS_CHECK), _let_upstream_widen, ">=1.23"),
    ),
    report="microsoft/onnxruntime#22020",
)


# --- vanishing-bias ---
# An input or a weight that is all zeros gets the scale 1. That makes the bias's scale far too large, and the bias
# rounds to 0. Any other scale represents zeros equally well, so a smaller one is chosen.


_BIAS_STEPS = (
    1024  # How many steps the largest value of the bias gets. More would narrow the input's range for nothing.
)


def _scale_of_zeros(plan: Plan, biases: Biases, use: BiasedLayer) -> str | None:
    """Return the name of the layer's weight scale or input scale if that tensor is all zeros, or else None."""
    for name in (use.weight_scale, use.input_scale):
        tensor = name.removesuffix("_scale")
        if (biases.read(name) == 1).all():
            if tensor in biases.floats and not weights.to_array(biases.floats[tensor]).any():
                return name
            if tensor in plan.ranges and not np.any(plan.ranges[tensor].range_value):
                return name
    return None


def _narrow_scales_of_zeros(plan: Plan, biases: Biases) -> None:
    narrowed = set()
    for use in biases.uses:
        if (name := _scale_of_zeros(plan, biases, use)) is None:
            continue
        bias, scale = biases.bias(use), biases.scale(use).astype(np.float64)
        largest = np.abs(bias).max(initial=0)
        if np.abs(biases.read(use.bias) * scale - bias).max(initial=0) > largest / 100:
            old = biases.read(name)
            biases.write(name, np.maximum(old * largest / _BIAS_STEPS / scale.max(), np.finfo(old.dtype).tiny))
            narrowed.add(name)
            plan.note(
                "Only zeros were seen in these tensors, so other values will be clipped",
                repr(name.removesuffix("_scale")),
            )
    for use in biases.uses:
        if not narrowed.isdisjoint(use[:2]):
            biases.requantize(use)
            log_change(VANISHING_BIAS, [f"bias {plan.plain(use.bias)!r}"])


def _probe_vanishing_bias() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { zeros = Sub(x, x)  y = Gemm(zeros, w, b) }"
    source = probing.model(text, w=(4, 4), b=np.array([1, -2, 3, 4], np.float32) / 1000)
    return probing.differs(source, probing.static(source))


VANISHING_BIAS = Fix(
    name="vanishing-bias",
    fault="A bias rounds to 0 if the layer's input or weight is all zeros.",
    probe=_probe_vanishing_bias,
    cure=_after_quantizing(_narrow_scales_of_zeros),
)
