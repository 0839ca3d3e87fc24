"""Ways to quantize a model, and the plain onnxruntime call for each."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from onnx import ModelProto
from onnxruntime import quantization

from ortquant_fixes.fixes.hosts.range_reuse import NUM_BINS_OPTION
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import dims_of

DENSE = ("Conv", "Gemm", "MatMul")
STATIC_OPTIONS = {"method", "activation_type", "quant_format"}
# Upstream's 128 bins leave its search one candidate, which is MinMax's range.
_ENTROPY_BINS = 2048


@dataclass(frozen=True)
class Recipe:
    """The defaults are the ones that fuse into integer kernels, and that do not saturate them on AVX2."""

    dynamic: bool = False
    op_types: tuple[str, ...] = ()  # Empty for upstream's choice.
    inputs_only: bool = False  # Whether results stay float.
    method: str = "MinMax"
    per_channel: bool = True
    reduce_range: bool = True
    activation_type: str = "QUInt8"
    weight_type: str = "QInt8"
    quant_format: str = "QDQ"
    exclude: tuple[str, ...] = ()  # By the user.
    kept_float: tuple[str, ...] = ()  # By the search.
    external_data: bool = False

    @property
    def title(self) -> str:
        scope = ", ".join(self.op_types) or "every operator"
        parts = (
            ["dynamic", scope]
            if self.dynamic
            else ["static", f"inputs of {scope}" if self.inputs_only else scope, self.method]
        )
        return "; ".join([*parts, f"{len(self.kept_float)} nodes kept float"] if self.kept_float else parts)

    def arguments(self) -> dict[str, Any]:
        """For `quantize_dynamic` or `quantize_static`."""
        arguments = {
            "per_channel": self.per_channel,
            "reduce_range": self.reduce_range,
            "weight_type": quantization.QuantType[self.weight_type],
            "op_types_to_quantize": list(self.op_types),
            "nodes_to_exclude": [*self.exclude, *self.kept_float],
            "use_external_data_format": self.external_data,
        }
        if not self.dynamic:
            extra: dict[str, Any] = {NUM_BINS_OPTION: _ENTROPY_BINS} if self.method == "Entropy" else {}
            if self.inputs_only:
                extra["OpTypesToExcludeOutputQuantization"] = list(self.op_types)
            arguments |= {
                "activation_type": quantization.QuantType[self.activation_type],
                "quant_format": quantization.QuantFormat[self.quant_format],
                "calibrate_method": quantization.CalibrationMethod[self.method],
                "extra_options": extra,
            }
        return arguments


def _work(model: ModelProto) -> Counter[str]:
    """Multiplications by operator type, roughly: a weight's size, for a Conv times the size of its result."""
    weights = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    infos, work = walk.value_infos(model.graph), Counter[str]()
    for node in model.graph.node:
        if node.op_type in (*DENSE, "LSTM", "Attention"):
            dims = (dims_of(infos[node.output[0]].type) if node.output[0] in infos else None) or []
            positions = dims[2:] if node.op_type == "Conv" else dims[1:-1]
            repeats = math.prod(size if isinstance(size, int) else 32 for size in positions)
            work[node.op_type] += weights.get(node.input[1], 1) * repeats
    return work


def whole_recipes(model: ModelProto, pinned: dict[str, Any]) -> list[Recipe]:
    """The likeliest to be both fast and accurate comes first. `pinned` holds the fields that the user set."""
    if pinned.get("dynamic"):
        return [dynamic_recipe(pinned)]
    work, dynamic = _work(model), dynamic_recipe({})
    minmax, percentile, inputs = Recipe(), Recipe(method="Percentile"), Recipe(op_types=DENSE, inputs_only=True)
    if work["Conv"] > work.total() / 2:
        recipes = [percentile, minmax, dynamic]
    elif work["Conv"] > work.total() / 10:
        recipes = [dynamic, percentile, minmax]
    else:  # An integer Conv needs its result quantized too, so `inputs` suits only these models.
        recipes = [dynamic, inputs, minmax, percentile]
    if pinned.keys() & STATIC_OPTIONS:
        recipes.remove(dynamic)
    if pinned.get("quant_format") == "QOperator" and inputs in recipes:
        recipes.remove(inputs)
    return list(dict.fromkeys(replace(recipe, **pinned) for recipe in recipes))


def dynamic_recipe(pinned: dict[str, Any]) -> Recipe:
    """Conv is left out, as it has no fast dynamic form."""
    return replace(Recipe(op_types=("MatMul", "LSTM", "Attention")), **{**pinned, "dynamic": True})


def _literal(value: Any) -> str:
    return f"{type(value).__name__}.{value.name}" if isinstance(value, Enum) else repr(value)


def script(recipe: Recipe, source: str, output: str, preprocess: bool, names_nodes: bool) -> str:
    """A program that writes the same model, given a `reader` of the same calibration samples."""
    arguments = {key: value for key, value in recipe.arguments().items() if value not in ([], {})}
    lines = ["import ortquant_fixes.apply", "from onnxruntime.quantization import *", ""]
    model = repr(source)
    if preprocess:
        lines.append(f"shape_inference.quant_pre_process({model}, 'preprocessed.onnx')")
        model = "'preprocessed.onnx'"
    if names_nodes:
        lines.insert(0, "import onnx")
        lines += [f"model = onnx.load({model})", "for index, node in enumerate(model.graph.node):"]
        lines += ["    node.name = node.name or f'{node.op_type}#{index}'", "onnx.save(model, 'named.onnx')"]
        model = "'named.onnx'"
    call = (
        f"quantize_dynamic(\n    {model}, {output!r},"
        if recipe.dynamic
        else f"quantize_static(\n    {model}, {output!r}, reader,"
    )
    return "\n".join([*lines, call, *(f"    {key}={_literal(value)}," for key, value in arguments.items()), ")"])
