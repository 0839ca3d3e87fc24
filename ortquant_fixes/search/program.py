"""A recipe as calls. The search makes the very calls that it prints, so both write the same bytes.

Whatever comes from a model or from the user enters the printed source through `repr`.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx import ModelProto
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType, shape_inference

from ortquant_fixes.fixes.api import NUM_BINS_OPTION
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.passes.bias_correction import correct_bias
from ortquant_fixes.passes.equalization import equalize
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.search import steps
from ortquant_fixes.search.embeddings import quantize_embeddings
from ortquant_fixes.search.recipes import CORRECT_BIAS, EQUALIZE, Precision, Recipe
from ortquant_fixes.search.steps import node_name

# Upstream's 128 bins leave its search one candidate, which is MinMax's range.
_ENTROPY_BINS = 2048
# With accuracy level 4, activations are rounded to 8 bits a block at a time, for the integer kernels.
_BLOCKS = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
_READER = """class Reader:
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)

"""


class _Reader:
    def __init__(self, feeds: Iterable[Any]) -> None:
        self.feeds = iter(progress(feeds, "Calibrating"))

    def get_next(self) -> Any:
        return next(self.feeds, None)


@dataclass(frozen=True)
class Call:
    """`function(source, output, **keywords)`. If it reads samples they come third: as a reader, unless `is_float`."""

    name: str
    function: Callable[..., object]
    spelling: str  # Of the function, in the printed program.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    is_float: bool = False  # Its result is a float model, which other recipes may start from too.
    reads_samples: bool = False
    is_quiet: bool = False  # Its warnings say nothing about the result.

    def run(self, source: str, output: str, feeds: Iterable[Any]) -> None:
        samples = [feeds if self.is_float else _Reader(feeds)] if self.reads_samples else []
        # onnxruntime edits some of its arguments, which are yet to be printed.
        self.function(source, output, *samples, **copy.deepcopy(_given(self.keywords)))

    def code(self, source: str, output: str, reader: str = "Reader(feeds)") -> str:
        samples = ["feeds" if self.is_float else reader] if self.reads_samples else []
        arguments = ", ".join([repr(source), repr(output), *samples])
        lines = "".join(f"    {key}={_literal(value)},\n" for key, value in _given(self.keywords).items())
        return f"{self.spelling}(\n    {arguments},\n{lines})" if lines else f"{self.spelling}({arguments})"


def _given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if value not in ([], {})}


def blocks_missing() -> str | None:
    """Why upstream's block-wise quantizer cannot be used."""
    root, guard = logging.getLogger(), logging.NullHandler()
    root.addHandler(guard)  # Importing it calls logging.basicConfig, which leaves a logger with a handler alone.
    try:
        quantizer = importlib.import_module(steps.BLOCKS_MODULE).MatMulNBitsQuantizer
    except ImportError as error:
        if error.name in ("onnx_ir", "ml_dtypes"):
            return f"they need the package {error.name}. Install it, or this package's extra `blockwise`"
        return "they need a later onnxruntime"
    finally:
        root.removeHandler(guard)
    return None if "bits" in inspect.signature(quantizer).parameters else "they need a later onnxruntime"


def _literal(value: Any) -> str:
    if isinstance(value, (QuantType, QuantFormat, CalibrationMethod)):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(_literal, value)) + "]" if isinstance(value, list) else repr(value)


def float_calls(recipe: Recipe, preprocess: bool) -> list[Call]:
    """Those that keep the float results."""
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


def _static(recipe: Recipe, model: ModelProto, excluded: list[str]) -> Call:
    arguments = _common_arguments(recipe, model, excluded)
    extra = arguments.pop("extra_options") | dict(recipe.extra_options)
    if recipe.method == "Entropy":
        extra[NUM_BINS_OPTION] = _ENTROPY_BINS
    if recipe.inputs_only:
        extra["OpTypesToExcludeOutputQuantization"] = list(recipe.op_types)
    wide = QuantType[recipe.activation_type.replace("8", "16")]
    overrides = {name: [{"quant_type": wide}] for name in recipe.at(Precision.BITS_16)}
    arguments["activation_type"] = QuantType[recipe.activation_type]
    arguments["calibrate_method"] = CalibrationMethod[recipe.method]
    arguments["quant_format"] = QuantFormat[recipe.quant_format]
    if recipe.for_qnn:
        taken = {
            key: arguments.pop(key) for key in ("calibrate_method", "activation_type", "weight_type", "per_channel")
        }
        arguments["extra_options"] = extra
        changes = {key: value for key, value in arguments.items() if value and value != QuantFormat.QDQ}
        keywords = taken | {"init_overrides": overrides, "changes": changes}
        return Call("quantized", steps.quantize_for_qnn, "steps.quantize_for_qnn", keywords, reads_samples=True)
    arguments["extra_options"] = extra | ({"TensorQuantOverrides": overrides} if overrides else {})
    return Call("quantized", quantization.quantize_static, "quantize_static", arguments, reads_samples=True)


def _blocks(bits: int, excluded: Sequence[str], model: ModelProto, external_data: bool) -> Call:
    gemms = {node_name(node) for node in walk.nodes(model.graph) if node.op_type == "Gemm"}
    keywords = {"bits": bits, **_BLOCKS, "nodes_to_exclude": [f"{n}_MatMul" if n in gemms else n for n in excluded]}
    keywords["use_external_data_format"] = external_data
    return Call(f"blocks of {bits}", steps.quantize_in_blocks, "steps.quantize_in_blocks", keywords)


def quantizing_calls(recipe: Recipe, model: ModelProto) -> list[Call]:
    """`model` is the result of the recipe's float calls."""
    excluded, in_blocks = [*recipe.exclude, *recipe.at(Precision.FLOAT)], recipe.at(Precision.BLOCKS_8)
    calls = []
    unnamed = {node_name(node) for node in walk.nodes(model.graph) if not node.name}
    if unnamed & {*excluded, *in_blocks} or (unnamed and recipe.for_qnn):  # QNN's config tells readers apart by name.
        calls.append(Call("named", steps.name_nodes, "steps.name_nodes", is_float=True))
    if CORRECT_BIAS in recipe.passes and recipe.weight_type.endswith("Int8"):
        rounding = {name: getattr(recipe, name) for name in ("per_channel", "reduce_range", "weight_type")}
        scope = {"op_types": list(recipe.op_types), "exclude": excluded}
        calls.append(
            Call(
                CORRECT_BIAS,
                correct_bias,
                "ortquant_fixes.correct_bias",
                rounding | scope,
                is_float=True,
                reads_samples=True,
            )
        )
    if recipe.is_static:
        calls.append(_static(recipe, model, excluded))
    elif recipe.dynamic:
        arguments = _common_arguments(recipe, model, excluded + in_blocks)
        calls.append(Call("quantized", quantization.quantize_dynamic, "quantize_dynamic", arguments))
    elif any(node.op_type in ("Gemm", "LSTM", "Attention") for node in walk.nodes(model.graph)):
        # Only MatMul has a block-wise form. This call turns Gemm into MatMul, and quantizes the other layers.
        arguments = _common_arguments(recipe, model, excluded) | {"op_types_to_quantize": ["LSTM", "Attention"]}
        calls.append(Call("lowered", quantization.quantize_dynamic, "quantize_dynamic", arguments, is_quiet=True))
    if recipe.block_bits == 4:
        calls.append(_blocks(4, excluded + in_blocks, model, recipe.external_data))
    if recipe.block_bits == 8 or in_blocks:
        calls.append(_blocks(8, excluded, model, recipe.external_data))
    if recipe.embeddings:
        lookups = {node_name(node) for node in walk.nodes(model.graph) if node.op_type == "Gather"}
        keywords = {"exclude": [name for name in excluded if name in lookups], "external_data": recipe.external_data}
        calls.append(Call("embeddings", quantize_embeddings, "ortquant_fixes.quantize_embeddings", keywords))
    return calls


def script(calls: Sequence[Call], source: str, output: str) -> str:
    """A program that writes the same model, given a `reader` of the calibration samples."""
    lines = ["import ortquant_fixes.apply", "from onnxruntime.quantization import *"]
    if any(call.spelling.startswith("steps.") for call in calls):
        lines.append("from ortquant_fixes.search import steps")
    lines.append("")
    readers, reader = [call for call in calls if call.reads_samples], "reader"
    if any(call.is_float for call in readers):  # Then the samples may be read more than once.
        reader = "Reader(feeds)"
        lines.append(("" if readers[-1].is_float else _READER) + "feeds = list(iter(reader.get_next, None))")
    paths = [source, *(f"{output}.{call.name.replace(' ', '-')}.onnx" for call in calls[:-1]), output]
    return "\n".join([*lines, *(call.code(paths[place], paths[place + 1], reader) for place, call in enumerate(calls))])
