"""One way to quantize a model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

DENSE = ("Conv", "Gemm", "MatMul")
EQUALIZE, CORRECT_BIAS, COMPENSATE = "equalized", "biases corrected", "compensated"
STORE = "other weights in int8"  # A built recipe has this among its passes, if there were any.


class Precision(Enum):
    """The steps to which a node, or for 16 bits a tensor, can be raised from its recipe's own precision."""

    BLOCKS_8 = "nodes in 8-bit blocks"
    BITS_16 = "tensors at 16 bits"
    WEIGHTS_8 = "nodes computed in float"  # Their weights are still stored in int8.
    FLOAT = "nodes kept float"


@dataclass(frozen=True)
class Recipe:
    """The defaults are the ones that fuse into integer kernels, and that do not saturate them on AVX2."""

    dynamic: bool = False
    weights_only: bool = False  # All arithmetic is float.
    bits: int = 0  # 4 or 8 for weights in blocks.
    block_size: int = 32
    op_types: tuple[str, ...] = ()  # Empty for upstream's choice.
    inputs_only: bool = False  # Whether all results stay float.
    layers_only: bool = False  # Whether only what the integer kernels of the layers with weights need is rounded.
    method: str = "MinMax"
    per_channel: bool = True
    reduce_range: bool = True
    activation_type: str = "QUInt8"
    weight_type: str = "QInt8"
    quant_format: str = "QDQ"
    extra_options: tuple[tuple[str, bool], ...] = ()
    for_qnn: bool = False  # Through upstream's own config for QNN.
    passes: tuple[str, ...] = ()
    rest_in_int8: bool = False  # Whether tables, and the weights of layers that compute in float, are stored so.
    exclude: tuple[str, ...] = ()  # By the user.
    raised: frozenset[tuple[str, Precision]] = frozenset()  # By the search.
    external_data: bool = False

    @property
    def is_static(self) -> bool:
        return not (self.dynamic or self.bits or self.weights_only)

    @property
    def rounds_every_tensor(self) -> bool:
        return self.is_static and not (self.inputs_only or self.layers_only)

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
        scope = ", ".join(self.op_types) or ("layers with weights" if self.layers_only else "every operator")
        if self.weights_only:
            parts = ["int8 weights, float arithmetic"]
        elif self.bits:
            parts = [f"weights in {self.bits}-bit blocks of {self.block_size}"]
        elif self.dynamic:
            parts = ["dynamic", scope]
        else:
            parts = ["static", f"inputs of {scope}" if self.inputs_only else scope, self.method]
            if self.has_16_bit_activations:
                parts.append("16-bit activations")
            if self.for_qnn and self.per_channel:
                parts.append("per channel")
        parts += (name for name in self.passes if not (self.weights_only and name == STORE))
        for step in Precision:
            if count := len(self.at(step)):
                parts.append(f"{count} {step.value.replace('s ', ' ', 1) if count == 1 else step.value}")
        return "; ".join(parts)
