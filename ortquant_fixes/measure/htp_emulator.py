"""Open a model on the emulator of Qualcomm's HTP, which the package onnxruntime-qnn has for x86-64 Linux."""

from __future__ import annotations

import importlib
import platform
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.server import Plugin, Settings
from ortquant_fixes.runtime.sessions import Runner

DOES_NOT_OPEN = "The model does not open on the HTP emulator"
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
        return Placement(None, f"{DOES_NOT_OPEN}: {one_line(error.__cause__ or error)}")
    return Placement(runner, "QNN's HTP emulator leaves a part of the graph to the CPU.")
