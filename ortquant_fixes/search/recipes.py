"""A recipe describes one way to quantize a model. The options that the user gives fix some of its fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Integral
from typing import Any

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.passes.blocks.formats import BITS, BLOCK_SIZES

DENSE = ("Conv", "Gemm", "MatMul")
EQUALIZE, CORRECT_BIAS, COMPENSATE = "equalized", "biases corrected", "compensated"
ROW_SCALES = "a scale per row"
STORE = "other weights in int8"  # A built recipe has this among its passes, if there were any.


class Precision(Enum):
    """The higher precisions that a sensitive node, or for 16 bits a tensor, can get within a recipe."""

    BLOCKS_8 = "nodes in 8-bit blocks"
    BITS_16 = "tensors at 16 bits"
    WEIGHTS_8 = "nodes computed in float"  # Their weights are still stored in int8.
    FLOAT = "nodes kept float"


@dataclass(frozen=True)
class Recipe:
    """One way to quantize a model. The defaults fuse into integer kernels, and do not saturate them on AVX2."""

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
    widened_pads: tuple[tuple[str, float], ...] = ()  # Pad nodes, with constants that their inputs' ranges must hold.
    # Set for onnxruntime's default call with its check and repair. It names the few fields that are passed to it.
    passed: tuple[str, ...] | None = None

    @property
    def is_default_call(self) -> bool:
        return self.passed is not None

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
        """Return the part of the recipe that decides the model's speed and size."""
        return replace(
            self, method="", widened_pads=(), passes=tuple(name for name in self.passes if name == ROW_SCALES)
        )

    def at(self, precision: Precision) -> list[str]:
        return sorted(name for name, step in self.raised if step is precision)

    def raising(self, names: Iterable[tuple[str, Precision]]) -> Recipe:
        return replace(self, raised=self.raised.union(names))

    @property
    def title(self) -> str:
        scope = ", ".join(self.op_types) or ("layers with weights" if self.layers_only else "every operator")
        if self.is_default_call:
            parts = ["dynamic" if self.dynamic else "static", "the default call, with its check and repair"]
        elif self.weights_only:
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
        if self.widened_pads:
            parts.append("ranges widened for Pad constants")
        for step in Precision:
            if count := len(self.at(step)):
                parts.append(f"{count} {step.value.replace('s ', ' ', 1) if count == 1 else step.value}")
        return "; ".join(parts)


_TYPES = ("QUInt8", "QInt8", "QUInt16", "QInt16")
_CHOICES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("dynamic", "per_channel", "reduce_range", "external_data"), (True, False)),
    **dict.fromkeys(("activation_type", "weight_type"), _TYPES),
    "method": ("MinMax", "Percentile", "Entropy"),
    "quant_format": ("QDQ", "QOperator"),
    "bits": BITS,
    "block_size": BLOCK_SIZES,
}
OPTIONS = {*_CHOICES, "op_types", "exclude"}
STATIC_OPTIONS = {"method", "activation_type", "quant_format"}
BLOCK_OPTIONS = {"bits", "block_size"}
SHARED_OPTIONS = {"exclude", "external_data"}  # Every recipe has these.


def one_of(name: str, value: Any, choices: Iterable[Any]) -> Any:
    """Return the choice that a value names: in any case, as a type without its Q, or as an enum of onnxruntime's."""
    word = str(getattr(value, "name", value)).lower()
    for choice in choices:
        if str(choice).lower() in (word, f"q{word}") or (isinstance(value, Integral) and value == choice):
            return choice
    raise OrtQuantError(f"There is no {name} {value!r}. Choose among {', '.join(map(str, choices))}.")


def names(name: str, value: Any) -> tuple[str, ...]:
    """Return an option that holds one name or several as a tuple."""
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(each, str) for each in found):
        raise OrtQuantError(f"{name} takes a name or a list of names, not {value!r}.")
    return found


def _refuse_conflicts(pinned: Mapping[str, Any]) -> None:
    weights, activations = pinned.get("weight_type", ""), pinned.get("activation_type", "")
    is_wide = weights.endswith("16") or activations.endswith("16")
    static, blocks = pinned.keys() & STATIC_OPTIONS, pinned.keys() & BLOCK_OPTIONS
    if blocks and (others := pinned.keys() - blocks - SHARED_OPTIONS):
        pair = min(blocks), min(others)
    elif pinned.get("dynamic") and (static or is_wide):
        pair = "dynamic", min(static or ["weight_type"])
    elif pinned.get("quant_format") == "QOperator" and is_wide:
        pair = "quant_format", "weight_type" if weights.endswith("16") else "activation_type"
    elif (activations, weights) == ("QInt8", "QUInt8"):
        pair = "activation_type", "weight_type"
    else:
        return
    first, second = (f"{name}={pinned[name]!r}" for name in pair)
    raise OrtQuantError(f"No recipe has both {first} and {second}. Leave one of them out.")


def pinned_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the user's options, and return them as the fields that every recipe must have."""
    if unknown := sorted(options.keys() - OPTIONS):
        raise TypeError(f"Unknown option {unknown[0]!r}. The options are: {', '.join(sorted(OPTIONS))}.")
    given = {name: value for name, value in options.items() if value is not None}
    spelt = {n: one_of(n, value, _CHOICES[n]) if n in _CHOICES else names(n, value) for n, value in given.items()}
    pinned = {name: value for name, value in spelt.items() if value != ()}
    _refuse_conflicts(pinned)
    return pinned
