"""The program of the worker process: it opens onnxruntime sessions and runs them when it is asked to.

It imports nothing but onnxruntime, so that it starts quickly. worker.py is the other end.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import onnxruntime

READY = b"ortquant-fixes worker\n"
EXIT_IDLE, EXIT_TIME, EXIT_MEMORY = 100, 101, 102
_IDLE_SECONDS, _WATCH_SECONDS = 10, 0.05
_FATAL_ONLY, _BFLOAT16 = 4, 16
_OUTPUT_SHARE = 1 / 16


class Plugin(NamedTuple):
    """An execution provider that onnxruntime loads from a library."""

    name: str
    library: str
    options: Mapping[str, str]


@dataclass(frozen=True)
class Settings:
    """The options of a session, in a form that can be sent to another process."""

    level: int
    threads: int = 1  # With 0, onnxruntime chooses their number.
    config: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)  # Further attributes of SessionOptions.
    libraries: Sequence[str] = ()  # Of custom operators.
    plugin: Plugin | None = None  # Without one, the session runs on the CPU.

    def session_options(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(self.level)
        options.intra_op_num_threads = self.threads
        options.log_severity_level = _FATAL_ONLY  # A failure also raises, and we report that in our own words.
        for key, value in self.config.items():
            options.add_session_config_entry(key, value)
        for name, value in self.attributes.items():
            setattr(options, name, value)
        for library in self.libraries:
            options.register_custom_ops_library(library)
        return options


class Limits(NamedTuple):
    """The CPU time and the added memory past which a run is ended. Memory is watched only on Linux.

    The outputs, which the caller's process would have to hold, may take only a part of that memory.
    """

    seconds: float
    memory: int


class Output(NamedTuple):
    name: str
    type: str
    shape: list[Any]


def _add_plugin(options: Any, plugin: Plugin) -> None:
    if all(device.ep_name != plugin.name for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(plugin.name, plugin.library)
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.name]
    options.add_provider_for_devices(devices, dict(plugin.options))


def _runnable(feed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the feed with each bfloat16 array in an OrtValue, which is the only form in which a session takes it."""
    arrays = {name: value for name, value in feed.items() if str(getattr(value, "dtype", "")) == "bfloat16"}
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type if arrays else None
    return {**feed, **{name: wrap(value.view("u2"), _BFLOAT16) for name, value in arrays.items() if wrap}}


class Sessions:
    """The open sessions, by a number that the caller chooses."""

    def __init__(self) -> None:
        self.opened: dict[int, Any] = {}

    def open(self, number: int, model: str | bytes, settings: Settings) -> list[Output]:
        options = settings.session_options()
        if settings.plugin:
            _add_plugin(options, settings.plugin)
        providers = None if settings.plugin else ["CPUExecutionProvider"]
        strict = {"enable_fallback": 0} if settings.plugin else {}  # Or a failure is retried on the CPU, in silence.
        self.opened[number] = onnxruntime.InferenceSession(model, options, providers=providers, **strict)
        return [Output(each.name, each.type, each.shape) for each in self.opened[number].get_outputs()]

    def run(self, number: int, names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
        return list(self.opened[number].run(names, _runnable(feed)))

    def time(self, number: int, feed: Mapping[str, Any]) -> float:
        """Return the seconds of one run: CPU time if it has one thread and that clock is fine, else wall time."""
        session = self.opened[number]
        is_fine = time.thread_time_ns() < time.thread_time_ns() < time.thread_time_ns()
        is_one_thread = session.get_session_options().intra_op_num_threads == 1
        clock = time.thread_time if is_fine and is_one_thread else time.perf_counter
        feed, start = _runnable(feed), clock()
        session.run(None, feed)
        return clock() - start

    def close(self, number: int) -> None:
        self.opened.pop(number, None)


def send(stream: IO[bytes], message: object) -> None:
    """Write one message. Arrays go out from their own memory, without a copy."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, 5, buffer_callback=buffers.append)
    pickle.dump((pickled, [buffer.raw().nbytes for buffer in buffers]), stream)
    stream.writelines(buffer.raw() for buffer in buffers)
    stream.flush()


def receive(stream: Any) -> Any:
    """Read one message, or raise EOFError if the other process has ended."""
    pickled, sizes = pickle.load(stream)
    buffers = [bytearray(size) for size in sizes]
    if any(stream.readinto(buffer) < len(buffer) for buffer in buffers):
        raise EOFError
    return pickle.loads(pickled, buffers=buffers)


def _resident_bytes() -> int:
    if sys.platform != "linux":
        return 0
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if statm.exists() else 0


class _Watchdog(threading.Thread):
    """Ends the process when its parent has gone, when it has long been idle, or when a run passes its limits."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.parent = os.getppid()
        self.idle_since: float | None = time.monotonic()
        self.ceiling: Limits | None = None

    def run(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            idle_since, ceiling = self.idle_since, self.ceiling
            if os.getppid() != self.parent or (idle_since and time.monotonic() > idle_since + _IDLE_SECONDS):
                os._exit(EXIT_IDLE)
            if ceiling and time.process_time() > ceiling.seconds:
                os._exit(EXIT_TIME)
            if ceiling and _resident_bytes() > ceiling.memory:
                os._exit(EXIT_MEMORY)


def _prepare_to_crash() -> None:
    """Write no core file, which would hold the user's samples, and be the first to go when memory runs out."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _answer(sessions: Sessions, watchdog: _Watchdog, requests: IO[bytes], answers: IO[bytes]) -> None:
    method, arguments, limits = receive(requests)
    watchdog.idle_since = None
    if limits:
        watchdog.ceiling = Limits(time.process_time() + limits.seconds, _resident_bytes() + limits.memory)
    try:
        result = getattr(sessions, method)(*arguments)
        if limits and sum(getattr(each, "nbytes", 0) for each in result) > limits.memory * _OUTPUT_SHARE:
            raise MemoryError("its outputs are too large.")
        send(answers, result)
    except Exception as error:  # onnxruntime's errors share no base class.
        send(answers, error)
    watchdog.ceiling, watchdog.idle_since = None, None if sessions.opened else time.monotonic()


def serve() -> None:
    """Answer requests from standard input until it is closed."""
    _prepare_to_crash()
    onnxruntime.disable_telemetry_events()  # The caller may have made this call, which a new process does not inherit.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the answers.
    answers.write(READY)
    answers.flush()
    sessions, watchdog = Sessions(), _Watchdog()
    watchdog.start()
    with suppress(EOFError):
        while True:
            _answer(sessions, watchdog, sys.stdin.buffer, answers)
    os._exit(EXIT_IDLE)
