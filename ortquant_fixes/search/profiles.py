"""For each deployment target, the recipes to try and the ladder of precisions. Its rules are in measure/hardware.py."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from onnx import ModelProto, NodeProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.measure import hardware, htp_limits
from ortquant_fixes.search.recipes import (
    BLOCK_OPTIONS,
    COMPENSATE,
    CORRECT_BIAS,
    DENSE,
    EQUALIZE,
    ROW_SCALES,
    SHARED_OPTIONS,
    STATIC_OPTIONS,
    Precision,
    Recipe,
)

SPEED, SIZE = OBJECTIVES = ("speed", "size")
_MOST_WIDENING = 32  # A range that is this much wider leaves the values 3 of their 8 bits.
_BOTH_PASSES = (EQUALIZE, CORRECT_BIAS)
# Conv is left out, as it has no fast dynamic form.
DYNAMIC = Recipe(dynamic=True, op_types=("MatMul", "LSTM", "Attention"))
WEIGHTS = Recipe(weights_only=True)
DEFAULT_DYNAMIC, DEFAULT_STATIC = Recipe(dynamic=True, passed=()), Recipe(passed=())


def _share_of_convolutions(model: ModelProto) -> float:
    """Estimate the share of the model's multiplications that its Conv nodes do."""
    scopes, work = list(walk.graphs(model.graph)), Counter[str]()
    weights = {tensor.name: math.prod(tensor.dims) for scope in scopes for tensor in scope.initializer}
    infos = {name: value for scope in scopes for name, value in walk.value_infos(scope).items()}
    for node in walk.nodes(model.graph):
        if node.op_type in (*DENSE, "LSTM", "Attention"):
            dims = (dims_of(infos[node.output[0]].type) if node.output[0] in infos else None) or []
            positions = dims[2:] if node.op_type == "Conv" else dims[1:-1]
            repeats = math.prod(size if isinstance(size, int) else 32 for size in positions)
            work[node.op_type] += weights.get(node.input[1], 1) * repeats
    return work["Conv"] / max(work.total(), 1)


def _for_cpu(model: ModelProto, objective: str) -> list[Recipe]:
    dynamic = [replace(DYNAMIC, passes=passes) for passes in [(), (EQUALIZE,), (EQUALIZE, ROW_SCALES)]]
    every, layers = Recipe(method="Percentile"), Recipe(layers_only=True)
    blocks = [Recipe(bits=bits, passes=passes) for bits in (8, 4) for passes in [(COMPENSATE,), (EQUALIZE, COMPENSATE)]]
    if objective == SIZE:
        blocks = [*blocks[2:], *blocks[:2]]
    else:  # Blocks are often too slow on whole sequences, so they are first timed without the long compensation.
        blocks = [Recipe(bits=8), *blocks[:2], Recipe(bits=4), *blocks[2:]]
    if _share_of_convolutions(model) > 1 / 2:
        static = [every, layers, replace(layers, method="Percentile"), replace(every, passes=_BOTH_PASSES)]
        static += [Recipe(passes=_BOTH_PASSES), DEFAULT_STATIC]
        return [*static, DYNAMIC, WEIGHTS, *(blocks if objective == SIZE else []), DEFAULT_DYNAMIC]
    static = [replace(layers, passes=(EQUALIZE,)), replace(every, passes=_BOTH_PASSES)]
    if objective == SIZE:
        return [blocks[0], WEIGHTS, blocks[1], *dynamic, static[0], *blocks[2:], DEFAULT_DYNAMIC, DEFAULT_STATIC]
    return [*dynamic, static[0], DEFAULT_DYNAMIC, WEIGHTS, *blocks, static[1], DEFAULT_STATIC]


def _for_arm(model: ModelProto, objective: str) -> list[Recipe]:
    """Return the CPU's recipes with 8-bit weights, as Arm does not saturate. Blocks need a timing to win on speed."""
    takes_blocks = objective == SIZE or hardware.ARM.is_timed
    return [replace(r, reduce_range=False) for r in _for_cpu(model, objective) if takes_blocks or not r.bits]


def _for_tensorrt(_model: ModelProto, _objective: str) -> list[Recipe]:
    """Return recipes that quantize only the inputs of layers with weights, each with a Q/DQ pair of its own."""
    switches = {
        "ActivationSymmetric": True,
        "WeightSymmetric": True,
        "QuantizeBias": False,
        "AddQDQPairToWeight": True,
        "DedicatedQDQPair": True,
    }
    minmax = Recipe(
        op_types=(*DENSE, "ConvTranspose"),
        inputs_only=True,
        activation_type="QInt8",
        reduce_range=False,
        extra_options=tuple(switches.items()),
    )
    return [minmax, *(replace(minmax, method=method, passes=_BOTH_PASSES) for method in ("Percentile", "MinMax"))]


def _for_qnn(_model: ModelProto, _objective: str) -> list[Recipe]:
    plain = Recipe(for_qnn=True, per_channel=False, reduce_range=False, weight_type="QUInt8")
    wide = replace(plain, activation_type="QUInt16", passes=_BOTH_PASSES)
    return [
        plain,
        replace(plain, method="Percentile", passes=_BOTH_PASSES),
        wide,
        replace(wide, per_channel=True, weight_type="QInt8"),
    ]


@dataclass(frozen=True)
class Profile:
    hardware: hardware.Hardware
    first_recipes: Callable[[ModelProto, str], list[Recipe]]  # The likeliest to win comes first.
    is_cpu: bool = False

    def recipes(self, model: ModelProto, objective: str, pinned: Mapping[str, Any]) -> list[Recipe]:
        """Return the recipes to try, with the fields in `pinned` set as the user asked."""
        # Whoever lists operators, or asks for wider weights, wants no others in int8.
        in_int8 = self.is_cpu and "op_types" not in pinned and not pinned.get("weight_type", "").endswith("16")
        listed = self.first_recipes(model, SIZE if pinned.keys() & BLOCK_OPTIONS else objective)
        if not pinned.keys() - SHARED_OPTIONS and not any(map(_has_dynamic_form, walk.nodes(model.graph))):
            listed = [recipe for recipe in listed if not recipe.dynamic]
        # The repair decides for itself which weights stay float.
        recipes = (replace(r, **pinned, rest_in_int8=in_int8 and not r.is_default_call) for r in listed)
        return list(dict.fromkeys(new for old, new in zip(listed, recipes, strict=True) if _allows(pinned, old)))

    def cured(self, recipe: Recipe, quantized: ModelProto) -> Recipe | None:
        """Return a recipe that avoids a rule of the hardware that `quantized` breaks, if one is known."""
        found = htp_limits.pads_out_of_range(quantized) if recipe.for_qnn else ()
        pads = tuple(
            (node.name, value) for node, value, low, high in found if abs(value) < _MOST_WIDENING * (high - low)
        )
        return replace(recipe, widened_pads=recipe.widened_pads + pads) if pads else None

    def ladder(self, recipe: Recipe) -> list[Precision]:
        """Return the higher precisions that the sensitive layers of this recipe can get, the cheapest first."""
        if recipe.bits == 4:
            return [Precision.BLOCKS_8]
        if recipe.for_qnn and not recipe.has_16_bit_activations:
            return [Precision.BITS_16, Precision.FLOAT]
        has_step = recipe.rest_in_int8 and (recipe.is_static or recipe.dynamic)
        return [Precision.WEIGHTS_8, Precision.FLOAT] if has_step else [Precision.FLOAT]


def _has_dynamic_form(node: NodeProto) -> bool:
    return node.op_type in (*DYNAMIC.op_types, "Gemm")


def _allows(pinned: Mapping[str, Any], recipe: Recipe) -> bool:
    own = pinned.keys() - SHARED_OPTIONS
    if own & BLOCK_OPTIONS:
        return bool(recipe.bits) and recipe.bits == pinned.get("bits", recipe.bits)
    if recipe.bits or recipe.weights_only or recipe.is_default_call:
        return not own
    if recipe.dynamic:
        is_wide = pinned.get("weight_type", "").endswith("16")
        return pinned.get("dynamic", True) and not (own & STATIC_OPTIONS or is_wide)
    return not pinned.get("dynamic")


PROFILES = {
    "cpu": Profile(hardware.CPU, _for_cpu, is_cpu=True),
    "arm": Profile(hardware.ARM, _for_arm, is_cpu=True),
    "tensorrt": Profile(hardware.TENSORRT, _for_tensorrt),
    "qnn": Profile(hardware.QNN, _for_qnn),
}
