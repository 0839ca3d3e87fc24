"""The hardware of each profile: the rules that a model must keep there, and how this machine stands in for it."""

from __future__ import annotations

import hashlib
import importlib
import os
import platform
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, listing, one_line
from ortquant_fixes.graph.dataflow import Dataflow
from ortquant_fixes.graph.edit import copy_of, set_nodes
from ortquant_fixes.graph.layers import stored_at
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import current_or_scratch
from ortquant_fixes.measure import htp_limits, rules
from ortquant_fixes.measure.timing import Loaded
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.server import Plugin, Settings
from ortquant_fixes.runtime.sessions import Runner
from ortquant_fixes.storage.loading import load

_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
# With it, x86 kernels take full-range weights as Arm's do, and do not saturate.
_WITHOUT_SATURATION = {"session.x64quantprecision": "1"}


def _unshare_weights(model: ModelProto) -> None:
    """Give each layer its own int8 weight and zero point, as `session.x64quantprecision` fails on shared ones."""
    names = Names.of_values(model.graph)
    for scope in reversed(Dataflow(model).scopes):
        nodes = []
        for node in scope.nodes:
            for slot, value in node.inputs.items():
                source = value.producer
                if (
                    source
                    and source.proto.op_type == "DequantizeLinear"
                    and stored_at(source, 0)
                    and len(value.uses) > 1
                ):
                    nodes.append(twin := copy_of(source.proto))
                    twin.name, twin.output[0] = "", names.fresh(value.name)
                    node.proto.input[slot] = twin.output[0]
            nodes.append(node.proto)
        set_nodes(scope.graph, nodes)
    for scope in Dataflow(model).scopes:
        for node in scope.nodes:
            for slot, value in node.inputs.items():
                if value.tensor is not None and value.tensor.data_type == TensorProto.INT8 and len(value.uses) > 1:
                    scope.graph.initializer.append(value.tensor)
                    node.proto.input[slot] = scope.graph.initializer[-1].name = names.fresh(value.name)


@dataclass(frozen=True)
class Hardware:
    name: str
    is_timed: bool  # Whether timing on this machine means anything.
    rules: tuple[rules.Rule, ...] = ()
    level: Any = sessions.ALL
    can_saturate: bool = False  # Whether some of its processors do so on full-range weights.
    imitates_arm: bool = False

    def open(self, path: Path, label: str, threads: int) -> Runner:
        if not self.imitates_arm:
            return Runner(path, label, Settings(self.level, threads))
        with current_or_scratch() as weights:
            _unshare_weights(model := Loaded.of(path, weights).model)
            return Runner(weights.stage(model), label, Settings(self.level, threads, _WITHOUT_SATURATION))

    def check(self, model: ModelProto, binding: bool) -> list[str]:
        """Return a sentence for each broken rule. `binding` chooses the rules that fail a verdict, or the others."""
        found = ((rule, list(rule.offenders(model))) for rule in self.rules if rule.is_binding == binding)
        return [f"{rule.text}: {listing(offenders, 3)}." for rule, offenders in found if offenders]

    def faults(self, model: ModelProto) -> int:
        """Count the reasons why the model would not run wholly and correctly on this hardware."""
        return len(self.check(model, binding=True))

    def how_judged(self, model: ModelProto) -> str:
        """Return a sentence on what measured the accuracy, for a device that this machine only stands in for."""
        return "" if self.is_timed else "Accuracy is measured on this machine's CPU."


class _Qnn(Hardware):
    """Qualcomm's NPU. Its emulator judges where that is installed, and elsewhere the CPU and the rules do."""

    def _emulates(self, model: ModelProto) -> bool:
        return plugin() is not None and not any(rules.dynamic_inputs(model))

    def open(self, path: Path, label: str, threads: int) -> Runner:
        if plugin():
            with current_or_scratch() as weights:
                emulates = self._emulates(load(path, weights))
            if emulates and (runner := place(path, label, threads).runner):
                return runner
        return super().open(path, label, threads)

    def check(self, model: ModelProto, binding: bool) -> list[str]:
        found = super().check(model, binding)
        if binding and self._emulates(model):
            opens, fault = _placement_of(model)
            if fault and not (opens and found):  # A broken rule says better why the CPU is needed.
                found.append(fault)
        return found

    def faults(self, model: ModelProto) -> int:
        return super().faults(model) + sum(1 for _ in htp_limits.left_to_the_cpu(model))

    def how_judged(self, model: ModelProto) -> str:
        if plugin() is None:
            reason = "; on x86-64 Linux, install ortquant-fixes[qnn] to use it"
        elif not self._emulates(model):
            reason = ", which needs fixed input shapes"
        elif not _placement_of(model)[0]:
            reason = ", where the model does not open"
        else:
            return "Accuracy is measured on QNN's HTP emulator."
        return f"Accuracy is measured on this machine's CPU, and not on QNN's HTP emulator{reason}."


CPU = Hardware("cpu", is_timed=True, can_saturate=True)
ARM = Hardware("arm", _IS_ARM, imitates_arm=not _IS_ARM)
# Unoptimized, a QDQ model rounds exactly where it says, and computes the rest in float.
TENSORRT = Hardware("tensorrt", False, rules.TENSORRT, sessions.NONE)
QNN = _Qnn("qnn", False, rules.QNN, sessions.NONE)


def hardware_named(name: str) -> Hardware:
    known = {each.name: each for each in (CPU, ARM, TENSORRT, QNN)}
    if name not in known:
        raise OrtQuantError(f"There is no profile {name!r}. Choose among {', '.join(known)}.")
    return known[name]


_placements: dict[bytes, tuple[bool, str]] = {}
_ARCHITECTURE = "73"  # That of the Snapdragon 8 Gen 2 and X Elite.
_WITHOUT_CPU = {"session.disable_cpu_ep_fallback": "1"}


class Placement(NamedTuple):
    """The result of opening a model on the emulator."""

    runner: Runner | None  # None if the model does not compile, even with the CPU's help.
    fault: str = ""  # A sentence, unless the whole graph lands on the HTP.


@cache
def plugin() -> Plugin | None:
    """Return QNN's execution provider with the emulator as its backend, or None where that is not installed."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return None
    try:
        package = importlib.import_module("onnxruntime_qnn")
    except ImportError:
        return None
    # By default the CPU converts the inputs and outputs, and then no graph would be wholly on the HTP.
    options = {"htp_arch": _ARCHITECTURE, "offload_graph_io_quantization": "0"}
    return Plugin(package.EP_NAME, package.get_library_path(), options | {"backend_path": package.get_qnn_htp_path()})


def place(path: Path, label: str, threads: int = 1) -> Placement:
    """Open the model wholly on the HTP, or else with the CPU's help. The emulator must be installed."""
    label = f"{label} on the HTP emulator"
    try:
        return Placement(Runner(path, label, Settings(sessions.ALL, threads, _WITHOUT_CPU, plugin=plugin())))
    except OrtQuantError:
        pass
    try:
        runner = Runner(path, label, Settings(sessions.ALL, threads, plugin=plugin()))
    except OrtQuantError as error:
        return Placement(None, f"The model does not open on the HTP emulator: {one_line(error.__cause__ or error)}")
    return Placement(runner, "QNN's HTP emulator leaves a part of the graph to the CPU.")


def _placement_of(model: ModelProto) -> tuple[bool, str]:
    """Return whether the model opens on the emulator, and its fault there. Compiling is slow, so that is remembered."""
    with current_or_scratch() as weights:
        path = weights.stage(model)
        key = hashlib.sha256(os.fsencode(path.parent) + path.read_bytes()).digest()
        if key not in _placements:
            runner, fault = place(path, "the model")
            _placements[key] = runner is not None, fault
            del runner
    return _placements[key]
