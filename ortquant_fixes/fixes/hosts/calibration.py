"""What the fixes of the calibrators share: opening the session, reading samples, and one sample's minima and maxima."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import seams
from ortquant_fixes.patching.fix import Host, Patch, Stage
from ortquant_fixes.patching.selection import steps
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.server import Settings
from ortquant_fixes.runtime.sessions import explaining_load_errors
from ortquant_fixes.samples.kept import KEEPING

Feed = Mapping[str, Any]
_UPSTREAMS = Settings(sessions.NONE, threads=0)
_LABEL = "the model for calibration"


class Extremes(NamedTuple):
    """The minimum and maximum of every calibrated tensor, for one sample.

    `low` and `high` hold the tensors one after another, in the order of `widths`. An empty tensor has +inf and -inf.
    """

    widths: dict[str, int]  # How many entries each tensor has: one, or one per channel for a per-channel calibrator.
    low: NDArray[np.float32]
    high: NDArray[np.float32]


def feeds(reader: Any) -> Iterator[Feed]:
    """Yield the samples of a calibration data reader. As in upstream, None or an empty dict ends them."""
    while feed := reader.get_next():
        yield feed


def run(session: Any, outputs: Sequence[str], feed: Feed) -> list[Any]:
    """Return these outputs of a run, and keep the model's own for the check. An empty list gives none, not all."""
    kept = KEEPING.get()
    names = list(dict.fromkeys([*outputs, *(kept.wanted_outputs if kept else ())]))
    results = dict(zip(names, session.run(names, feed), strict=False))
    if kept and kept.wanted_outputs:
        kept.add_outputs({name: results[name] for name in kept.wanted_outputs})
    return [results[name] for name in outputs]


def reduced_extremes(session: Any, names: Sequence[str], feed: Feed) -> Extremes:
    """Run the graph that MinMax calibration has augmented with ReduceMin and ReduceMax nodes.

    `names` are the added outputs, in pairs such as `x_ReduceMin`, `x_ReduceMax`.
    """
    values = run(session, names, feed)
    tensors = [name.rpartition("_")[0] for name in names[::2]]
    lows, highs = dict(zip(tensors, values[::2], strict=True)), dict(zip(tensors, values[1::2], strict=True))
    tensors.sort()
    nothing = np.empty(0, np.float32)  # Makes the results float32, also for float16 tensors or none at all.
    return Extremes(
        widths={name: lows[name].size for name in tensors},
        low=np.concatenate([nothing, *(lows[name] for name in tensors)]),
        high=np.concatenate([nothing, *(highs[name] for name in tensors)]),
    )


def _options() -> Any | None:
    """Return the session options that the active fixes ask for, or None if upstream's own will do."""
    settings = _UPSTREAMS.session_options()
    changes = [adjust(settings) for adjust in steps(SESSION_OPTIONS)]
    return settings if any(changes) else None


def open_session(calibrator: Any, path: Any) -> Any:
    """Return a calibration session for the model at `path`, on the calibrator's execution providers."""
    with explaining_load_errors(_LABEL, calibrator.model):
        return sessions.open_in_process(
            path, _options() or _UPSTREAMS.session_options(), calibrator.execution_providers
        )


def _create_session(proceed: Any, calibrator: Any) -> None:
    if _options():
        calibrator.infer_session = open_session(calibrator, calibrator.augmented_model_path)
    else:
        with explaining_load_errors(_LABEL, calibrator.model):
            proceed(calibrator)


SESSIONS = Host("calibration sessions", (Patch(seams.CALIBRATOR_SESSION, _create_session, replaces=True),))
# Edits the SessionOptions, and returns whether it did.
SESSION_OPTIONS = Stage[Callable[[Any], bool]]("calibration: session options", SESSIONS)
# Gets the calibrator and a sample. Returns its extremes, or None to have the augmented graph run.
MINMAX_SHORTCUT = Stage[Callable[[Any, Feed], Extremes | None]]("calibration: MinMax shortcut")
