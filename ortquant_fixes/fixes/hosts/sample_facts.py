"""What calibration sees and its ranges do not say: which tensors were empty, and which small inputs never changed.

The findings travel on the table of ranges, so they also reach a quantizer that a client builds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.calibration import MINMAX_SHORTCUT, Extremes, Feed
from ortquant_fixes.fixes.hosts.context import swapped
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.patching.fix import Host, Patch, Step
from ortquant_fixes.patching.selection import steps
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

MOST_SETTINGS = 8  # The size of the largest input that counts as a list of settings.
_FACTS, _EMPTY, _UNVARIED = "_ortquant_facts", "_ortquant_empty_tensors", "_ortquant_unvaried_inputs"


@dataclass
class _Facts:
    empty: set[str] = field(default_factory=set)
    samples: int = 0
    # For each small input, its first value, and which of its elements have had no other.
    first: dict[str, NDArray[Any]] = field(default_factory=dict)
    same: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    is_in_shortcut: bool = False

    def add_sample(self, feed: Mapping[str, Any]) -> None:
        self.samples += 1
        for name, value in feed.items():
            if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "fiu":
                continue
            if not value.size:
                self.empty.add(name)
            if value.size <= MOST_SETTINGS and self.samples == 1:
                self.first[name], self.same[name] = np.array(value), np.ones(value.shape, bool)
            elif name in self.first:
                self.same[name] &= value.shape == self.first[name].shape and np.asarray(value) == self.first[name]

    def unvaried(self) -> set[str]:
        return {name for name, same in self.same.items() if same.any() and self.samples > 1}


class _Watched:
    """Stands in for a reader or a session during calibration, and notes what passes through it."""

    def __init__(self, inner: Any, facts: _Facts) -> None:
        self._inner, self._facts = inner, facts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def get_next(self) -> Any:
        feed = self._inner.get_next()
        if isinstance(feed, Mapping) and feed:
            self._facts.add_sample(feed)
        return feed

    def run(self, names: Any, *args: Any, **kwargs: Any) -> Any:
        results = self._inner.run(names, *args, **kwargs)
        for name, value in zip(names or [each.name for each in self._inner.get_outputs()], results, strict=False):
            if not isinstance(value, np.ndarray):
                continue
            if not value.size:
                self._facts.empty.add(name)
            elif name.endswith("_ReduceMin") and value.item(0) == np.inf:  # The minimum of no values.
                self._facts.empty.add(name.removesuffix("_ReduceMin"))
        return results


def _collect(proceed: Any, calibrator: Any, data_reader: Any, *args: Any, **kwargs: Any) -> Any:
    facts, session = vars(calibrator).setdefault(_FACTS, _Facts()), calibrator.infer_session
    reader = _Watched(data_reader, facts) if hasattr(data_reader, "get_next") else data_reader
    with swapped(calibrator, infer_session=None if session is None else _Watched(session, facts)):
        return proceed(calibrator, reader, *args, **kwargs)


def _watch_shortcuts(calibrator: Any, feed: Feed) -> Extremes | None:
    """Note the empty tensors in the result of a MinMax shortcut, whose own session is not watched."""
    facts = vars(calibrator).get(_FACTS)
    if facts is None or facts.is_in_shortcut:
        return None
    with swapped(facts, is_in_shortcut=True):
        found = next(filter(None, (shortcut(calibrator, feed) for shortcut in steps(MINMAX_SHORTCUT))), None)
    if found and (is_empty := found.low > found.high).any():
        facts.empty.update(np.repeat(list(found.widths), list(found.widths.values()))[is_empty].tolist())
    return found


def _compute(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> Any:
    ranges = proceed(calibrator, *args, **kwargs)
    if (facts := vars(calibrator).get(_FACTS)) and hasattr(ranges, "data"):
        # The calibrator gets a branch's tensor as an empty one whenever the other branch runs.
        empty = facts.empty.difference(getattr(calibrator, "_ortquant_branch_tensors", ()))
        for key, names in ((_EMPTY, empty), (_UNVARIED, facts.unvaried())):
            vars(ranges).pop(key, None)
            if names:
                vars(ranges)[key] = frozenset(names)
    return ranges


def empty_tensors(plan: Plan) -> frozenset[str]:
    """Return the inputs and calibrated tensors that were empty in at least one sample."""
    return getattr(plan.given_ranges, _EMPTY, frozenset())


def unvaried_inputs(plan: Plan) -> frozenset[str]:
    """Return the small inputs of which at least one element was the same in every sample."""
    return getattr(plan.given_ranges, _UNVARIED, frozenset())


SAMPLE_FACTS = Host(
    "sample facts",
    tuple(
        Patch(target, around, QUANTIZER_RELEASES)
        for target, around in (
            (seams.MINMAX_COLLECT, _collect),
            (seams.HISTOGRAM_COLLECT, _collect),
            (seams.seam("calibrate", "MinMaxCalibrater.compute_data"), _compute),
            (seams.seam("calibrate", "HistogramCalibrater.compute_data"), _compute),
        )
    ),
)
WATCH_SHORTCUTS = Step(MINMAX_SHORTCUT, _watch_shortcuts)
