"""The steps of a recipe that take more than one call of onnxruntime's. The programs that the search prints use them."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from onnx import ModelProto, NodeProto
from onnxruntime import quantization
from onnxruntime.quantization.onnx_model import ONNXModel

from ortquant_fixes.fixes.api import keeping_opset
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.storage.loading import load

BLOCKS_MODULE = "onnxruntime.quantization.matmul_nbits_quantizer"


def node_name(node: NodeProto) -> str:
    """A node can only be excluded by name. This is the one that it has after `name_nodes`."""
    return str(node.name or f"{node.op_type}#{max(node.output)}")


def _with_weights(source: str) -> ModelProto:
    """`onnx.load` refuses data behind a symbolic link, which is how the Hugging Face cache keeps it."""
    with scratch() as weights:
        model = load(source, weights)
        weights.bring_all_in(model)
    return model


def name_nodes(source: str, output: str) -> None:
    model = _with_weights(source)
    for node in walk.nodes(model.graph):
        node.name = node_name(node)
    ONNXModel(model).save_model_to_file(output)


def quantize_for_qnn(source: str, output: str, reader: Any, changes: Mapping[str, Any] = {}, **options: Any) -> None:
    """`options` are those of `get_qnn_qdq_config`. `changes` are then made to that config's fields."""
    qnn = importlib.import_module("onnxruntime.quantization.execution_providers.qnn")
    config = qnn.get_qnn_qdq_config(source, reader, **options)
    vars(config).update(changes, extra_options=config.extra_options | changes.get("extra_options", {}))
    with keeping_opset(bool(config.extra_options.get("UseQDQContribOps"))):
        quantization.quantize(source, output, config)


def quantize_in_blocks(source: str, output: str, use_external_data_format: bool = False, **options: Any) -> None:
    """`options` are those of `MatMulNBitsQuantizer`."""
    quantizer = importlib.import_module(BLOCKS_MODULE).MatMulNBitsQuantizer(_with_weights(source), **options)
    quantizer.process()
    weights = quantizer.model.graph().initializer  # A weight is written again for each node that shares it.
    last = {weight.name: index for index, weight in enumerate(weights)}
    for index in sorted(set(range(len(weights))) - set(last.values()), reverse=True):
        del weights[index]
    quantizer.model.save_model_to_file(output, use_external_data_format)
