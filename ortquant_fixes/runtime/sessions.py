"""The sessions that this package opens, and the custom operator libraries that they load."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, NodeProto

from ortquant_fixes.errors import MissingFileError, OrtQuantError, explained, one_line
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_nodes
from ortquant_fixes.runtime import server, worker
from ortquant_fixes.runtime.server import Limits, Settings

Feed = Mapping[str, Any]
_LEVELS = onnxruntime.GraphOptimizationLevel
NONE, BASIC, EXTENDED, ALL = map(
    int, (_LEVELS.ORT_DISABLE_ALL, _LEVELS.ORT_ENABLE_BASIC, _LEVELS.ORT_ENABLE_EXTENDED, _LEVELS.ORT_ENABLE_ALL)
)
UNKNOWN_OPERATOR = "is not a registered"
_libraries: dict[str, None] = {}  # Used as a set that keeps its order.
_numbers = count()


def register_custom_ops_library(path: str | os.PathLike[str]) -> None:
    """Load a library of custom operators in every session that preprocessing and calibration open."""
    library = os.path.abspath(path)
    if not os.path.isfile(library):
        raise MissingFileError(f"The custom operator library '{library}' does not exist. Check the path.")
    try:
        onnxruntime.SessionOptions().register_custom_ops_library(library)
    except Exception as error:  # onnxruntime's errors share no base class.
        raise OrtQuantError(f"'{library}' does not load as a custom operator library: {one_line(error)}") from error
    _libraries[library] = None


def registered_libraries() -> list[str]:
    return list(_libraries)


def open_in_process(
    model: Path | str, options: Any, providers: Sequence[Any] | None = ("CPUExecutionProvider",)
) -> Any:
    """Return an ordinary InferenceSession, for work that upstream does in the caller's process too."""
    return onnxruntime.InferenceSession(os.fspath(model), options, providers=providers and list(providers))


def load_libraries(options: Any) -> bool:
    """Add the registered libraries to a SessionOptions, and return whether there are any."""
    for library in registered_libraries():
        options.register_custom_ops_library(library)
    return bool(registered_libraries())


def for_few_runs(level: int) -> Settings:
    """Return the settings for a session that runs a few samples on all cores, with other work between them."""
    return Settings(level, 0, {"session.intra_op.allow_spinning": "0"}, {"enable_mem_pattern": False})


def for_loading(level: int, threads: int = 1) -> Settings:
    """Return the settings for a session that never runs. It packs no weights and plans no memory, which are slow."""
    unplanned = {"enable_mem_pattern": False, "enable_mem_reuse": False}
    return Settings(level, threads, {"session.disable_prepacking": "1"}, unplanned)


class Session:
    """A session in the worker process. It raises onnxruntime's own errors, or a WorkerError if onnxruntime crashes.

    It lives in this process instead where no worker can be started, and for a model with custom operators, as those
    may call back into the program.
    """

    def __init__(self, model: Path | bytes, settings: Settings) -> None:
        self.settings, self._number = settings, next(_numbers)
        self._model = model if isinstance(model, bytes) else os.path.abspath(model)
        self._worker: worker.Worker | None = None
        self._local = server.Sessions()
        self._open()

    def _open(self) -> None:
        self._worker = worker.ready()
        if self._worker:
            try:
                self.outputs: list[server.Output] = self._worker.call("open", self._number, self._model, self.settings)
                weakref.finalize(self, self._worker.close, self._number).atexit = False
                return
            except worker.WorkerError as error:
                if error.was_idle:  # It ended by itself just as it was asked.
                    return self._open()
                raise
            except Exception as error:
                if not (_libraries and UNKNOWN_OPERATOR in str(error)):
                    raise
        self._worker, with_libraries = None, replace(self.settings, libraries=registered_libraries())
        self.outputs = self._local.open(self._number, self._model, with_libraries)

    def _call(self, method: str, *arguments: Any, limits: Limits | None = None) -> Any:
        if self._worker and not self._worker.is_alive:  # A crash has ended it.
            self._open()
        if self._worker:
            return self._worker.call(method, self._number, *arguments, limits=limits)
        if limits:
            raise OrtQuantError("A run with limits needs a worker process.")
        return getattr(self._local, method)(self._number, *arguments)

    def run(self, names: Sequence[str], feed: Feed, limits: Limits | None = None) -> list[Any]:
        """Return the named outputs. A run with `limits` is refused by a session that lives in this process."""
        values = self._call("run", names, dict(feed), limits=limits)
        # In some releases an output that only passes an input on shares its memory, without keeping it alive.
        given = {value.ctypes.data for value in feed.values() if not self._worker and isinstance(value, np.ndarray)}
        return [v.copy() if given and isinstance(v, np.ndarray) and v.ctypes.data in given else v for v in values]

    def seconds(self, feed: Feed) -> float:
        """Return how long one run takes, without the time to send the feed and the outputs."""
        return float(self._call("time", dict(feed)))


def load_error(model: Path | bytes, level: int = NONE) -> Exception | None:
    """Return why a session at this optimization level does not load the model, or None if it does."""
    try:
        Session(model, for_loading(level))
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class.
        return error
    return None


def unregistered_node(model: ModelProto, error: BaseException) -> NodeProto | None:
    """Return the node that `error` is about, if it says that onnxruntime does not know an operator."""
    nodes = (*walk.nodes(model.graph), *called_nodes(model))
    return next((node for node in nodes if f"{node.domain}:{node.op_type}(-1) is not a reg" in str(error)), None)


def library_advice(node: NodeProto) -> str:
    return (
        f"onnxruntime does not know the operator {node.op_type!r} of domain {node.domain!r} ({walk.describe(node)}). "
        "Name its library with --custom-ops-library PATH or ortquant_fixes.register_custom_ops_library(path)."
    )


@contextmanager
def explaining_load_errors(label: str, model: ModelProto | None = None) -> Iterator[None]:
    """Reword an error from opening a session. With the `model`, it can name a node whose operator is unknown."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors share no base class.
        if node := model and unregistered_node(model, error):
            reason = library_advice(node)
        else:
            advice = " Name its library with --custom-ops-library." if UNKNOWN_OPERATOR in str(error) else ""
            reason = one_line(error) + advice
        raise explained(error, f"onnxruntime cannot load {label}: {reason}") from error


class RunError(OrtQuantError):
    """A model failed on a sample."""

    label: str  # The model's.


class Runner:
    """A session whose errors name the model by `label`. By default it is optimized, and has one thread."""

    def __init__(
        self,
        path: Path,
        label: str,
        settings: Settings | None = None,
        model: ModelProto | None = None,
    ) -> None:
        self.label = label
        with explaining_load_errors(label, model):
            self.session = Session(path, settings or Settings(ALL))
        self.names = [output.name for output in self.session.outputs]

    def run(
        self, feed: Feed, names: Sequence[str] | None = None, source: str = "A sample", limits: Limits | None = None
    ) -> dict[str, Any]:
        """Return the outputs in `names`, or all of them. `source` names the feed in messages."""
        names = self.names if names is None else list(names)
        try:
            values = self.session.run(names, feed, limits)
        except Exception as error:
            failure = RunError(f"{source} makes {self.label} fail: {one_line(error)} Check the data.")
            failure.label = self.label
            raise failure from error
        return dict(zip(names, values, strict=False))  # Without names, onnxruntime gives all.
