"""Open a session, run it, and explain a failure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError, explained, one_line
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.server import Limits, Settings

Feed = Mapping[str, Any]


def settings(level: int = sessions.ALL, threads: int = 1, config: Mapping[str, str] = {}) -> Settings:
    return Settings(level, threads, config)


@contextmanager
def explaining_load_errors(label: str, model: ModelProto | None = None) -> Iterator[None]:
    """Reword an error from opening a session. With the `model`, it can name a node whose operator is unknown."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors share no base class.
        if node := model and sessions.unregistered_node(model, error):
            reason = sessions.library_advice(node)
        else:
            advice = " Name its library with --custom-ops-library." if sessions.UNKNOWN_OPERATOR in str(error) else ""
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
            self.session = sessions.Session(path, settings or Settings(sessions.ALL))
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
