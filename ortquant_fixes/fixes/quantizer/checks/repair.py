"""The ways to quantize a model again whose first result was ruined, from the least change to the most.

An argument that the caller passed is never changed, and a list of what to quantize is never cut.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortquant_fixes.accuracy.sensitivity import Levels, Rounding
from ortquant_fixes.errors import listing
from ortquant_fixes.fixes.hosts.job import Job, Retry
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import rewritten_for
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.qdq import EIGHT_BITS, Pairs, keep_unfused
from ortquant_fixes.graph.ranges import is_scalable
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import byte_size

_WEIGHT_SLOTS = {"Conv": 1, "Gemm": 1, "MatMul": 1, "Gather": 0}
_FLOAT_RESULTS = ("Gemm", "MatMul")  # Their integer kernels can give floats, which saves a rounding.
_CLAMPS = ("Relu", "Clip")
_INTEGERS = (*EIGHT_BITS, TensorProto.INT16, TensorProto.UINT16)


class Candidate(NamedTuple):
    retry: Retry
    changes: list[str]  # In words.


class Repairs:
    def __init__(self, plan: Plan, job: Job) -> None:
        self.plan, self.request = plan, job.request
        self.arguments: dict[str, Any] = {}
        self.changes: list[str] = []
        self.withheld: list[str] = []  # What would have been changed, had the caller not passed it.
        self._choose_scales()
        self.job = rewritten_for(self.arguments, plan, job)
        self.ranges = getattr(plan.given_ranges, "data", {})
        self.nodes = list(self.request.wanted_nodes(self.job.model))
        self.readers = dataflow.readers(walk.nodes(self.job.model.graph))
        stored = Pairs(self.job.model.graph).constants
        matrices = {name for name, t in stored.items() if len(t.dims) > 1 and t.data_type in FLOAT_TYPES}
        weighted = (node for node in self.nodes if walk.is_op(node, *_WEIGHT_SLOTS))
        self.layers = {n.output[0]: n for n in weighted if n.input[_WEIGHT_SLOTS[n.op_type]] in matrices}
        self.weight_of = {key: node.input[_WEIGHT_SLOTS[node.op_type]] for key, node in self.layers.items()}
        self.sizes = {key: byte_size(stored[name]) or 1 for key, name in self.weight_of.items()}

    def _choose_scales(self) -> None:
        request = self.request
        is_for_cpu = not request.is_for_another_runtime and request.weight_type == TensorProto.INT8
        is_signed = request.activation_type == TensorProto.INT8
        wishes = (
            (not request.per_channel, "per_channel", True, "per_channel=True"),
            # Without VNNI, the kernels saturate on weights of 8 bits. The eighth gains little beside the activations.
            (is_for_cpu and not request.reduce_range, "reduce_range", True, "reduce_range=True"),
            # With int8, a session leaves many layers unfused, and so slow.
            (is_for_cpu and is_signed, "activation_qType", TensorProto.UINT8, "activation_type=QuantType.QUInt8"),
        )
        for is_wanted, argument, value, words in wishes:
            if is_wanted and words.partition("=")[0] in request.passed:
                self.withheld.append(words)
            elif is_wanted:
                self.arguments[argument] = value
                self.changes.append(words)

    @property
    def may_leave_nodes_float(self) -> bool:
        """Whoever asks for 4 bits or float8 expects a large error, and would lose what was asked for."""
        is_listed = "op_types_to_quantize" in self.request.passed or "nodes_to_quantize" in self.request.passed
        return not is_listed and self.request.weight_type in _INTEGERS and self.request.activation_type in _INTEGERS

    def better_scales(self) -> Candidate:
        return Candidate(Retry(self.arguments), self.changes)

    def only_layers(self, left_out: Collection[str] = ()) -> Candidate:
        """`left_out` has the layers that stay float, the most harmful first."""
        # Upstream gives the rounded form of a shared weight to all of its readers.
        float_weights = {self.weight_of[key] for key in left_out}
        chosen = {key for key, name in self.weight_of.items() if name not in float_weights}
        left_out = list(dict.fromkeys([*left_out, *(key for key in self.layers if key not in chosen)]))
        chosen |= {self._last_tensor(key) for key in chosen if self._rounds_result(self.layers[key])}
        left_float = {key: "" for key in map(self.plan.key, self.nodes) if key not in chosen}
        arguments, changes = dict(self.arguments), [*self.changes, "only the layers with weights quantized"]
        arguments["op_types_to_quantize"] = sorted({n.op_type for n in self.nodes if self.plan.key(n) in chosen})
        if self.plan.mode is Mode.QDQ:
            arguments["extra_options"] = {"OpTypesToExcludeOutputQuantization": _FLOAT_RESULTS, **self.request.extra}
        if left_out:
            names = listing([repr(self.layers[key].name or key) for key in left_out])
            changes.append(f"{len(left_out)} of those {len(self.layers)} left in float ({names})")
        return Candidate(Retry(arguments, left_float, _spare_float_nodes), changes)

    def _rounds_result(self, layer: NodeProto) -> bool:
        excluded = self.request.extra.get("OpTypesToExcludeOutputQuantization", _FLOAT_RESULTS)
        return layer.op_type != "Gather" and (self.plan.mode is not Mode.QDQ or layer.op_type not in excluded)

    def _last_tensor(self, key: str) -> str:
        """A Relu or Clip that alone reads a layer's result becomes a part of the layer."""
        reads = self.readers.get(key, ())
        return str(reads[0].node.output[0]) if len(reads) == 1 and walk.is_op(reads[0].node, *_CLAMPS) else key

    def _levels(self, name: str) -> Levels | None:
        if name not in self.ranges or not is_scalable(*self.ranges[name].range_value):
            return None
        low, high = (float(np.ravel(each)[0]) for each in self.ranges[name].range_value)
        if self.request.extra.get("ActivationSymmetric"):
            low, high = min(low, -high), max(high, -low)
        return Levels(min(low, 0), max(high, 0), self.request.activation_steps or 1)

    def most_harmful(self, noises: Mapping[str, float], budget: float) -> list[str]:
        """The layers to leave in float, so that the noises of all others add up to no more than the budget.

        The budget is spent first on those with the least noise per weight, as they save the most for it.
        """
        left_out = []
        for key in sorted(noises, key=lambda key: noises[key] / self.sizes[key]):
            if noises[key] <= budget:
                budget -= noises[key]
            else:
                left_out.append(key)
        return sorted(left_out, key=noises.__getitem__, reverse=True)

    def roundings(self) -> dict[str, Rounding]:
        per_channel = self.arguments.get("per_channel", self.request.per_channel)
        largest = 64 if self.arguments.get("reduce_range", self.request.reduce_range) else 127
        return {
            key: Rounding(None, None, 127, False)
            if layer.op_type == "Gather"
            else Rounding(
                self._levels(layer.input[0]),
                self._levels(self._last_tensor(key)) if self._rounds_result(layer) else None,
                largest,
                per_channel,
            )
            for key, layer in self.layers.items()
        }


def _spare_float_nodes(model: ModelProto) -> None:
    """Undo the two ways in which a QDQ layer costs the float nodes around it their precision."""
    pairs, nodes = Pairs(model.graph), list(walk.nodes(model.graph))
    layers = [node for node in nodes if any(pairs.weight(name) is not None for name in node.input)]
    layer_inputs, layer_outputs = {node.input[0] for node in layers}, {node.output[0] for node in layers}
    fused_outputs = {node.output[0] for node in layers if node.op_type not in _FLOAT_RESULTS}
    floats = [node for node in nodes if node.output[0] not in layer_outputs]
    # Upstream gives the rounded input of a layer to all of its other readers too, such as a residual Add.
    for node in floats:
        for slot, name in enumerate(node.input):
            if name in layer_inputs and (source := pairs.source(name)) and source not in fused_outputs:
                node.input[slot] = source
    # Between two quantized layers, a session would quantize a float layer's weight itself, with one scale.
    weighted = (node for node in floats if node.op_type in ("Conv", "ConvTranspose", "Gemm"))
    keep_unfused(model.graph, {node.output[0]: 0 for node in weighted if _lies_between(node, pairs)})


def _lies_between(node: NodeProto, pairs: Pairs) -> bool:
    return node.input[0] in pairs.dequantizers and pairs.is_rounded_next(node)
