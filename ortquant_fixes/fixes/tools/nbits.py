"""What the fixes of the weight-only quantizers share: a model's layers, the user's request, and helpers for probes.

The quantizers are `MatMulNBitsQuantizer` (`MatMul4BitsQuantizer` before 1.22) and `MatMulBnb4Quantizer`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.tools import tool_seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.dataflow import Dataflow, Node, Scope
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.layers import Weight, drop_unread, weight_at
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.runtime.release import release_is

_WEIGHT_SLOTS = {"MatMul": 1, "Gemm": 1, "Gather": 0}


class NBitsLayer:
    """A node and its stored weight, with the graphs that hold them."""

    def __init__(self, weight: Weight) -> None:
        self.node, self.scope, self._slot = weight.node.proto, weight.node.scope.graph, weight.slot
        self.weight_name, self.weight_scope, self.tensor = weight.stored.name, weight.stored.scope.graph, weight.tensor
        self.shape = [self.tensor.dims[axis] for axis in weight.axes]  # As the node sees it.
        # The nodes that carry the weight to this one: its Constant, if any, then each Identity, Transpose and Cast.
        self.route = [node.proto for node in (weight.stored.producer, *weight.views) if node]

    @property
    def is_hidden(self) -> bool:
        """Whether upstream overlooks the weight, as it does unless a MatMul or a Gather reads an initializer."""
        return bool(self.route) or self.node.op_type == "Gemm"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which the node receives the weight."""
        casts = [walk.attribute(node, "to") for node in self.route if node.op_type == "Cast"]
        return np.dtype(helper.tensor_dtype_to_np_dtype(casts[-1] if casts else self.tensor.data_type))

    def read(self) -> NDArray[Any]:
        """Return the weight's values as the node receives them."""
        values: NDArray[Any] = numpy_helper.to_array(self.tensor)
        for node in self.route:
            if node.op_type == "Transpose":
                values = values.transpose(walk.attribute(node, "perm"))
            elif node.op_type == "Cast":
                values = values.astype(helper.tensor_dtype_to_np_dtype(walk.attribute(node, "to")))
        return values

    def point_at(self, name: str) -> None:
        """Make the node read its weight from the tensor of this name."""
        self.node.input[self._slot] = name

    def is_finite(self) -> bool:
        return self.tensor.data_type not in FLOAT_TYPES or bool(np.isfinite(numpy_helper.to_array(self.tensor)).all())


def weight_slots(node: NodeProto) -> list[int]:
    """Return the position of the input that the quantizers treat as this node's weight, if it has one."""
    return [_WEIGHT_SLOTS[node.op_type]] if walk.is_op(node, *_WEIGHT_SLOTS) else []


def _weight_of_another_type(node: Node, slot: int) -> Weight | None:
    """Return a stored tensor that is neither float32 nor float16. The fixes must exclude or report those."""
    value, views = node.inputs.get(slot), list[Node]()
    while value and value.producer and value.producer.is_op("Identity", "Transpose", "Cast"):
        views.insert(0, value.producer)
        value = value.producer.inputs.get(0)
    if value is None or value.tensor is None or value.tensor.data_type in FLOAT_TYPES:
        return None
    return Weight(node, slot, value, value.tensor, tuple(views), tuple(range(len(value.tensor.dims))))


def _layers_in(scope: Scope, slots_of: Callable[[NodeProto], Iterable[int]]) -> Iterator[NBitsLayer]:
    for node in scope.nodes:
        for slot in slots_of(node.proto):
            weight = weight_at(node, slot) or _weight_of_another_type(node, slot)
            constant = weight.stored.producer if weight else None
            if weight and (not constant or constant.proto.attribute[0].name == "value"):  # A sparse one might grow.
                yield NBitsLayer(weight)
        for branch in node.branches:
            yield from _layers_in(branch, slots_of)


def find_layers(model: ModelProto, slots_of: Callable[[NodeProto], Iterable[int]] = weight_slots) -> list[NBitsLayer]:
    """Return a layer for each stored tensor that a node, at any depth, reads at one of the positions `slots_of(node)`.

    Like upstream, this treats an initializer as a weight even if it is also listed as an input.
    """
    try:
        flow = Dataflow(model, overridable=False)
    except KeyError:  # A node reads an undefined tensor. Upstream accepts such a fragment, so it is left to upstream.
        return []
    return list(_layers_in(flow.main, slots_of))


def drop_float_weights(graph: GraphProto, names: Collection[str]) -> None:
    """Remove the named weights that nothing reads. Their annotations stay, as do those of the ones upstream removes."""
    if not names:
        return
    annotations = [(scope, list(scope.value_info)) for scope in walk.graphs(graph)]
    drop_unread(graph, names)
    for scope, values in annotations:
        if len(scope.value_info) < len(values):
            scope.ClearField("value_info")
            scope.value_info.extend(values)


class NBitsRequest:
    """What the user has asked of a weight-only quantizer, in the same form for each class, algorithm and release."""

    def __init__(self, quantizer: Any) -> None:
        self.quantizer = quantizer
        self.config: Any = getattr(quantizer, "algo_config", None)
        self.algorithm: str = self.config.algorithm if self.config else "bnb4"
        # RTN (round to nearest), k_quant and GPTQ share their code, which is separate from the other algorithms'.
        self.is_like_rtn = self.algorithm in ("RTN", "k_quant", "GPTQ")
        # These two read the block size and the bits from `algo_config`, not from the quantizer.
        self.has_own_blocks = self.algorithm in ("DEFAULT", "HQQ")
        self.is_known = self.is_like_rtn or self.has_own_blocks or self.config is None
        self.is_qdq = getattr(getattr(self.config, "quant_format", None), "name", "") == "QDQ"
        self.op_types: set[str] = set(getattr(self.config, "op_types_to_quantize", ["MatMul"]))
        self.included: set[str] = set(getattr(quantizer, "nodes_to_include", None) or ())
        self.per_node: dict[str, dict[str, Any]] = getattr(self.config, "customized_weight_config", None) or {}
        settings: Any = self.config if self.has_own_blocks else quantizer
        self.block_size: int = settings.block_size
        self.bits: int = getattr(settings, "bits", 4)

    @property
    def model(self) -> ModelProto:
        """The quantizer's model: the float one before `process`, and the quantized one after it."""
        return self.quantizer.model.model  # type: ignore[no-any-return]

    def wants(self, node: NodeProto) -> bool:
        """Tell whether the user has asked for this node to be quantized. A Gemm counts as a MatMul."""
        if not self.is_known or node.name in self.quantizer.nodes_to_exclude:
            return False
        if node.op_type in ("MatMul", "Gemm") and (self.is_like_rtn or "MatMul" in self.op_types):
            return True
        return node.op_type in self.op_types or node.name in self.included

    def wanted_layers(self) -> list[NBitsLayer]:
        """Return the layers with a stored weight that the user has asked to quantize."""
        return [layer for layer in find_layers(self.model) if self.wants(layer.node)]

    def reached_layers(self) -> list[NBitsLayer]:
        """Return the wanted layers that upstream will try to quantize."""
        return [layer for layer in self.wanted_layers() if not layer.is_hidden and not self.why_skipped(layer)]

    def why_skipped(self, layer: NBitsLayer) -> str | None:
        """Return why the chosen algorithm skips this layer, or None if it does not."""
        if layer.node.op_type == "Gather" and (self.algorithm != "DEFAULT" or self.bits != 4):
            return "only the default algorithm quantizes tables, and only to 4 bits"
        if layer.node.op_type == "Gemm" and not self.wants(NodeProto(op_type="MatMul", name=layer.node.name)):
            return "a Gemm is quantized as a MatMul, which op_types_to_quantize lacks"
        if self.is_like_rtn and layer.scope is not self.model.graph:
            return f"{self.algorithm} does not enter subgraphs, as the default algorithm does"
        return None

    def why_unfit(self, layer: NBitsLayer) -> str | None:
        """Return why this layer's weight cannot be quantized in blocks, or None if it can."""
        tensor = layer.tensor
        if tensor.data_type not in (*FLOAT_TYPES, TensorProto.BFLOAT16):
            return f"the weight has the type {TensorProto.DataType.Name(tensor.data_type).lower()}"
        axis = getattr(self.config, "quant_axes", {}).get("Gather", 1)
        if layer.node.op_type == "Gather" and not -len(tensor.dims) <= axis < len(tensor.dims):
            return f"the table has no axis {axis}"
        if 0 in tensor.dims:
            return "the weight is empty"
        return None if layer.is_finite() else "the weight holds an infinity or a NaN"


# --- Helpers for probes ---

ONE_LAYER = "g (float[4, 32] x) => (float[4, 32] y) { y = MatMul(x, w) }"


def has_rtn() -> bool:
    return release_is(tool_seams.RTN_RELEASES)


def new_config(algorithm: str, **options: Any) -> Any:
    return getattr(importlib.import_module(tool_seams.NBITS), f"{algorithm}WeightOnlyQuantConfig")(**options)


def new_quantizer(source: Any, **options: Any) -> Any:
    kind = getattr(importlib.import_module(tool_seams.NBITS), tool_seams.NBITS_CLASS)
    return kind(copy_of(source) if isinstance(source, ModelProto) else source, **{"block_size": 16, **options})


def quantized(source: Any, **options: Any) -> ModelProto:
    """Quantize a copy of the model with `MatMulNBitsQuantizer`, and return the result."""
    tool = new_quantizer(source, **options)
    tool.process()
    return tool.model.model  # type: ignore[no-any-return]


def as_qdq(source: ModelProto, **options: Any) -> ModelProto:
    return quantized(source, quant_format=seams.upstream().QuantFormat.QDQ, **options)


def by_rtn(source: ModelProto, **options: Any) -> ModelProto:
    return quantized(source, algo_config=new_config("RTN"), **options)


def is_invalid(result: ModelProto) -> bool:
    """Run onnx's checker, which raises for an invalid model, and return False if it passes."""
    onnx.checker.check_model(result, full_check=True)
    return False


def is_far(source: ModelProto, result: ModelProto) -> bool:
    """Tell whether the outputs of two models differ by more than 4-bit rounding explains."""
    feed = probing.samples(source)[0]
    wanted, got = probing.run(source, feed)[0], probing.run(result, feed)[0]
    return not np.linalg.norm(wanted - got) < 0.25 * np.linalg.norm(wanted)
