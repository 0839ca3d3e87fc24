"""Open a session, run it, and explain a failure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError, explained, one_line
from ortquant_fixes.runtime import sessions

Feed = Mapping[str, Any]


def settings(level: Any = sessions.ALL, threads: int = 1, config: Mapping[str, str] = {}) -> Any:
    """Session options. With 0 threads, onnxruntime chooses their number."""
    result = sessions.options(level)
    result.intra_op_num_threads = threads
    for key, value in config.items():
        result.add_session_config_entry(key, value)
    return result


@contextmanager
def explaining_load_errors(label: str, model: ModelProto | None = None) -> Iterator[None]:
    """Around the opening of a session. With the `model`, the message can name a node whose operator is unknown."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors share no base class.
        if node := model and sessions.unregistered_node(model, error):
            reason = sessions.library_advice(node)
        else:
            advice = " Name its library with --custom-ops-library." if "is not a registered" in str(error) else ""
            reason = one_line(error) + advice
        raise explained(error, f"onnxruntime cannot load {label}: {reason}") from error


def _detached(values: Sequence[Any], feed: Feed) -> list[Any]:
    """In some releases an output that only passes an input on shares its memory, without keeping it alive."""
    given = {value.ctypes.data for value in feed.values() if isinstance(value, np.ndarray)}
    return [each.copy() if isinstance(each, np.ndarray) and each.ctypes.data in given else each for each in values]


class RunError(OrtQuantError):
    """A model failed on a sample."""

    label: str  # The model's.


class Runner:
    """A session on the CPU: by default an optimized one, on one thread. `label` names the model in messages."""

    def __init__(self, path: Path, label: str, options: Any = None, model: ModelProto | None = None) -> None:
        self.label = label
        with explaining_load_errors(label, model):
            self.session = sessions.open_session(path, options or settings())
        self.names = [output.name for output in self.session.get_outputs()]

    def run(self, feed: Feed, names: Sequence[str] | None = None, source: str = "A sample") -> dict[str, Any]:
        """The outputs in `names`, or all of them. `source` names the feed in messages."""
        names = self.names if names is None else list(names)
        try:
            values = self.session.run(names, feed)
        except Exception as error:
            failure = RunError(f"{source} makes {self.label} fail: {one_line(error)} Check the data.")
            failure.label = self.label
            raise failure from error
        return dict(zip(names, _detached(values, feed), strict=False))  # Without names, onnxruntime gives all.
