"""The table of weights has each dequantized weight, with the values that a session computes for it.

Upstream subtracts the zero point in the weight's own type, where it wraps around. It knows neither blocks nor
4-bit types, and misses weights that are quantized in the model, lie in a Constant or a subgraph, or are copies.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ortquant_fixes.errors import listing, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.debugger import calls
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Code, Fix, Kind, Patch
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES
from ortquant_fixes.runtime.server import Settings
from ortquant_fixes.storage.loading import read

_STORED_SUFFIX = re.compile(r"_(quantized|DQ_Q\d)$")
_RENAMED_OUTPUT = "_QuantizeLinear_Input"
_FIRST_OPSET_WITH_AXES = 13


class _Model:
    def __init__(self, path: Any, store: Weights) -> None:
        self.proto, self._store = read(Path(path), store), store
        self.nodes = list(walk.nodes(self.proto.graph))
        self.makers, self.readers = dataflow.producers(self.nodes), dataflow.readers(self.nodes)
        self.constants = {node.output[0]: constant_tensor(node) for node in self.nodes if walk.is_op(node, "Constant")}
        self.constants |= {each.name: each for scope in walk.graphs(self.proto.graph) for each in scope.initializer}

    def values(self, name: str) -> NDArray[Any]:
        return np.array(weights.to_array(self.constants[name]))

    def route(self, dequantize: NodeProto) -> list[NodeProto]:
        """The nodes that make a weight's values from constants alone. None do for an activation."""
        maker = self.makers.get(dequantize.input[0])
        nodes = [maker, dequantize] if maker is not None and maker.op_type == "QuantizeLinear" else [dequantize]
        given = [nodes[0].input[0], *(name for node in nodes for name in node.input[1:] if name)]
        return nodes if all(name in self.constants for name in given) else []

    def dequantized(self, route: list[NodeProto]) -> NDArray[Any]:
        first = route[0]
        if (
            self.constants[first.input[0]].data_type == TensorProto.INT32
            and len(self.constants[first.input[0]].dims) == 1
        ):
            # In doubles, as upstream has them: a float32 cannot hold every such bias.
            zero_point = self.values(first.input[2]) if walk.operand(first, 2) else 0
            return (self.values(first.input[0]) - zero_point) * self.values(first.input[1]).astype(np.float64)  # type: ignore[no-any-return]
        names = dict.fromkeys(name for node in route for name in node.input if name in self.constants)
        tensors = [copy_of(self.constants[name]) for name in names]
        for tensor in filter(weights.is_external, tensors):
            self._store.bring_in(tensor)
        graph = helper.make_graph(route, "weight", [], [ValueInfoProto(name=route[-1].output[0])], tensors)
        opset = max(walk.default_opset(self.proto) or 0, _FIRST_OPSET_WITH_AXES)
        imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        model = ModelProto(ir_version=max(self.proto.ir_version, 4), opset_import=imports, graph=graph)
        settings = Settings(sessions.NONE)
        return sessions.Session(model.SerializeToString(), settings).run([], {})[0]  # type: ignore[no-any-return]


def _candidates(name: str, dequantize: NodeProto, quantized: _Model, source: _Model) -> list[str]:
    """The float tensors that this may stand for: that of its name or, for a copy, what its readers once read."""
    found = [name]
    for use in quantized.readers.get(dequantize.output[0], []):
        if twin := source.makers.get(use.node.output[0].removesuffix(_RENAMED_OUTPUT)):
            found.append(walk.operand(twin, use.slot))
    return [*found, re.sub(r"_?\d+$", "", name)]


def _match(_proceed: Any, float_model_path: Any, qdq_model_path: Any) -> dict[str, dict[str, NDArray[Any]]]:
    table, unmatched = {}, []
    with weights.scratch() as store:
        source, quantized = _Model(float_model_path, store), _Model(qdq_model_path, store)
        for node in quantized.nodes:
            if node.op_type != "DequantizeLinear" or not (route := quantized.route(node)):
                continue
            stored = route[0].input[0]
            name, shape = (
                _STORED_SUFFIX.sub("", stored) if len(route) == 1 else stored,
                quantized.constants[stored].dims,
            )
            known = (each for each in _candidates(name, node, quantized, source) if each in source.constants)
            if original := next((each for each in known if source.constants[each].dims == shape), None):
                table[name] = {"float": source.values(original), "dequantized": quantized.dequantized(route)}
            else:
                unmatched.append(repr(name))
    if unmatched:
        warn(f"These weights are left out, as '{float_model_path}' has no match for them: {listing(unmatched)}.")
    elif not table:
        warn(f"'{qdq_model_path}' has no weight behind a DequantizeLinear node. This tool needs the QDQ format.")
    return table


def _probe() -> bool:
    unsigned = probing.upstream().QuantType.QUInt8
    result = probing.static(calls.one_layer(), activation_type=unsigned, weight_type=unsigned)
    return bool(calls.weight_errors(calls.one_layer(), result)["w"] < 30)


FIX = Fix(
    name="debugger-weights",
    kind=Kind.CORRECTNESS,
    fault="`create_weight_matching` gives wrong values for weights with a zero point, and misses or crashes on others.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        Patch(
            seams.late(seams.DEBUGGER, "create_weight_matching", "float_model_path qdq_model_path"),
            _match,
            replaces=True,
        ),
    ),
    yields_to=(Code((seams.DEBUGGER,)).only("_run_dequantize_linear"),),
    fallback=(),
)
