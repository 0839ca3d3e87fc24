"""Where a model is to run: its rules there, and how to measure it here. docs/profiles.md has the sources."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, listing
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import INTEGER, constants
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.graph.weights import to_array
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.running import Runner, settings

_QDQ = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class Rule:
    text: str
    offenders: Callable[[ModelProto], Iterator[str]]
    is_binding: bool = True  # False where it depends on the release, or is mended after quantization.


@dataclass(frozen=True)
class Hardware:
    name: str
    is_timed: bool  # Whether timing on this machine means anything.
    rules: tuple[Rule, ...] = ()
    level: Any = sessions.ALL
    config: Mapping[str, str] = field(default_factory=dict)

    def open(self, path: Path, label: str, threads: int) -> Runner:
        return Runner(path, label, settings(self.level, threads, self.config))

    def check(self, model: ModelProto, binding: bool) -> list[str]:
        """Each rule of that sort that the model breaks, and where."""
        found = ((rule, list(rule.offenders(model))) for rule in self.rules if rule.is_binding == binding)
        return [f"{rule.text}: {listing(offenders, 3)}." for rule, offenders in found if offenders]


def _nodes_where(breaks: Callable[[NodeProto], bool]) -> Callable[[ModelProto], Iterator[str]]:
    return lambda model: (walk.describe(node) for node in walk.nodes(model.graph) if breaks(node))


def _conversions(model: ModelProto) -> Iterator[tuple[NodeProto, int | None, TensorProto | None]]:
    """Each QuantizeLinear and DequantizeLinear, with its integer type and its zero point where they are known."""
    known = {name: tensor for graph in walk.graphs(model.graph) for name, tensor in constants(graph).items()}
    for node in walk.nodes(model.graph):
        if node.op_type in _QDQ:
            zero_point = known.get(walk.operand(node, 2))
            if zero_point is not None:
                yield node, zero_point.data_type, zero_point
            elif node.op_type == "DequantizeLinear":
                yield node, known[node.input[0]].data_type if node.input[0] in known else None, None
            elif not walk.operand(node, 2):
                yield node, walk.attribute(node, "output_dtype", 0) or TensorProto.UINT8, None


def _types_where(breaks: Callable[[str], bool]) -> Callable[[ModelProto], Iterator[str]]:
    def offenders(model: ModelProto) -> Iterator[str]:
        for node, element_type, _ in _conversions(model):
            if element_type and breaks(name := TensorProto.DataType.Name(element_type).lower()):
                yield f"{walk.describe(node)} ({name})"

    return offenders


def _asymmetric(model: ModelProto) -> Iterator[str]:
    for node, _, zero_point in _conversions(model):
        if zero_point is not None and to_array(zero_point).astype(float).any():
            yield walk.describe(node)


def _dynamic_inputs(model: ModelProto) -> Iterator[str]:
    for value in model.graph.input:
        dims = dims_of(value.type)
        if dims is None or not all(isinstance(size, int) and size >= 0 for size in dims):
            yield f"input {value.name!r}"


def _computes_in_integers(node: NodeProto) -> bool:
    return node.op_type in INTEGER or node.op_type.startswith(("QLinear", "DynamicQuantize"))


_TENSORRT = (
    Rule("TensorRT needs symmetric quantization, with every zero point 0", _asymmetric),
    Rule("TensorRT needs float biases, not int32 ones", _types_where(lambda name: name == "int32")),
    Rule(
        "TensorRT quantizes to int8, not to unsigned or 16-bit integers",
        _types_where(lambda name: name.startswith("uint") or name == "int16"),
    ),
    Rule("TensorRT has no dynamic or integer operators, only the QDQ format", _nodes_where(_computes_in_integers)),
    Rule("TensorRT lacks onnxruntime's contrib operators", _nodes_where(lambda node: node.domain == "com.microsoft")),
)
_QNN = (
    Rule("QNN needs the QDQ format, not dynamic or integer operators", _nodes_where(_computes_in_integers)),
    Rule("QNN has no loops", _nodes_where(lambda node: walk.is_op(node, "Loop", "Scan"))),
    Rule("QNN has If only from onnxruntime-qnn 2.5 on", _nodes_where(lambda node: walk.is_op(node, "If")), False),
    Rule(
        "QNN needs fixed shapes; set them with `python -m onnxruntime.tools.make_dynamic_shape_fixed`",
        _dynamic_inputs,
        is_binding=False,
    ),
)
CPU = Hardware("cpu", is_timed=True)
# The option keeps an x86 kernel from saturating on weights that Arm's kernels take.
ARM = Hardware("arm", platform.machine().lower() in ("arm64", "aarch64"), config={"session.x64quantprecision": "1"})
# Unoptimized, a QDQ model rounds exactly where it says, and computes the rest in float.
TENSORRT = Hardware("tensorrt", False, _TENSORRT, sessions.NONE)
QNN = Hardware("qnn", False, _QNN, sessions.NONE)


def hardware_named(name: str) -> Hardware:
    known = {each.name: each for each in (CPU, ARM, TENSORRT, QNN)}
    if name not in known:
        raise OrtQuantError(f"There is no profile {name!r}. Choose among {', '.join(known)}.")
    return known[name]
