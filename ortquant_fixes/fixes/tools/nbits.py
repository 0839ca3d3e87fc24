"""What the fixes of the weight-only quantizers share: the layers of a model, the user's request, and helpers for
probes.

The quantizers are `MatMulNBitsQuantizer` (`MatMul4BitsQuantizer` before 1.22) and `MatMulBnb4Quantizer`.
"""

from __future__ import annotations

import importlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.tools import tool_seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of, remove_where
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.runtime.release import release_is

_WEIGHT_SLOTS = {"MatMul": 1, "Gemm": 1, "Gather": 0}


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor as some node sees it. `route` has the nodes on the way, from the Constant that holds it, if any."""

    name: str
    tensor: TensorProto
    home: GraphProto
    route: tuple[NodeProto, ...] = ()

    def followed_by(self, node: NodeProto) -> Stored:
        return Stored(self.name, self.tensor, self.home, (*self.route, node))

    def read(self) -> NDArray[Any]:
        values: NDArray[Any] = numpy_helper.to_array(self.tensor)
        for node in self.route:
            if node.op_type == "Transpose":
                values = values.transpose(walk.attribute(node, "perm"))
            elif node.op_type == "Cast":
                values = values.astype(helper.tensor_dtype_to_np_dtype(walk.attribute(node, "to")))
        return values


@dataclass(frozen=True, eq=False)
class NBitsLayer:
    node: NodeProto
    scope: GraphProto
    weight: Stored

    @property
    def is_hidden(self) -> bool:
        """Whether upstream overlooks the weight."""
        return bool(self.weight.route) or self.node.op_type == "Gemm"

    def point_at(self, name: str) -> None:
        self.node.input[_WEIGHT_SLOTS[self.node.op_type]] = name

    def is_finite(self) -> bool:
        tensor = self.weight.tensor
        return tensor.data_type not in FLOAT_TYPES or bool(np.isfinite(numpy_helper.to_array(tensor)).all())


def _only_rearranges(node: NodeProto) -> bool:
    is_float_cast = walk.is_op(node, "Cast") and walk.attribute(node, "to") in FLOAT_TYPES
    return is_float_cast or walk.is_op(node, "Identity", "Transpose")


def _weight_inputs(node: NodeProto) -> list[str]:
    return [node.input[_WEIGHT_SLOTS[node.op_type]]] if walk.is_op(node, *_WEIGHT_SLOTS) else []


def layers(
    graph: GraphProto,
    inputs_of: Callable[[NodeProto], Iterable[str]] = _weight_inputs,
    outer: ChainMap[str, Stored | None] | None = None,
) -> Iterator[NBitsLayer]:
    """Yield a layer for each stored tensor among the `inputs_of` a node, at any depth.

    Like upstream, this takes an initializer for a weight also when it is listed as an input.
    """
    own: dict[str, Stored | None] = dict.fromkeys(walk.defined_names(graph))
    own.update({tensor.name: Stored(tensor.name, tensor, graph) for tensor in graph.initializer})
    known = outer.new_child(own) if outer else ChainMap(own)
    for node in graph.node:
        if walk.is_op(node, "Constant") and node.attribute[0].name == "value":
            own[node.output[0]] = Stored(node.output[0], node.attribute[0].t, graph, (node,))
        elif _only_rearranges(node) and (source := known.get(node.input[0])):
            own[node.output[0]] = source.followed_by(node)
    for node in graph.node:
        yield from (NBitsLayer(node, graph, weight) for name in inputs_of(node) if (weight := known.get(name)))
        for subgraph in walk.subgraphs(node):
            yield from layers(subgraph, inputs_of, known)


def drop_unread(graph: GraphProto, names: Collection[str]) -> list[str]:
    """Remove those of these initializers that nothing reads any more. Return their names."""
    dropped = []
    for scope in walk.graphs(graph) if names else ():
        unread = set(names) - walk.read_names(scope)
        gone = unread.intersection(tensor.name for tensor in scope.initializer)
        listed = unread if scope is graph else gone  # A loop's body may have an input of that name.
        remove_where(scope.initializer, lambda tensor, gone=gone: tensor.name in gone)  # type: ignore[misc]
        remove_where(scope.input, lambda value, listed=listed: value.name in listed)  # type: ignore[misc]
        dropped += sorted(gone)
    return dropped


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
        return [layer for layer in layers(self.model.graph) if self.wants(layer.node)]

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
        tensor = layer.weight.tensor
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
