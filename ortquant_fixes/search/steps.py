"""The steps of a recipe that take more than one call of onnxruntime's. The programs that the search prints use them."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import NodeProto
from onnxruntime import quantization

from ortquant_fixes.fixes.api import keeping_opset
from ortquant_fixes.fixes.api import without_repair as without_repair
from ortquant_fixes.graph import qdq, walk
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.samples.inputs import Feed, Inputs
from ortquant_fixes.samples.sources import read_samples
from ortquant_fixes.search.int8_storage import editing, store_tables_and_layers
from ortquant_fixes.storage.loading import load


def node_name(node: NodeProto) -> str:
    """A node can only be excluded by name. This is the one that it has after `name_nodes`."""
    return str(node.name or f"{node.op_type}#{max(node.output)}")


def name_nodes(source: str, output: str) -> None:
    with editing(source, output, external_data=False) as graph:
        for node in walk.nodes(graph):
            node.name = node_name(node)


def read_feeds(model: str, data: str, indexes: Sequence[int]) -> list[Feed]:
    """These samples of `data`, as the search has read them."""
    with scratch() as weights:
        return list(read_samples(data, Inputs(load(Path(model), weights)), weights.folder).take(indexes))


def quantize_for_qnn(source: str, output: str, reader: Any, changes: Mapping[str, Any] = {}, **options: Any) -> None:
    """`options` are those of `get_qnn_qdq_config`. `changes` are then made to that config's fields."""
    qnn = importlib.import_module("onnxruntime.quantization.execution_providers.qnn")
    config = qnn.get_qnn_qdq_config(source, reader, **options)
    vars(config).update(changes, extra_options=config.extra_options | changes.get("extra_options", {}))
    with keeping_opset(bool(config.extra_options.get("UseQDQContribOps"))):
        quantization.quantize(source, output, config)


def spare_float_nodes(source: str, output: str, *, layers_only: bool = False, external_data: bool = False) -> None:
    """Keep the quantized nodes of a QDQ model from costing the others their precision."""
    with editing(source, output, external_data) as graph:
        if layers_only:
            qdq.read_before_rounding(graph)
        qdq.keep_weights_float(graph)


def store_in_int8(source: str, output: str, *, exclude: Collection[str] = (), external_data: bool = False) -> None:
    """The tables, and the weights of the layers that compute in float. `exclude` names nodes."""
    store_tables_and_layers(source, output, set(exclude), external_data)
