"""A bias that does not fit int32 at its scale gets a wider weight scale, and only such a bias."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import planner
from ortquant_fixes.fixes.hosts.planner import PLANNER
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES, release_is
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.patching.fix import Fix, Kind, Patch

_INT32_MAX = 2**31 - 1
# Half of int32, as the kernel adds the products to the bias in the same accumulator.
_ROOM = 2**30
_SLOTS = {"QLinearConv": (1, 4, 8), "QGemm": (1, 4, 6)}


class _Biased(NamedTuple):
    input_scale: str
    weight_scale: str
    bias: str
    axis: int


def _biased_nodes(graph: GraphProto) -> Iterator[_Biased]:
    dequantizers = {node.output[0]: node for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in graph.node:
        if node.op_type in _SLOTS:
            input_scale, weight_scale, bias = (walk.operand(node, slot) for slot in _SLOTS[node.op_type])
            is_rows = node.op_type == "QLinearConv" or walk.attribute(node, "transB", 0)
            yield _Biased(input_scale, weight_scale, bias, 0 if is_rows else 1)
        elif len(node.input) > 2 and all(name in dequantizers for name in node.input[:3]):
            x, w, b = (dequantizers[name] for name in node.input[:3])
            if not walk.attribute(w, "block_size"):
                yield _Biased(x.input[1], w.input[1], b.input[0], walk.attribute(w, "axis", 1))


class _Repair:
    def __init__(self, graph: GraphProto, floats: dict[str, TensorProto]) -> None:
        self.floats, self.tensors = floats, {tensor.name: tensor for tensor in graph.initializer}

    def read(self, name: str) -> NDArray[Any]:
        return weights.to_array(self.tensors[name])

    def write(self, name: str, values: NDArray[Any]) -> None:
        old = self.read(name)
        self.tensors[name].CopyFrom(
            numpy_helper.from_array(np.asarray(values).reshape(old.shape).astype(old.dtype), name)
        )

    def is_ours(self, use: _Biased) -> bool:
        is_int32 = use.bias in self.tensors and self.tensors[use.bias].data_type == TensorProto.INT32
        has_scales = use.input_scale in self.tensors and use.weight_scale in self.tensors
        return is_int32 and has_scales and use.bias.removesuffix("_quantized") in self.floats

    def bias(self, use: _Biased) -> NDArray[Any]:
        return weights.to_array(self.floats[use.bias.removesuffix("_quantized")]).astype(np.float64)

    def scale(self, use: _Biased) -> NDArray[Any]:
        return self.read(use.input_scale) * self.read(use.weight_scale)  # type: ignore[no-any-return]

    def widen(self, use: _Biased) -> bool:
        bias, scale = np.abs(self.bias(use)), self.scale(use)
        saturates = bias > scale.astype(np.float64) * _INT32_MAX
        source = use.weight_scale.removesuffix("_scale")
        stored = self.tensors.get(f"{source}_quantized")
        if not saturates.any() or (
            stored is not None and (source not in self.floats or weights.byte_size(stored) < np.prod(stored.dims))
        ):
            return False
        old = self.read(use.weight_scale)
        needed = np.where(saturates, np.maximum(bias / _ROOM, np.nextafter(*np.array([0, 1], old.dtype))), 0)
        needed = needed.reshape(-1, old.size).max(axis=0).reshape(old.shape) / self.read(use.input_scale).item()
        self.write(use.weight_scale, np.maximum(old, needed))
        if stored is not None:
            values = weights.to_array(self.floats[source])
            shape = [old.size if axis == use.axis % max(values.ndim, 1) else 1 for axis in range(values.ndim)]
            steps, zero_point = self.read(use.weight_scale).reshape(shape), self.read(f"{source}_zero_point")
            limits = np.iinfo(zero_point.dtype)
            self.write(
                stored.name, np.clip((values / steps).round() + zero_point.reshape(shape), limits.min, limits.max)
            )
        return True

    def is_stale(self, use: _Biased) -> bool:
        """Whether a scale has changed since this bias was quantized."""
        scale = self.scale(use).astype(np.float64)
        error = np.abs(self.read(use.bias) * scale - self.bias(use))
        return bool(scale.all() and (error > scale + np.abs(self.bias(use)) / 100).any())

    def requantize(self, use: _Biased) -> None:
        scale = self.scale(use)
        self.write(use.bias, np.clip((self.bias(use) / np.where(scale, scale, 1)).round(), -_INT32_MAX, _INT32_MAX))
        if f"{use.bias}_scale" in self.tensors:
            self.write(f"{use.bias}_scale", scale)


def _fit_biases(proceed: Any, quantizer: Any) -> Any:
    plan = planner.root_plan(quantizer)
    if (
        plan is None
        or plan.mode is Mode.DYNAMIC
        or getattr(quantizer, "qdq_disable_weight_adjust_for_int32_bias", False)
    ):
        return proceed(quantizer)
    floats = {tensor.name: tensor for tensor in plan.graph.initializer if plan.is_float(plan.plain(tensor.name))}
    result = proceed(quantizer)
    repair = _Repair(plan.graph, floats)
    uses = list(filter(repair.is_ours, _biased_nodes(plan.graph)))
    widened = {use.weight_scale for use in uses if repair.widen(use)}
    for use in uses:
        # In the QOperator format upstream may widen a tied weight itself, and leave earlier biases behind.
        if not widened.isdisjoint(use[:2]) or (plan.mode is Mode.OPERATORS and repair.is_stale(use)):
            repair.requantize(use)
    return result


def _let_upstream_widen(
    proceed: Any, quantizer: Any, input_scale: Any, weight_scale: Any, *args: Any, **kwargs: Any
) -> Any:
    if weight_scale.size > 1 and release_is("<1.27"):
        return False, weight_scale  # These releases then quantize the weight again without its axis.
    # It writes into this array, which is read-only once it has widened it before.
    return proceed(quantizer, input_scale, weight_scale.copy(), *args, **kwargs)


def _probe() -> bool:
    text = "g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) { y = Conv(x, w, b) }"
    source = probing.model(text, w=np.full((1, 1, 1, 1), 1e-9, np.float32), b=np.array([3], np.float32))
    return probing.differs(source, probing.operators(source))


FIX = Fix(
    name="bias-saturation",
    kind=Kind.CORRECTNESS,
    fault="With tiny weights a bias overflows int32, and the layer loses it.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        PLANNER,
        *(Patch(target, _fit_biases) for target in seams.QUANTIZE_MODEL),
        Patch(seams.operators(*seams.BIAS_CHECK), _let_upstream_widen, ">=1.23"),
    ),
)
