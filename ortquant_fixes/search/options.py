"""Check the user's options before any work, and spell them as the fields of a recipe."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.passes.blocks.formats import BITS, BLOCK_SIZES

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
    """Words count in any case, types also without their Q, and onnxruntime's enums by their name."""
    word = str(getattr(value, "name", value)).lower()
    for choice in choices:
        if str(choice).lower() in (word, f"q{word}") or (isinstance(value, Integral) and value == choice):
            return choice
    raise OrtQuantError(f"There is no {name} {value!r}. Choose among {', '.join(map(str, choices))}.")


def names(name: str, value: Any) -> tuple[str, ...]:
    """One name is not a list of letters."""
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
    """The fields that the user set, which then hold for every recipe."""
    if unknown := sorted(options.keys() - OPTIONS):
        raise TypeError(f"Unknown option {unknown[0]!r}. The options are: {', '.join(sorted(OPTIONS))}.")
    given = {name: value for name, value in options.items() if value is not None}
    spelt = {n: one_of(n, value, _CHOICES[n]) if n in _CHOICES else names(n, value) for n, value in given.items()}
    pinned = {name: value for name, value in spelt.items() if value != ()}
    _refuse_conflicts(pinned)
    return pinned
