"""Rewrite a model, before calibration, into an equivalent one that upstream's quantizer handles.

`quantize_static` and `quantize_dynamic` do this once. A client that builds a calibrator and a quantizer itself gets
the same steps in both constructors, which therefore agree on every name.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

from onnx import ModelProto, NodeProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.files.opening import annotated, mark_as_reloaded
from ortquant_fixes.fixes.job import JOB
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.loading import load
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.patching.fix import Patch, Stage
from ortquant_fixes.patching.selection import steps

# Set while a quantizer works: those that it builds for subgraphs meet a model that is already taken care of.
PLAN_IN_FORCE: ContextVar[Any] = ContextVar("ortquant_fixes.plan", default=None)


class Mode(Enum):
    QDQ = auto()
    OPERATORS = auto()
    DYNAMIC = auto()
    CALIBRATION = auto()


def static_op_types() -> set[str]:
    registry = probing.upstream("quantization.registry")
    return {*registry.QLinearOpsRegistry, *getattr(registry, "QDQRegistry", ())}


@dataclass
class Request:
    """What the user asked for, in one form for all entry points."""

    mode: Mode
    named_op_types: Sequence[str]  # Empty for upstream's default.
    included: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    per_channel: bool = False
    weights_differ: bool = False  # Whether weights are to be quantized differently from activations.

    def __post_init__(self) -> None:
        dynamic = probing.upstream("quantization.registry").IntegerOpsRegistry
        self.op_types = set(self.named_op_types or (dynamic if self.mode is Mode.DYNAMIC else static_op_types()))
        self._included, self._excluded = set(self.included), set(self.excluded)

    @classmethod
    def of(cls, mode: Mode, arguments: dict[str, Any]) -> Request:
        def names(key: str) -> list[str]:
            given = arguments.get(key) or []
            return [given] if isinstance(given, str) else list(given)

        weight, activation = (
            getattr(kind := arguments.get(f"{role}_type", arguments.get(f"{role}_qType")), "tensor_type", kind)
            for role in ("weight", "activation")
        )
        per_channel = bool(arguments["per_channel"])
        differ = per_channel or bool(arguments["reduce_range"]) or weight != activation
        listed = names("nodes_to_quantize"), names("nodes_to_exclude")
        return cls(mode, names("op_types_to_quantize"), *listed, arguments["extra_options"], per_channel, differ)

    @classmethod
    def of_entry_point(cls, arguments: dict[str, Any]) -> Request:
        form = arguments.get("quant_format")
        operators = form is probing.upstream().QuantFormat.QOperator
        return cls.of(Mode.DYNAMIC if form is None else Mode.OPERATORS if operators else Mode.QDQ, arguments)

    def node_lists(self) -> dict[str, list[str]]:
        return {"nodes_to_quantize": self.included, "nodes_to_exclude": self.excluded}

    def lists(self, name: str) -> bool:
        return name in self._included or name in self._excluded

    def alias(self, name: str, others: Iterable[str]) -> None:
        """Wherever the user listed `name`, list the others too."""
        for listed, lookup in ((self.included, self._included), (self.excluded, self._excluded)):
            for other in others if name in lookup else ():
                if other not in lookup:
                    listed.append(other)
                    lookup.add(other)

    def covers_type(self, op_type: str) -> bool:
        return op_type in self.op_types or (
            op_type == "Gemm" and self.mode is Mode.DYNAMIC and "MatMul" in self.op_types
        )

    def wanted_nodes(self, model: ModelProto) -> Iterator[NodeProto]:
        nested = self.extra.get("EnableSubgraph") and self.mode is not Mode.QDQ
        for node in walk.nodes(model.graph) if nested else model.graph.node:
            names = (
                {node.name, f"{node.name}_MatMul"}
                if node.op_type == "Gemm" and self.mode is Mode.DYNAMIC
                else {node.name}
            )
            included = not self._included or names & self._included
            if self.covers_type(node.op_type) and included and not names & self._excluded:
                yield node


def prepare(model: ModelProto, request: Request) -> ModelProto:
    """Take an `annotated` model, which may be edited, and return one."""
    for step in steps(PREPARE):
        if step(model, request):
            model = annotated(model)
    return model


def _prepared_copy(model: ModelProto, request: Request) -> ModelProto:
    with scratch() as weights:
        light = weights.set_aside(load(model, weights))
        if not probing.upstream("quantization.quant_utils").model_has_infer_metadata(model):
            mark_as_reloaded(light := annotated(light))
        result = prepare(light, request)
        weights.bring_all_in(result)
    return result


def _construct(parameters: str, proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> None:
    if PLAN_IN_FORCE.get() is not None:
        proceed(quantizer, *args, **kwargs)
        return
    names = [*parameters.split(), "extra_options"]
    arguments = {"extra_options": None, **dict(zip(names, args, strict=False)), **kwargs}
    if JOB.get() is None and arguments.keys() >= set(names):
        arguments["extra_options"] = copy.deepcopy(arguments["extra_options"] or {})
        integer = getattr(arguments.get("mode"), "name", None) == "IntegerOps"
        mode = Mode.QDQ if "mode" not in arguments else Mode.DYNAMIC if integer else Mode.OPERATORS
        request = Request.of(mode, arguments)
        arguments["model"] = _prepared_copy(arguments["model"], request)
        arguments.update(request.node_lists())
        ranges = arguments["tensors_range"] = copy.copy(arguments["tensors_range"])
        if hasattr(ranges, "data"):  # Upstream overwrites entries.
            ranges.data = dict(ranges.data)
    proceed(quantizer, **arguments)


def _construct_calibrator(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> None:
    proceed(calibrator, *args, **kwargs)
    if JOB.get() is None:
        request = Request(Mode.CALIBRATION, calibrator.op_types_to_calibrate or ())
        calibrator.model = _prepared_copy(calibrator.model, request)


_SETTINGS = "weight_qType activation_qType tensors_range nodes_to_quantize nodes_to_exclude op_types_to_quantize"
_QDQ, _OPERATORS = (f"model per_channel reduce_range {own}{_SETTINGS}" for own in ("", "mode static "))
CONSTRUCTORS = (
    Patch(seams.qdq("__init__", _QDQ), partial(_construct, _QDQ), QUANTIZER_RELEASES),
    Patch(seams.operators("__init__", _OPERATORS), partial(_construct, _OPERATORS), QUANTIZER_RELEASES),
)
# Steps are `(model, request) -> whether they edited the model`.
PREPARE = Stage(*CONSTRUCTORS, Patch(seams.CALIBRATOR_INIT, _construct_calibrator, QUANTIZER_RELEASES))
