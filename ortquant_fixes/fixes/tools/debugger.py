"""Fixes for `qdq_loss_debug`, which compares the weights and activations of a QDQ model with the float model's."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ortquant_fixes.errors import listing, warn
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.opening import is_path
from ortquant_fixes.fixes.tools import tool_seams
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Code, Fix, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.server import Settings
from ortquant_fixes.storage.loading import read


def tool() -> Any:
    """Import and return upstream's module."""
    return importlib.import_module(tool_seams.DEBUGGER)


def one_layer() -> ModelProto:
    return probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))


def weight_errors(source: ModelProto, result: ModelProto) -> Any:
    """Return the SQNR in dB that the debugger reports for each quantized weight."""
    with probing.saved(source) as (float_path, _), probing.saved(result) as (path, _):
        return tool().compute_weight_error(tool().create_weight_matching(float_path, path))


def activations(model: ModelProto, reader: Any, **options: Any) -> Any:
    """Return the activations that the debugger collects from a model, by tensor name."""
    with probing.saved(model) as (path, augmented):
        tool().modify_model_output_intermediate_tensors(path, augmented, **options)
        return tool().collect_activations(augmented, reader)


# --- debugger-weights ---
# `create_weight_matching` is replaced by a function that lists every dequantized weight, with the values that a session
# computes for it. Upstream subtracts the zero point in the weight's own integer type, where it wraps around. It
# supports neither blockwise nor 4-bit weights. It also misses weights that are behind a Q/DQ pair, in a Constant node
# or a subgraph, or copies of a shared weight.

_STORED_SUFFIX = re.compile(r"_(quantized|DQ_Q\d)$")
_RENAMED_OUTPUT = "_QuantizeLinear_Input"
_FIRST_OPSET_WITH_AXES = 13


class _IndexedModel:
    """A model file, with its constants, producers and consumers indexed by tensor name."""

    def __init__(self, path: Any, store: Weights) -> None:
        self.proto, self._store = read(Path(path), store), store
        self.nodes = list(walk.nodes(self.proto.graph))
        self.makers, self.readers = dataflow.producers(self.nodes), dataflow.readers(self.nodes)
        self.constants = {node.output[0]: constant_tensor(node) for node in self.nodes if walk.is_op(node, "Constant")}
        self.constants |= {each.name: each for scope in walk.graphs(self.proto.graph) for each in scope.initializer}

    def values(self, name: str) -> NDArray[Any]:
        return np.array(weights.to_array(self.constants[name]))

    def weight_nodes(self, dequantize: NodeProto) -> list[NodeProto]:
        """Return the DequantizeLinear of a weight, after its QuantizeLinear if any. An activation gives no nodes."""
        maker = self.makers.get(dequantize.input[0])
        nodes = [maker, dequantize] if maker is not None and maker.op_type == "QuantizeLinear" else [dequantize]
        given = [nodes[0].input[0], *(name for node in nodes for name in node.input[1:] if name)]
        return nodes if all(name in self.constants for name in given) else []

    def dequantized(self, qdq_nodes: list[NodeProto]) -> NDArray[Any]:
        """Return the float values that these nodes compute from their constants."""
        first = qdq_nodes[0]
        if (
            self.constants[first.input[0]].data_type == TensorProto.INT32
            and len(self.constants[first.input[0]].dims) == 1
        ):
            # Use float64 as upstream does, because float32 cannot hold every int32 bias exactly.
            zero_point = self.values(first.input[2]) if walk.operand(first, 2) else 0
            return (self.values(first.input[0]) - zero_point) * self.values(first.input[1]).astype(np.float64)  # type: ignore[no-any-return]
        names = dict.fromkeys(name for node in qdq_nodes for name in node.input if name in self.constants)
        tensors = [copy_of(self.constants[name]) for name in names]
        for tensor in filter(weights.is_external, tensors):
            self._store.bring_in(tensor)
        graph = helper.make_graph(qdq_nodes, "weight", [], [ValueInfoProto(name=qdq_nodes[-1].output[0])], tensors)
        opset = max(walk.default_opset(self.proto) or 0, _FIRST_OPSET_WITH_AXES)
        imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        model = ModelProto(ir_version=max(self.proto.ir_version, 4), opset_import=imports, graph=graph)
        settings = Settings(sessions.NONE)
        return sessions.Session(model.SerializeToString(), settings).run([], {})[0]  # type: ignore[no-any-return]


def _float_names(name: str, dequantize: NodeProto, quantized: _IndexedModel, source: _IndexedModel) -> list[str]:
    """Return the names that a quantized weight may have in the float model, the likeliest first.

    A copy of a shared weight has a new name, so this includes what the same consumers read in the float model.
    """
    found = [name]
    for use in quantized.readers.get(dequantize.output[0], []):
        if twin := source.makers.get(use.node.output[0].removesuffix(_RENAMED_OUTPUT)):
            found.append(walk.operand(twin, use.slot))
    return [*found, re.sub(r"_?\d+$", "", name)]


def _match_weights(_proceed: Any, float_model_path: Any, qdq_model_path: Any) -> dict[str, dict[str, NDArray[Any]]]:
    table, unmatched = {}, []
    with weights.scratch() as store:
        source, quantized = _IndexedModel(float_model_path, store), _IndexedModel(qdq_model_path, store)
        for node in quantized.nodes:
            if node.op_type != "DequantizeLinear" or not (qdq_nodes := quantized.weight_nodes(node)):
                continue
            stored = qdq_nodes[0].input[0]
            name, shape = (
                _STORED_SUFFIX.sub("", stored) if len(qdq_nodes) == 1 else stored,
                quantized.constants[stored].dims,
            )
            known = (each for each in _float_names(name, node, quantized, source) if each in source.constants)
            if original := next((each for each in known if source.constants[each].dims == shape), None):
                table[name] = {"float": source.values(original), "dequantized": quantized.dequantized(qdq_nodes)}
            else:
                unmatched.append(repr(name))
    if unmatched:
        warn(f"These weights are left out, as '{float_model_path}' has no match for them: {listing(unmatched)}.")
    elif not table:
        warn(f"'{qdq_model_path}' has no weight behind a DequantizeLinear node. This tool needs the QDQ format.")
    return table


def _probe_weights() -> bool:
    unsigned = seams.upstream().QuantType.QUInt8
    result = probing.static(one_layer(), activation_type=unsigned, weight_type=unsigned)
    return bool(weight_errors(one_layer(), result)["w"] < 30)


DEBUGGER_WEIGHTS = Fix(
    name="debugger-weights",
    fault="`create_weight_matching` gives wrong values for weights with a zero point, and misses or crashes on others.",
    probe=_probe_weights,
    cure=(
        Patch(
            tool_seams.late(tool_seams.DEBUGGER, "create_weight_matching", "float_model_path qdq_model_path"),
            _match_weights,
            replaces=True,
        ),
    ),
    yields_to=(Code((tool_seams.DEBUGGER,)).only("_run_dequantize_linear"),),
    fallback=(),
)


# --- debugger-pairs ---
# The debugger compares the tensors before and after each Q/DQ pair, so the augmented model must output both. Upstream
# outputs only one of them when `op_types_for_saving` is given. It outputs neither when onnx cannot infer their type, as
# after the Q/DQ nodes of com.microsoft.

_SAVED_SUFFIX = "_ReshapedSavedOutput"


def _unsaved_tensors(graph: GraphProto, op_types: Any) -> dict[str, int]:
    """Return the tensors around Q/DQ pairs that should be outputs and are not, each with its element type."""
    makers, outputs = dataflow.producers(graph.node), {value.name for value in graph.output}
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes = (node for node in graph.node if not op_types or node.op_type in op_types)
    wanted, found = {name for node in nodes for name in (*node.input[:], *node.output[:])}, {}
    for node in graph.node:
        maker = makers.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if maker is None or maker.op_type != "QuantizeLinear" or maker.input[0] in stored:
            continue
        sides = maker.input[0], node.output[0]
        if stored.get(node.input[1]) in FLOAT_TYPES and not wanted.isdisjoint(sides):
            found.update({name: stored[node.input[1]] for name in sides if name + _SAVED_SUFFIX not in outputs})
    return found


def _save_both_sides(proceed: Any, *args: Any, **kwargs: Any) -> None:
    arguments = bind(proceed, *args, **kwargs).arguments
    proceed(*args, **kwargs)
    if not is_path(path := arguments["output_model_path"]):
        return
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    if missing := _unsaved_tensors(graph, arguments["op_types_for_saving"]):
        flat = Names.of_values(graph).fresh("flat_shape")
        graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), flat))
        for name, kind in missing.items():
            graph.node.append(helper.make_node("Reshape", [name, flat], [name + _SAVED_SUFFIX], name + _SAVED_SUFFIX))
            graph.output.append(helper.make_tensor_value_info(name + _SAVED_SUFFIX, kind, [None]))
        onnx.save(model, path)
        log_change(DEBUGGER_PAIRS, (f"tensor {name!r}" for name in missing))


def _probe_pairs() -> bool:
    source = one_layer()
    found = activations(probing.static(source), probing.samples(source), op_types_for_saving=["MatMul"])
    return not tool().create_activation_matching(found)


_AUGMENT = tool_seams.late(
    tool_seams.DEBUGGER, "modify_model_output_intermediate_tensors", "input_model_path output_model_path"
)
DEBUGGER_PAIRS = Fix(
    name="debugger-pairs",
    fault="The debugger matches no activations with `op_types_for_saving`, or with the Q/DQ nodes of com.microsoft.",
    probe=_probe_pairs,
    cure=(Patch(_AUGMENT, _save_both_sides),),
)


# --- debugger-readers ---
# `collect_activations` iterates over its reader, but a reader for `quantize_static` needs only `get_next`. Both work
# here.


def _collect_from_any_reader(proceed: Any, augmented_model: Any, input_reader: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input_reader, Iterable) and hasattr(input_reader, "get_next"):
        input_reader = iter(input_reader.get_next, None)
    return proceed(augmented_model, input_reader, *args, **kwargs)


def _probe_readers() -> bool:
    return not activations(one_layer(), probing.Reader(probing.samples(one_layer())))


DEBUGGER_READERS = Fix(
    name="debugger-readers",
    fault="`collect_activations` crashes on a reader that has only `get_next`.",
    probe=_probe_readers,
    cure=(
        Patch(
            tool_seams.late(tool_seams.DEBUGGER, "collect_activations", "augmented_model input_reader"),
            _collect_from_any_reader,
        ),
    ),
)


# --- debugger-without-floats ---
# `create_activation_matching` documents the float model's activations as optional, but `compute_activation_error` needs
# an entry for them. It gets an empty one.


def _compute_without_floats(proceed: Any, activations_match: Any, *args: Any, **kwargs: Any) -> Any:
    return proceed({name: {"float": [], **match} for name, match in activations_match.items()}, *args, **kwargs)


def _probe_without_floats() -> bool:
    return not tool().compute_activation_error({"x": {"pre_qdq": [np.ones(2)], "post_qdq": [np.ones(2)]}})


DEBUGGER_WITHOUT_FLOATS = Fix(
    name="debugger-without-floats",
    fault="`compute_activation_error` crashes on a tensor that has no counterpart from the float model.",
    probe=_probe_without_floats,
    cure=(
        Patch(
            tool_seams.late(tool_seams.DEBUGGER, "compute_activation_error", "activations_match"),
            _compute_without_floats,
        ),
    ),
)


# --- debugger-ratios ---
# Upstream computes the signal-to-quantization-noise ratio (SQNR) in the tensors' own type, so squares overflow in
# float16. It also cannot concatenate scalars. So it gets flat arrays of at least float32.


def _flat_arrays(tensors: Any) -> list[NDArray[Any]]:
    arrays = map(np.ravel, [tensors] if isinstance(tensors, (np.ndarray, np.generic)) else tensors)
    return [array.astype(np.float32) if array.dtype == np.float16 else array for array in arrays]


def _compute_sqnr(proceed: Any, x: Any, y: Any) -> Any:
    return proceed(_flat_arrays(x), _flat_arrays(y))


def _probe_ratios() -> bool:
    signal = np.full(8, 200, np.float16)
    return not math.isfinite(tool().compute_signal_to_quantization_noice_ratio(signal, signal + 1))


DEBUGGER_RATIOS = Fix(
    name="debugger-ratios",
    fault="The debugger's signal-to-noise ratio overflows on float16 tensors, and crashes on scalars.",
    probe=_probe_ratios,
    cure=(
        Patch(tool_seams.late(tool_seams.DEBUGGER, "compute_signal_to_quantization_noice_ratio", "x y"), _compute_sqnr),
    ),
)
