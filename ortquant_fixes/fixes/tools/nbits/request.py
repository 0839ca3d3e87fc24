"""What the user has asked of a weight-only quantizer, in the same terms for each class, algorithm and release."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto, NodeProto, TensorProto

from ortquant_fixes.fixes.tools.nbits.layers import Layer, layers
from ortquant_fixes.graph.types import FLOAT_TYPES


class Request:
    def __init__(self, quantizer: Any) -> None:
        self.quantizer = quantizer
        self.config: Any = getattr(quantizer, "algo_config", None)
        self.algorithm: str = self.config.algorithm if self.config else "bnb4"
        # These three share their code, which differs from that of the others in most respects.
        self.is_like_rtn = self.algorithm in ("RTN", "k_quant", "GPTQ")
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
        """The source before `process`, and the result after it."""
        return self.quantizer.model.model  # type: ignore[no-any-return]

    def wants(self, node: NodeProto) -> bool:
        """A Gemm counts as a MatMul."""
        if not self.is_known or node.name in self.quantizer.nodes_to_exclude:
            return False
        if node.op_type in ("MatMul", "Gemm") and (self.is_like_rtn or "MatMul" in self.op_types):
            return True
        return node.op_type in self.op_types or node.name in self.included

    def wanted_layers(self) -> list[Layer]:
        return [layer for layer in layers(self.model.graph) if self.wants(layer.node)]

    def reached_layers(self) -> list[Layer]:
        """Those that upstream will see."""
        return [layer for layer in self.wanted_layers() if not layer.is_hidden and not self.limit(layer)]

    def limit(self, layer: Layer) -> str | None:
        """Why the algorithm passes over this node."""
        if layer.node.op_type == "Gather" and (self.algorithm != "DEFAULT" or self.bits != 4):
            return "only the default algorithm quantizes tables, and only to 4 bits"
        if layer.node.op_type == "Gemm" and not self.wants(NodeProto(op_type="MatMul", name=layer.node.name)):
            return "a Gemm is quantized as a MatMul, which op_types_to_quantize lacks"
        if self.is_like_rtn and layer.scope is not self.model.graph:
            return f"{self.algorithm} does not enter subgraphs, as the default algorithm does"
        return None

    def flaw(self, layer: Layer) -> str | None:
        """Why this node's tensor cannot be stored in blocks."""
        tensor = layer.weight.tensor
        if tensor.data_type not in (*FLOAT_TYPES, TensorProto.BFLOAT16):
            return f"the weight has the type {TensorProto.DataType.Name(tensor.data_type).lower()}"
        axis = getattr(self.config, "quant_axes", {}).get("Gather", 1)
        if layer.node.op_type == "Gather" and not -len(tensor.dims) <= axis < len(tensor.dims):
            return f"the table has no axis {axis}"
        if 0 in tensor.dims:
            return "the weight is empty"
        return None if layer.is_finite() else "the weight holds an infinity or a NaN"
