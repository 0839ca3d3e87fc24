"""One way to quantize a model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

DENSE = ("Conv", "Gemm", "MatMul")
EQUALIZE, CORRECT_BIAS = "equalized", "biases corrected"
STATIC_OPTIONS = {"method", "activation_type", "quant_format"}
OPTIONS = STATIC_OPTIONS | {
    "dynamic",
    "op_types",
    "per_channel",
    "reduce_range",
    "weight_type",
    "exclude",
    "external_data",
}


class Precision(Enum):
    """The steps to which a node, or for 16 bits a tensor, can be raised from its recipe's own precision."""

    BLOCKS_8 = "nodes in 8-bit blocks"
    BITS_16 = "tensors at 16 bits"
    FLOAT = "nodes kept float"


@dataclass(frozen=True)
class Recipe:
    """The defaults are the ones that fuse into integer kernels, and that do not saturate them on AVX2."""

    dynamic: bool = False
    block_bits: int = 0  # 4 or 8 for block-wise weights.
    op_types: tuple[str, ...] = ()  # Empty for upstream's choice.
    inputs_only: bool = False  # Whether results stay float.
    method: str = "MinMax"
    per_channel: bool = True
    reduce_range: bool = True
    activation_type: str = "QUInt8"
    weight_type: str = "QInt8"
    quant_format: str = "QDQ"
    extra_options: tuple[tuple[str, bool], ...] = ()
    for_qnn: bool = False  # Through upstream's own config for QNN.
    passes: tuple[str, ...] = ()
    embeddings: bool = False
    exclude: tuple[str, ...] = ()  # By the user.
    raised: frozenset[tuple[str, Precision]] = frozenset()  # By the search.
    external_data: bool = False

    @property
    def is_static(self) -> bool:
        return not (self.dynamic or self.block_bits)

    @property
    def has_16_bit_activations(self) -> bool:
        return self.activation_type.endswith("16")

    @property
    def structure(self) -> Recipe:
        """Equal for recipes whose models differ in their numbers, and hardly in speed or size."""
        return replace(self, method="", passes=())

    def at(self, precision: Precision) -> list[str]:
        return sorted(name for name, step in self.raised if step is precision)

    def raising(self, names: Iterable[tuple[str, Precision]]) -> Recipe:
        return replace(self, raised=self.raised.union(names))

    @property
    def title(self) -> str:
        scope = ", ".join(self.op_types) or "every operator"
        if self.block_bits:
            parts = [f"weights in {self.block_bits}-bit blocks"]
        elif self.dynamic:
            parts = ["dynamic", scope]
        else:
            parts = ["static", f"inputs of {scope}" if self.inputs_only else scope, self.method]
            if self.has_16_bit_activations:
                parts.append("16-bit activations")
            if self.for_qnn and self.per_channel:
                parts.append("per channel")
        parts += self.passes
        if self.embeddings:
            parts.append("8-bit embeddings")
        for step in Precision:
            if count := len(self.at(step)):
                parts.append(f"{count} {step.value.replace('s ', ' ', 1) if count == 1 else step.value}")
        return "; ".join(parts)
