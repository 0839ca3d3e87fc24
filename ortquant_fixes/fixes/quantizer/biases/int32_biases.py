"""Read and rewrite the int32 biases of a quantized graph, with the scales that they depend on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, numpy_helper

from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLANNER, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.layers import channel_axis
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Part, Patch

INT32_MAX = 2**31 - 1

# The positions of the input's scale, the weight's scale and the bias.
_SLOTS = {"QLinearConv": (1, 4, 8), "QGemm": (1, 4, 6)}


class Biased(NamedTuple):
    """The names of a layer's two scales and of its int32 bias, and the axis of the weight's channels."""

    input_scale: str
    weight_scale: str
    bias: str
    axis: int


def _biased_nodes(graph: GraphProto) -> Iterator[Biased]:
    dequantizers = Pairs(graph).dequantizers
    for node in graph.node:
        if node.op_type in _SLOTS:
            input_scale, weight_scale, bias = (walk.operand(node, slot) for slot in _SLOTS[node.op_type])
            yield Biased(input_scale, weight_scale, bias, channel_axis(node, 2))
        elif len(node.input) > 2 and all(name in dequantizers for name in node.input[:3]):
            x, w, b = (dequantizers[name] for name in node.input[:3])
            if not walk.attribute(w, "block_size"):
                yield Biased(x.input[1], w.input[1], b.input[0], walk.attribute(w, "axis", 1))


class Biases:
    """`floats` are the initializers from before quantization. `uses` are the nodes whose bias was one of them."""

    def __init__(self, graph: GraphProto, floats: dict[str, TensorProto]) -> None:
        self.floats, self.tensors = floats, {tensor.name: tensor for tensor in graph.initializer}
        self.uses = list(filter(self.is_ours, _biased_nodes(graph)))

    def read(self, name: str) -> NDArray[Any]:
        return weights.to_array(self.tensors[name])

    def write(self, name: str, values: NDArray[Any]) -> None:
        old = self.read(name)
        self.tensors[name].CopyFrom(
            numpy_helper.from_array(np.asarray(values).reshape(old.shape).astype(old.dtype), name)
        )

    def is_ours(self, use: Biased) -> bool:
        is_int32 = use.bias in self.tensors and self.tensors[use.bias].data_type == TensorProto.INT32
        has_scales = use.input_scale in self.tensors and use.weight_scale in self.tensors
        return is_int32 and has_scales and use.bias.removesuffix("_quantized") in self.floats

    def bias(self, use: Biased) -> NDArray[Any]:
        return weights.to_array(self.floats[use.bias.removesuffix("_quantized")]).astype(np.float64)

    def scale(self, use: Biased) -> NDArray[Any]:
        return self.read(use.input_scale) * self.read(use.weight_scale)  # type: ignore[no-any-return]

    def is_stale(self, use: Biased) -> bool:
        """Whether a scale has changed since this bias was quantized."""
        scale = self.scale(use).astype(np.float64)
        error = np.abs(self.read(use.bias) * scale - self.bias(use))
        return bool(scale.all() and (error > scale + np.abs(self.bias(use)) / 100).any())

    def requantize(self, use: Biased) -> None:
        scale = self.scale(use)
        self.write(use.bias, np.clip((self.bias(use) / np.where(scale, scale, 1)).round(), -INT32_MAX, INT32_MAX))
        if f"{use.bias}_scale" in self.tensors:
            self.write(f"{use.bias}_scale", scale)


def repairing(repair: Callable[[Plan, Biases], None]) -> tuple[Part, ...]:
    """The parts of a fix that calls `repair` right after upstream has quantized."""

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
