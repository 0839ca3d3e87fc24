"""A recipe as Python source. The search runs the very steps that it prints, so both write the same bytes.

Whatever comes from a model or from the user enters the source through `repr`.
"""

from __future__ import annotations

import importlib
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnx import ModelProto, NodeProto
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType

from ortquant_fixes.fixes.hosts.range_reuse import NUM_BINS_OPTION
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.quantized_tensors import HEAVY
from ortquant_fixes.search.recipes import CORRECT_BIAS, EQUALIZE, Precision, Recipe

# Upstream's 128 bins leave its search one candidate, which is MinMax's range.
_ENTROPY_BINS = 2048
# With accuracy level 4, activations are rounded to 8 bits a block at a time, for the integer kernels.
_BLOCKS = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
_BLOCKS_MODULE = "onnxruntime.quantization.matmul_nbits_quantizer"
COMMON_IMPORT = "from onnxruntime.quantization import *"
_READER = """class Reader:
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)

"""


@dataclass(frozen=True)
class Step:
    name: str
    code: Callable[[str, str], str]  # From the expressions for the input's path and the output's.
    imports: tuple[str, ...] = ()
    is_float: bool = False  # Its result is a float model, which other recipes may start from too.
    reads_samples: bool = False
    is_quiet: bool = False  # Its warnings say nothing about the result.


def blocks_missing() -> str | None:
    """Why upstream's block-wise quantizer cannot be used."""
    root, guard = logging.getLogger(), logging.NullHandler()
    root.addHandler(guard)  # Importing it calls logging.basicConfig, which leaves a logger with a handler alone.
    try:
        quantizer = importlib.import_module(_BLOCKS_MODULE).MatMulNBitsQuantizer
    except ImportError as error:
        if error.name in ("onnx_ir", "ml_dtypes"):
            return f"they need the package {error.name}. Install it, or this package's extra `blockwise`"
        return "they need a later onnxruntime"
    finally:
        root.removeHandler(guard)
    return None if "bits" in inspect.signature(quantizer).parameters else "they need a later onnxruntime"


def node_name(node: NodeProto) -> str:
    """A node can only be excluded by name. This is the one that it has once the program has named the nodes."""
    return str(node.name or f"{node.op_type}#{max(node.output)}")


def _literal(value: Any) -> str:
    if isinstance(value, (QuantType, QuantFormat, CalibrationMethod)):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(_literal, value)) + "]" if isinstance(value, list) else repr(value)


def _call(function: str, keywords: Mapping[str, Any], *positional: str) -> str:
    lines = [f"    {key}={_literal(value)}," for key, value in keywords.items() if value not in ([], {})]
    arguments = ", ".join(positional)
    return "\n".join([f"{function}(", f"    {arguments},", *lines, ")"]) if lines else f"{function}({arguments})"


def _from_samples(name: str, function: str, keywords: Mapping[str, Any]) -> Step:
    def code(source: str, output: str) -> str:
        return _call(f"ortquant_fixes.{function}", keywords, source, output, "feeds")

    return Step(name, code, is_float=True, reads_samples=True)


def _name_nodes(source: str, output: str) -> str:
    return f"""model = onnx.load({source})
graphs = [model.graph]
for graph in graphs:
    for node in graph.node:
        node.name = node.name or f'{{node.op_type}}#{{max(node.output)}}'
        graphs += [attribute.g for attribute in node.attribute if attribute.HasField('g')]
ONNXModel(model).save_model_to_file({output})"""


_ONNX_MODEL = ("import onnx", "from onnxruntime.quantization.onnx_model import ONNXModel")
_QNN = "from onnxruntime.quantization.execution_providers import qnn"
PREPROCESS = Step("preprocessed", partial(_call, "shape_inference.quant_pre_process", {}), is_float=True)
_NAME_NODES = Step("named", _name_nodes, _ONNX_MODEL, is_float=True)


def float_steps(recipe: Recipe, preprocess: bool) -> list[Step]:
    """The steps that keep the float results."""
    steps = [PREPROCESS] if preprocess else []
    if EQUALIZE in recipe.passes:
        steps.append(_from_samples(EQUALIZE, "equalize", {}))
    return steps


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


def _static(recipe: Recipe, model: ModelProto, excluded: list[str]) -> Step:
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
        return Step("quantized", partial(_through_qnn_config, arguments, overrides, extra), (_QNN,), reads_samples=True)
    arguments["extra_options"] = extra | ({"TensorQuantOverrides": overrides} if overrides else {})

    def code(source: str, output: str) -> str:
        return _call("quantize_static", arguments, source, output, "Reader(feeds)")

    return Step("quantized", code, reads_samples=True)


def _through_qnn_config(
    arguments: Mapping[str, Any], overrides: Mapping[str, Any], extra: Mapping[str, Any], source: str, output: str
) -> str:
    taken = {key: arguments[key] for key in ("calibrate_method", "activation_type", "weight_type", "per_channel")}
    lines = [_call("config = qnn.get_qnn_qdq_config", taken | {"init_overrides": overrides}, source, "Reader(feeds)")]
    others = {key: value for key, value in arguments.items() if key not in taken and value and value != QuantFormat.QDQ}
    lines += [f"config.{key} = {_literal(value)}" for key, value in others.items()]
    lines += [f"config.extra_options[{key!r}] = {_literal(value)}" for key, value in extra.items()]
    return "\n".join([*lines, f"quantize({source}, {output}, config)"])


def _blocks(bits: int, excluded: Sequence[str], model: ModelProto, external_data: bool) -> Step:
    gemms = {node_name(node) for node in walk.nodes(model.graph) if node.op_type == "Gemm"}
    keywords = {"bits": bits, **_BLOCKS, "nodes_to_exclude": [f"{n}_MatMul" if n in gemms else n for n in excluded]}

    def code(source: str, output: str) -> str:
        return f"""{_call("quantizer = MatMulNBitsQuantizer", keywords, source)}
quantizer.process()
weights = quantizer.model.graph().initializer  # A weight is written again for each node that shares it.
last = {{weight.name: index for index, weight in enumerate(weights)}}
for index in sorted(set(range(len(weights))) - set(last.values()), reverse=True):
    del weights[index]
quantizer.model.save_model_to_file({output}, {external_data})"""

    return Step(f"blocks of {bits}", code, (f"from {_BLOCKS_MODULE} import MatMulNBitsQuantizer",))


def quantizing_steps(recipe: Recipe, model: ModelProto) -> list[Step]:
    """`model` is the result of the recipe's float steps."""
    excluded, in_blocks = [*recipe.exclude, *recipe.at(Precision.FLOAT)], recipe.at(Precision.BLOCKS_8)
    steps = []
    unnamed = {node_name(node) for node in walk.nodes(model.graph) if not node.name}
    if unnamed & {*excluded, *in_blocks} or (unnamed and recipe.for_qnn):  # QNN's config tells readers apart by name.
        steps.append(_NAME_NODES)
    if CORRECT_BIAS in recipe.passes and recipe.weight_type.endswith("Int8"):
        rounding = {name: getattr(recipe, name) for name in ("per_channel", "reduce_range", "weight_type")}
        scope = {"op_types": list(recipe.op_types), "exclude": excluded}
        steps.append(_from_samples(CORRECT_BIAS, "correct_bias", rounding | scope))
    if recipe.is_static:
        steps.append(_static(recipe, model, excluded))
    elif recipe.dynamic:
        arguments = _common_arguments(recipe, model, excluded + in_blocks)
        steps.append(Step("quantized", partial(_call, "quantize_dynamic", arguments)))
    elif any(node.op_type in ("Gemm", "LSTM", "Attention") for node in walk.nodes(model.graph)):
        # Only MatMul has a block-wise form. This call turns Gemm into MatMul, and quantizes the other layers.
        arguments = _common_arguments(recipe, model, excluded) | {"op_types_to_quantize": ["LSTM", "Attention"]}
        steps.append(Step("lowered", partial(_call, "quantize_dynamic", arguments), is_quiet=True))
    if recipe.block_bits == 4:
        steps.append(_blocks(4, excluded + in_blocks, model, recipe.external_data))
    if recipe.block_bits == 8 or in_blocks:
        steps.append(_blocks(8, excluded, model, recipe.external_data))
    if recipe.embeddings:
        lookups = {node_name(node) for node in walk.nodes(model.graph) if node.op_type == "Gather"}
        keywords = {"exclude": [name for name in excluded if name in lookups], "external_data": recipe.external_data}
        steps.append(Step("embeddings", partial(_call, "ortquant_fixes.quantize_embeddings", keywords)))
    return steps


def script(steps: Sequence[Step], source: str, output: str) -> str:
    """A program that writes the same model, given a `reader` of the calibration samples."""
    imports = ["import ortquant_fixes.apply", COMMON_IMPORT, *(line for step in steps for line in step.imports)]
    paths = [source, *(f"{output}.{step.name.replace(' ', '-')}.onnx" for step in steps[:-1]), output]
    body = "\n".join(step.code(repr(paths[place]), repr(paths[place + 1])) for place, step in enumerate(steps))
    readers = [step for step in steps if step.reads_samples]
    if len(readers) == 1 and not readers[0].is_float:
        body = body.replace(", Reader(feeds),\n", ", reader,\n")
    elif readers:
        body = f"feeds = list(iter(reader.get_next, None))\n{body}"
        body = body if readers[-1].is_float else _READER + body
    return "\n".join([*dict.fromkeys(imports), "", body])
