"""For each deployment target, the recipes to try and the ladder of precisions. Its rules are in measure/hardware.py."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.measure import hardware
from ortquant_fixes.search.recipes import CORRECT_BIAS, DENSE, EQUALIZE, STATIC_OPTIONS, Precision, Recipe
from ortquant_fixes.search.thresholds import THRESHOLDS

SPEED, SIZE = OBJECTIVES = ("speed", "size")
_BOTH_PASSES = (EQUALIZE, CORRECT_BIAS)
# Conv is left out, as it has no fast dynamic form.
DYNAMIC = Recipe(dynamic=True, op_types=("MatMul", "LSTM", "Attention"))


def _share_of_convolutions(model: ModelProto) -> float:
    """Of the multiplications, roughly: a weight's size, times the number of positions of the result."""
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
    share = _share_of_convolutions(model)
    dynamic = [DYNAMIC, replace(DYNAMIC, passes=(EQUALIZE,))]
    blocks = [Recipe(block_bits=8), Recipe(block_bits=8, passes=(EQUALIZE,)), Recipe(block_bits=4)]
    percentile = Recipe(method="Percentile")
    static = [percentile, replace(percentile, passes=_BOTH_PASSES), Recipe(passes=_BOTH_PASSES)]
    if objective == SIZE:  # It has no fast kernels, and keeps the weights small where 8 bits are too few.
        static.append(Recipe(activation_type="QUInt16", passes=_BOTH_PASSES))
    if share > THRESHOLDS.mostly_convolutions:
        return [*static, *dynamic, *blocks] if objective == SIZE else [*static, *dynamic]
    if share > THRESHOLDS.some_convolutions:
        return [*dynamic, *static, *blocks]
    # An integer Conv needs its result quantized too, so quantizing only inputs suits only these models.
    inputs = Recipe(op_types=DENSE, inputs_only=True, passes=(EQUALIZE,))
    return [*dynamic, inputs, *blocks, *static[2:], static[1]]


def _for_arm(model: ModelProto, objective: str) -> list[Recipe]:
    """Arm's kernels do not saturate, so weights get all 8 bits. Only a timing can tell whether blocks are fast."""
    takes_blocks = objective == SIZE or hardware.ARM.is_timed
    return [replace(r, reduce_range=False) for r in _for_cpu(model, objective) if takes_blocks or not r.block_bits]


def _for_tensorrt(_model: ModelProto, _objective: str) -> list[Recipe]:
    """Only the inputs of weighted layers are quantized, each with a pair of its own."""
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


def _cpu_steps(recipe: Recipe, objective: str) -> list[Precision]:
    if recipe.dynamic or recipe.block_bits == 4:
        return [Precision.BLOCKS_8]
    return [Precision.BITS_16] if recipe.is_static and objective == SIZE else []


@dataclass(frozen=True)
class Profile:
    hardware: hardware.Hardware
    first_recipes: Callable[[ModelProto, str], list[Recipe]]  # The likeliest to be fast and accurate comes first.
    steps_below_float: Callable[[Recipe, str], list[Precision]]
    takes_embeddings: bool = False

    def recipes(self, model: ModelProto, objective: str, pinned: Mapping[str, Any]) -> list[Recipe]:
        """`pinned` holds the fields that the user set, which hold for every recipe."""
        found = [replace(r, **pinned) for r in self.first_recipes(model, objective) if _allows(pinned, r)]
        if not found:
            raise OrtQuantError(
                f"The profile {self.hardware.name} cannot use dynamic quantization. Leave out --dynamic."
            )
        return list(dict.fromkeys(found))

    def ladder(self, recipe: Recipe, objective: str, takes_blocks: bool) -> list[Precision]:
        steps = self.steps_below_float(recipe, objective)
        possible = {
            Precision.BLOCKS_8: takes_blocks,
            Precision.BITS_16: recipe.quant_format == "QDQ" and not recipe.has_16_bit_activations,
        }
        return [*(step for step in steps if possible[step]), Precision.FLOAT]


def _allows(pinned: Mapping[str, Any], recipe: Recipe) -> bool:
    if recipe.block_bits:
        return pinned.keys() <= {"exclude", "external_data"}
    if pinned.get("dynamic"):
        return recipe.dynamic
    if recipe.dynamic:
        return not ("dynamic" in pinned or pinned.keys() & STATIC_OPTIONS)
    return not (recipe.op_types == DENSE and pinned.get("quant_format") == "QOperator")


PROFILES = {
    "cpu": Profile(hardware.CPU, _for_cpu, _cpu_steps, takes_embeddings=True),
    "arm": Profile(hardware.ARM, _for_arm, _cpu_steps, takes_embeddings=True),
    "tensorrt": Profile(hardware.TENSORRT, _for_tensorrt, lambda *_: []),
    "qnn": Profile(hardware.QNN, _for_qnn, lambda *_: [Precision.BITS_16]),
}
