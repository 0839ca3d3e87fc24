"""A recipe as calls. The search makes the very calls that it prints, so both write the same bytes.

Whatever comes from a model or from the user enters the printed source through `repr`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx import ModelProto
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType, registry, shape_inference

from ortquant_fixes.fixes.api import NUM_BINS_OPTION
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import FLOAT_RESULTS, HEAVY
from ortquant_fixes.passes.bias_correction import correct_bias
from ortquant_fixes.passes.blocks.quantization import quantize_blocks
from ortquant_fixes.passes.equalization.equalize import equalize
from ortquant_fixes.search import steps
from ortquant_fixes.search.recipes import (
    COMPENSATE,
    CORRECT_BIAS,
    DENSE,
    EQUALIZE,
    ROW_SCALES,
    STORE,
    Precision,
    Recipe,
)
from ortquant_fixes.search.steps import node_name

# Upstream's 128 bins leave its search one candidate, which is MinMax's range.
_ENTROPY_BINS = 2048
_PARAMETERS = {"op_types": "op_types_to_quantize"}  # The fields of a recipe that onnxruntime names otherwise.
_FEEDS = "feeds = list(iter(reader.get_next, None))"


@dataclass(frozen=True)
class Call:
    """One call `function(source, output, **keywords)`. Samples come third, as a reader or as a list."""

    name: str
    function: Callable[..., object]
    spelling: str  # Of the function, in the printed program.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    is_float: bool = False  # Its result is a float model, which other recipes may start from too.
    reads_samples: bool = False
    takes_reader: bool = False
    is_checked: bool = False  # Whether the call checks its result for ruin, and repairs it.

    def run(self, source: str, output: str, feeds: Iterable[Any], **unprinted: Any) -> None:
        samples = [steps.FeedReader(feeds) if self.takes_reader else feeds] if self.reads_samples else []
        # onnxruntime edits some of its arguments, which are yet to be printed.
        self.function(source, output, *samples, **copy.deepcopy(_given(self.keywords)), **unprinted)

    def code(self, source: str, output: str) -> str:
        """Return the call as Python source. `source` and `output` are expressions."""
        samples = ["steps.FeedReader(feeds)" if self.takes_reader else "feeds"] if self.reads_samples else []
        arguments = ", ".join([source, output, *samples])
        lines = "".join(f"    {key}={_literal(value)},\n" for key, value in _given(self.keywords).items())
        return f"{self.spelling}(\n    {arguments},\n{lines})" if lines else f"{self.spelling}({arguments})"


def _given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if value not in ([], {})}


def _literal(value: Any) -> str:
    if isinstance(value, (QuantType, QuantFormat, CalibrationMethod)):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(_literal, value)) + "]" if isinstance(value, list) else repr(value)


def float_calls(recipe: Recipe, preprocess: bool) -> list[Call]:
    """Return the calls that prepare the model without changing its float results."""
    calls = []
    if preprocess:
        function = shape_inference.quant_pre_process
        calls.append(Call("preprocessed", function, "shape_inference.quant_pre_process", is_float=True))
    if EQUALIZE in recipe.passes:
        calls.append(Call(EQUALIZE, equalize, "ortquant_fixes.equalize", is_float=True, reads_samples=True))
    return calls


def _common_arguments(recipe: Recipe, model: ModelProto, excluded: list[str]) -> dict[str, Any]:
    nested = (node for graph in list(walk.graphs(model.graph))[1:] for node in graph.node)
    return {
        "per_channel": recipe.per_channel,
        "reduce_range": recipe.reduce_range,
        "weight_type": QuantType[recipe.weight_type],
        "op_types_to_quantize": list(recipe.op_types),
        "nodes_to_exclude": excluded,
        "use_external_data_format": recipe.external_data,
        "extra_options": {"EnableSubgraph": True} if any(node.op_type in HEAVY for node in nested) else {},
    }


def _static_op_types(recipe: Recipe, model: ModelProto) -> list[str]:
    usual = {*DENSE, "Relu", "Clip"} if recipe.layers_only else {*registry.QLinearOpsRegistry, *registry.QDQRegistry}
    return list(recipe.op_types or sorted(usual & {node.op_type for node in walk.nodes(model.graph)}) or DENSE)


def _static(recipe: Recipe, model: ModelProto, excluded: list[str]) -> Call:
    arguments = _common_arguments(recipe, model, excluded)
    extra = arguments.pop("extra_options") | dict(recipe.extra_options)
    if recipe.method == "Entropy":
        extra[NUM_BINS_OPTION] = _ENTROPY_BINS
    if not recipe.rounds_every_tensor:
        extra["OpTypesToExcludeOutputQuantization"] = list(recipe.op_types if recipe.inputs_only else FLOAT_RESULTS)
    wide = QuantType[recipe.activation_type.replace("8", "16")]
    overrides: dict[str, Any] = {name: [{"quant_type": wide}] for name in recipe.at(Precision.BITS_16)}
    for pad, value in recipe.widened_pads:
        overrides[steps.pad_input(pad)] = [{"rmin" if value < 0 else "rmax": value}]
    arguments["activation_type"] = QuantType[recipe.activation_type]
    arguments["calibrate_method"] = CalibrationMethod[recipe.method]
    arguments["quant_format"] = QuantFormat[recipe.quant_format]
    reading = {"reads_samples": True, "takes_reader": True}
    if recipe.for_qnn:
        taken = {
            key: arguments.pop(key) for key in ("calibrate_method", "activation_type", "weight_type", "per_channel")
        }
        arguments["extra_options"] = extra
        changes = {key: value for key, value in arguments.items() if value and value != QuantFormat.QDQ}
        keywords = taken | {"init_overrides": overrides, "changes": changes}
        return Call("quantized", steps.quantize_for_qnn, "steps.quantize_for_qnn", keywords, **reading)
    arguments["op_types_to_quantize"] = _static_op_types(recipe, model)
    arguments["extra_options"] = extra | ({"TensorQuantOverrides": overrides} if overrides else {})
    return Call("quantized", quantization.quantize_static, "quantize_static", arguments, **reading)


def _step(name: str, function: Callable[..., object], recipe: Recipe, **keywords: Any) -> Call:
    return Call(name, function, f"steps.{function.__name__}", keywords | {"external_data": recipe.external_data})


def _default_call(recipe: Recipe, model: ModelProto) -> Call:
    """Return onnxruntime's call with only the arguments that the user chose, so that the repair may set the others."""
    arguments = _common_arguments(recipe, model, list(recipe.exclude))
    wanted = {"nodes_to_exclude", *(_PARAMETERS.get(name, name) for name in recipe.passed or ())}
    if recipe.external_data:
        wanted.add("use_external_data_format")
    keywords = {name: value for name, value in arguments.items() if name in wanted}
    if recipe.dynamic:
        return Call("quantized", quantization.quantize_dynamic, "quantize_dynamic", keywords, is_checked=True)
    reading = {"reads_samples": True, "takes_reader": True}
    return Call("quantized", quantization.quantize_static, "quantize_static", keywords, is_checked=True, **reading)


def quantizing_calls(recipe: Recipe, model: ModelProto) -> list[Call]:
    """Return the calls that quantize `model`, which is the result of the recipe's float calls."""
    nodes, calls = list(walk.nodes(model.graph)), []
    kept_float, in_blocks = [*recipe.exclude, *recipe.at(Precision.FLOAT)], recipe.at(Precision.BLOCKS_8)
    excluded = [*kept_float, *recipe.at(Precision.WEIGHTS_8)]
    if recipe.layers_only and not recipe.op_types:
        stored = {tensor.name for tensor in walk.initializers(model.graph)}
        excluded += [node_name(node) for node in nodes if walk.is_op(node, *DENSE) and node.input[1] not in stored]
    unnamed = {node_name(node) for node in nodes if not node.name}
    if unnamed & {*excluded, *in_blocks} or (unnamed and recipe.for_qnn):  # QNN's config tells readers apart by name.
        calls.append(Call("named", steps.name_nodes, "steps.name_nodes", is_float=True))
    if recipe.is_default_call:
        return [*calls, _default_call(recipe, model)]
    if pads := [name for name, _ in recipe.widened_pads]:
        calls.append(
            Call("padded", steps.separate_pad_inputs, "steps.separate_pad_inputs", {"pads": pads}, is_float=True)
        )
    if ROW_SCALES in recipe.passes:
        calls.append(Call(ROW_SCALES, steps.scale_rows, "steps.scale_rows", {"exclude": excluded}, is_float=True))
    if CORRECT_BIAS in recipe.passes and recipe.weight_type.endswith("Int8"):
        keywords = {name: getattr(recipe, name) for name in ("per_channel", "reduce_range", "weight_type")}
        keywords |= {"op_types": list(recipe.op_types), "exclude": excluded}
        spelling = "ortquant_fixes.correct_bias"
        calls.append(Call(CORRECT_BIAS, correct_bias, spelling, keywords, is_float=True, reads_samples=True))
    if recipe.is_static:
        calls.append(_static(recipe, model, excluded))
        is_for_cpu = recipe.quant_format == "QDQ" and not (recipe.inputs_only or recipe.for_qnn)
        if is_for_cpu and (recipe.layers_only or excluded):
            calls.append(_step("spared", steps.spare_float_nodes, recipe, layers_only=recipe.layers_only))
    elif recipe.dynamic:
        arguments = _common_arguments(recipe, model, excluded)
        calls.append(Call("quantized", quantization.quantize_dynamic, "quantize_dynamic", arguments))
    elif recipe.bits:
        keywords = {name: getattr(recipe, name) for name in ("bits", "block_size", "external_data")}
        keywords |= {"exclude": excluded, "in_8_bits": in_blocks}
        spelling, compensates = "ortquant_fixes.quantize_blocks", COMPENSATE in recipe.passes
        calls.append(
            Call(COMPENSATE if compensates else "blocks", quantize_blocks, spelling, keywords, False, compensates)
        )
    if recipe.rest_in_int8:
        calls.append(_step(STORE, steps.store_in_int8, recipe, exclude=kept_float))
    return calls


def script(calls: Sequence[Call], source: str, output: str) -> str:
    """Return a program that writes the same model, given a `reader` of the calibration samples."""
    lines = ["import tempfile", "", "import ortquant_fixes.apply", "from onnxruntime.quantization import *"]
    lines += ["from ortquant_fixes.search import steps", ""]
    lines += [_FEEDS] * any(call.reads_samples for call in calls)
    between = (f"folder + '/{call.name.replace(' ', '-')}.onnx'" for call in calls[:-1])
    paths = [repr(source), *between, repr(output)]
    body = "\n".join(call.code(paths[place], paths[place + 1]) for place, call in enumerate(calls))
    unchecked = "" if any(call.is_checked for call in calls) else ", steps.without_repair()"
    lines.append(f"with tempfile.TemporaryDirectory() as folder{unchecked}:")
    return "\n".join([*lines, *(f"    {line}" for line in body.split("\n"))])


def preamble(folder: str, libraries: Sequence[str], model: str, data: str, indexes: Sequence[int]) -> str:
    """Return the lines that let a program of `script` run from anywhere. Its paths count from `folder`."""
    lines = ["import os", "", "import ortquant_fixes", "from ortquant_fixes.search import steps", ""]
    lines += [f"os.chdir({folder!r})", *(f"ortquant_fixes.register_custom_ops_library({p!r})" for p in libraries)]
    if indexes:
        lines.append(f"reader = steps.FeedReader(steps.read_feeds({model!r}, {data!r}, {list(indexes)!r}))")
    return "\n".join([*lines, "", ""])
