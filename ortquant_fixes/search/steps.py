"""The steps of a recipe that take more than one call of onnxruntime's. Saved `--script` programs call them."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import NodeProto, TensorProto, helper
from onnxruntime import quantization

from ortquant_fixes.fixes.api import keeping_opset
from ortquant_fixes.fixes.api import without_repair as without_repair
from ortquant_fixes.graph import qdq, walk
from ortquant_fixes.graph.edit import replace_own_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.passes import row_scales
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.samples.inputs import Feed, Inputs
from ortquant_fixes.samples.sources import read_samples
from ortquant_fixes.search.int8_storage import editing, store_tables_and_layers
from ortquant_fixes.storage.loading import load


class FeedReader:
    """A CalibrationDataReader that gives the feeds once."""

    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds = iter(progress(feeds, "Calibrating"))

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def node_name(node: NodeProto) -> str:
    """Return the name that the node has after `name_nodes`."""
    return str(node.name or f"{node.op_type}#{max(node.output)}")


def name_nodes(source: str, output: str) -> None:
    """Give each unnamed node a name, because the quantizers can exclude a node only by name."""
    with editing(source, output, external_data=False) as model:
        for node in walk.nodes(model.graph):
            node.name = node_name(node)


def read_feeds(model: str, data: str, indexes: Sequence[int]) -> list[Feed]:
    """Return these samples of `data`, fitted to the model's inputs as the search fitted them."""
    with scratch() as weights:
        return list(read_samples(data, Inputs(load(Path(model), weights)), weights.folder).take(indexes))


def scale_rows(source: str, output: str, *, exclude: Collection[str] = ()) -> None:
    """Give the input of each MatMul and Gemm a per-token scale, for `quantize_dynamic`. `exclude` names nodes."""
    with editing(source, output, external_data=False) as model:
        row_scales.scale_rows(model, lambda node: node.name not in exclude)


def pad_input(pad: str) -> str:
    """Return the name of the tensor that the Pad node of that name reads after `separate_pad_inputs`."""
    return f"{pad}#input"


def separate_pad_inputs(source: str, output: str, *, pads: Collection[str]) -> None:
    """Multiply the input of each named Pad by 1, so that it gets a range of its own, which can hold the constant."""

    def separated(pad: NodeProto) -> list[NodeProto]:
        name, one = pad_input(pad.name), names.fresh("one")
        kind = types.get(pad.input[0], TensorProto.FLOAT)
        model.graph.initializer.append(helper.make_tensor(one, kind, [], [1]))
        model.graph.value_info.append(helper.make_tensor_value_info(name, kind, None))
        product, pad.input[0] = helper.make_node("Mul", [pad.input[0], one], [name], name), name
        return [product, pad]

    with editing(source, output, external_data=False) as model:
        names, types = Names.of_values(model.graph), walk.element_types(model.graph)
        replace_own_nodes(model.graph, lambda node: walk.is_op(node, "Pad") and node.name in pads, separated)


def quantize_for_qnn(source: str, output: str, reader: Any, changes: Mapping[str, Any] = {}, **options: Any) -> None:
    """Quantize with the config of `get_qnn_qdq_config(**options)`, after making `changes` to its fields."""
    qnn = importlib.import_module("onnxruntime.quantization.execution_providers.qnn")
    config = qnn.get_qnn_qdq_config(source, reader, **options)
    vars(config).update(changes, extra_options=config.extra_options | changes.get("extra_options", {}))
    with keeping_opset(bool(config.extra_options.get("UseQDQContribOps"))):
        quantization.quantize(source, output, config)


def spare_float_nodes(source: str, output: str, *, layers_only: bool = False, external_data: bool = False) -> None:
    """Let the float nodes of a QDQ model keep float weights, and with `layers_only` read unrounded inputs."""
    with editing(source, output, external_data) as model:
        if layers_only:
            qdq.read_before_rounding(model.graph)
        qdq.keep_weights_float(model.graph)


def store_in_int8(source: str, output: str, *, exclude: Collection[str] = (), external_data: bool = False) -> None:
    """Store in int8 the embedding tables and the weights of the layers that compute in float. `exclude` names nodes."""
    store_tables_and_layers(source, output, set(exclude), external_data)
