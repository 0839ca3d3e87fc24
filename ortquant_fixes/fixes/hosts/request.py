"""What the user asked a quantizer for, in one form for all entry points."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto

from ortquant_fixes.fixes import seams
from ortquant_fixes.graph import walk


class Mode(Enum):
    QDQ = auto()
    OPERATORS = auto()  # Static, in the QOperator format.
    DYNAMIC = auto()
    CALIBRATION = auto()  # A calibrator that a client builds, which knows only the operator types.


# The operators that upstream quantizes only where their input is quantized already.
_FOLLOWERS = (
    "Relu",
    "Clip",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Slice",
    "Resize",
    "MaxPool",
    "Where",
)
_MORE_FOLLOWERS = {
    Mode.QDQ: ("AveragePool", "TopK", "GatherElements"),
    Mode.OPERATORS: ("Pad", "ArgMax", "GlobalAveragePool"),
}
_FOR_OTHER_RUNTIMES = ("DedicatedQDQPair", "AddQDQPairToWeight", "QDQKeepRemovableActivations")


def static_op_types() -> set[str]:
    registry = seams.upstream("quantization.registry")
    return {*registry.QLinearOpsRegistry, *getattr(registry, "QDQRegistry", ())}


def dynamic_op_types() -> set[str]:
    return set(seams.upstream("quantization.registry").IntegerOpsRegistry)


def mode_of(quantization_mode: Any) -> Mode:
    """Return the mode that a quantizer's `mode` attribute stands for. QDQQuantizer has none."""
    if quantization_mode is None:
        return Mode.QDQ
    return Mode.DYNAMIC if quantization_mode.name == "IntegerOps" else Mode.OPERATORS


def _is_empty(value: Any) -> bool:
    """Return whether a value is an empty collection. A CalibrationDataReader would raise if asked for its length."""
    return type(value) in (list, tuple, set, frozenset, dict) and not value


class NameList:
    """A list argument. Upstream only asks `in` of it, so it may be any container, such as a matcher of patterns."""

    def __init__(self, given: Any) -> None:
        self.given = () if given is None else given
        is_plain = type(self.given) in (list, tuple, set, frozenset)
        self._lookup = set(self.given) if is_plain else self.given
        # What is spelt out, and so can be misspelt.
        self.spelt: list[Any] = [self.given] if isinstance(self.given, str) else list(self.given) if is_plain else []
        self.added: dict[str, None] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.added or name in self._lookup

    def __bool__(self) -> bool:
        return bool(self.given)


@dataclass
class Request:
    mode: Mode
    op_types: NameList
    included: NameList = field(default_factory=lambda: NameList(None))
    excluded: NameList = field(default_factory=lambda: NameList(None))
    extra: dict[str, Any] = field(default_factory=dict)
    per_channel: bool = False
    reduce_range: bool = False
    weight_type: int = TensorProto.UINT8
    activation_type: int = TensorProto.UINT8
    # Made to quantize_static or quantize_dynamic, and not by a client that builds the quantizer itself.
    is_whole_job: bool = False
    passed: Collection[str] = ()  # The arguments of such a job that the caller has not left to their defaults.
    providers: Sequence[Any] = ()
    added_options: dict[str, Any] = field(default_factory=dict)  # What a fix has added to `extra`.

    @classmethod
    def of(cls, mode: Mode, arguments: Mapping[str, Any]) -> Request:
        """Return the request in the arguments of an entry point or a constructor, or in a quantizer's attributes."""

        def element_type(role: str) -> Any:
            given = arguments.get(f"{role}_type", arguments.get(f"{role}_qType", TensorProto.UINT8))
            return getattr(given, "tensor_type", given)

        lists = (NameList(arguments[key]) for key in ("op_types_to_quantize", "nodes_to_quantize", "nodes_to_exclude"))
        switches = bool(arguments["per_channel"]), bool(arguments["reduce_range"])
        types = element_type("weight"), element_type("activation")
        return cls(mode, next(lists), next(lists), next(lists), arguments["extra_options"] or {}, *switches, *types)

    @classmethod
    def of_entry_point(cls, arguments: Mapping[str, Any], passed: Collection[str]) -> Request:
        if "quant_format" not in arguments:
            mode, default = Mode.DYNAMIC, dynamic_op_types()
        else:
            is_operators = arguments["quant_format"] is seams.upstream().QuantFormat.QOperator
            mode, default = Mode.OPERATORS if is_operators else Mode.QDQ, static_op_types()
        request = cls.of(mode, {**arguments, "op_types_to_quantize": arguments["op_types_to_quantize"] or default})
        request.is_whole_job, request.providers = True, arguments.get("calibration_providers") or ()
        request.passed = {name for name in passed if arguments[name] is not None and not _is_empty(arguments[name])}
        return request

    @property
    def weights_differ(self) -> bool:
        """Whether weights are to get another type, or more scales, than activations."""
        return self.per_channel or self.weight_type != self.activation_type

    @property
    def enters_subgraphs(self) -> bool:
        return bool(self.extra.get("EnableSubgraph"))

    @property
    def is_for_another_runtime(self) -> bool:
        """Whether the call looks like one for TensorRT, QNN or the like, which the CPU's faults do not concern."""
        providers = {each if isinstance(each, str) else each[0] for each in self.providers} - {"CPUExecutionProvider"}
        # Of upstream's configs, only `get_qnn_qdq_config` sets both. `get_qdq_config` serves the CPU too.
        is_qnn_config = self.extra.keys() >= {"TensorQuantOverrides", "DedicatedQDQPair"}
        # TensorRT takes only symmetric activations and float biases. The CPU's kernels need an int32 bias.
        is_for_tensorrt = self.extra.get("ActivationSymmetric") and not self.extra.get("QuantizeBias", True)
        has_marks = is_qnn_config or is_for_tensorrt or any(map(self.extra.get, _FOR_OTHER_RUNTIMES))
        return self.mode is Mode.QDQ and bool(has_marks or providers)

    @property
    def activation_steps(self) -> int | None:
        """The number of steps in the range of a statically quantized activation, or None for a float8 type."""
        bits = re.fullmatch(r"U?INT(\d+)", TensorProto.DataType.Name(self.activation_type))
        return 2 ** int(bits[1]) - 1 if bits and self.mode is not Mode.DYNAMIC else None

    @property
    def writes_contrib_operators(self) -> bool:
        """Whether QDQ nodes below opset 21 are those of com.microsoft, which alone take 4 and 16 bits there."""
        entries = [entry for each in (self.extra.get("TensorQuantOverrides") or {}).values() for entry in each]
        entries += [entry["convert"] for entry in entries if "convert" in entry]
        types = {
            self.weight_type,
            self.activation_type,
            *(e["quant_type"].tensor_type for e in entries if "quant_type" in e),
        }
        eight_bits = {TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E4M3FN}
        return bool(self.extra.get("UseQDQContribOps")) or not types <= eight_bits

    def only_follows(self, node: NodeProto) -> bool:
        """Return whether the node is quantized only when the node before it is, and so gains nothing on its own."""
        return node.op_type in _FOLLOWERS or node.op_type in _MORE_FOLLOWERS.get(self.mode, ())

    def add_option(self, name: str, value: Any) -> None:
        self.added_options[name] = value
        self.extra = self.extra | self.added_options  # The old table is the caller's.

    def changed_arguments(self) -> dict[str, Any]:
        """Return the arguments to which `alias` or `add_option` has added something."""
        lists = {"nodes_to_quantize": self.included, "nodes_to_exclude": self.excluded}
        changed = {key: [*names.spelt, *names.added] for key, names in lists.items() if names.added and names.spelt}
        return {**changed, "extra_options": self.extra} if self.added_options else changed

    def lists(self, name: str) -> bool:
        return name in self.included or name in self.excluded

    def alias(self, name: str, others: Sequence[str]) -> None:
        """Wherever the user listed `name`, list the others too."""
        for names in (self.included, self.excluded):
            if name in names:
                names.added.update(dict.fromkeys(others))

    def covers_type(self, op_type: str) -> bool:
        """Return whether nodes of this type may be quantized. Dynamic quantization turns a Gemm into a MatMul."""
        return op_type in self.op_types or (
            op_type == "Gemm" and self.mode is Mode.DYNAMIC and "MatMul" in self.op_types
        )

    def wants(self, node: NodeProto) -> bool:
        """Return whether upstream would take up the node. Upstream is not asked, as a subclass would see the call."""
        if not self.covers_type(node.op_type) or node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            return False
        names = [node.name]
        if node.op_type == "Gemm" and self.mode is Mode.DYNAMIC:
            names.append(f"{node.name}_MatMul")
        is_included = not self.included or any(name in self.included for name in names)
        return is_included and not (self.excluded and any(name in self.excluded for name in names))

    def wanted_nodes(self, model: ModelProto) -> Iterator[NodeProto]:
        nodes: Iterable[NodeProto] = model.graph.node
        if self.enters_subgraphs and self.mode is Mode.QDQ:
            nodes = (node for scope in (model.graph, *walk.branches(model.graph)) for node in scope.node)
        elif self.enters_subgraphs:
            nodes = walk.nodes(model.graph)
        return filter(self.wants, nodes)
