"""What fixes of the calibrators share: their session, their samples, and the extremes of one sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from ortquant_fixes.errors import explained, one_line
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts import sessions
from ortquant_fixes.patching.fix import Host, Patch, Stage
from ortquant_fixes.patching.selection import steps

Feed = Mapping[str, Any]


class Extremes(NamedTuple):
    """One sample's lowest and highest values, for all tensors in a row. An empty tensor has +inf and -inf."""

    widths: dict[str, int]  # More than 1 for a calibrator that works per channel.
    low: NDArray[np.float32]
    high: NDArray[np.float32]


def feeds(reader: Any) -> Iterator[Feed]:
    """As for upstream, any empty value ends them."""
    while feed := reader.get_next():
        yield feed


def run(session: Any, outputs: Sequence[str], feed: Feed) -> list[Any]:
    """With no names a session gives all of its outputs."""
    return list(session.run(list(outputs), feed))[: len(outputs)]


def reduced_extremes(session: Any, names: Sequence[str], feed: Feed) -> Extremes:
    """Run an augmented graph. `names` are its added outputs: for each tensor the minimum, then the maximum."""
    values = run(session, names, feed)
    firsts = sorted((names[index].rpartition("_")[0], index) for index in range(0, len(names), 2))
    low, high = (np.concatenate([np.array([], np.float32), *(values[i + side] for _, i in firsts)]) for side in (0, 1))
    return Extremes({name: values[index].size for name, index in firsts}, low, high)


@contextmanager
def _explained(model: ModelProto) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors share no base class.
        node = sessions.unregistered_node(model, error)
        reason = f"onnxruntime cannot load it: {one_line(error)}" if node is None else sessions.library_advice(node)
        raise explained(error, f"The model cannot be calibrated. {reason}") from error


def _options() -> Any | None:
    """None if no step has anything to change in upstream's."""
    settings = sessions.bare_options()
    changes = [adjust(settings) for adjust in steps(SESSION_OPTIONS)]
    return settings if any(changes) else None


def open_session(calibrator: Any, path: Any) -> Any:
    with _explained(calibrator.model):
        return sessions.open_session(path, _options() or sessions.bare_options(), calibrator.execution_providers)


def _create_session(proceed: Any, calibrator: Any) -> None:
    if _options():
        calibrator.infer_session = open_session(calibrator, calibrator.augmented_model_path)
    else:
        with _explained(calibrator.model):
            proceed(calibrator)


SESSIONS = Host("calibration sessions", (Patch(seams.CALIBRATOR_SESSION, _create_session, replaces=True),))
# Edits the SessionOptions, and returns whether it did.
SESSION_OPTIONS = Stage[Callable[[Any], bool]]("calibration: session options", SESSIONS)
# Gets the calibrator and a sample. Returns its extremes, or None to have the augmented graph run.
MINMAX_SHORTCUT = Stage[Callable[[Any, Feed], Extremes | None]]("calibration: MinMax shortcut")
