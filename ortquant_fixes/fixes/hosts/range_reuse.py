"""For the accuracy search: `quantize_static` calibrates once for many calls, and Entropy can be given more bins.

The search goes through `quantize_static` itself, so that the call which it prints writes the same bytes.
"""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.job import JOB, bound
from ortquant_fixes.fixes.quantizer.preparation import static_op_types
from ortquant_fixes.patching.fix import Patch
from ortquant_fixes.patching.selection import current

NUM_BINS_OPTION = "CalibNumBins"


class RangeStore:
    """The ranges of all float tensors of one model, by one method."""

    ranges: Any = None


_STORE: ContextVar[RangeStore | None] = ContextVar("ortquant_fixes.ranges", default=None)


def reusing(store: RangeStore) -> AbstractContextManager[None]:
    return bound(_STORE, store)


class _Replay:
    """Stands in for a calibrator."""

    def __init__(self, store: RangeStore, calibrator: Any, selected: set[str]) -> None:
        self.store, self.calibrator, self.selected = store, calibrator, selected

    def collect_data(self, reader: Any) -> None:
        if self.calibrator is not None:
            self.calibrator.collect_data(reader)
            self.store.ranges = self.calibrator.compute_data()

    def compute_data(self) -> Any:
        ranges = copy.copy(self.store.ranges)
        ranges.data = {name: entry for name, entry in ranges.data.items() if name in self.selected}
        return ranges


def _create_calibrator(proceed: Any, model: Any, op_types_to_calibrate: Any = None, *args: Any, **kwargs: Any) -> Any:
    job, store = JOB.get(), _STORE.get()
    if job and NUM_BINS_OPTION in job.options:
        kwargs["extra_options"] = {**kwargs.get("extra_options", {}), "num_bins": job.options[NUM_BINS_OPTION]}
    if job is None or store is None:
        return proceed(model, op_types_to_calibrate, *args, **kwargs)
    nodes = [node for node in job.model.graph.node if node.op_type in op_types_to_calibrate]
    selected = {name for node in nodes for name in (*node.input, *node.output)}
    everything = [*static_op_types(), *op_types_to_calibrate]
    return _Replay(store, None if store.ranges else proceed(model, everything, *args, **kwargs), selected)


PATCH = Patch(seams.seam("calibrate", "create_calibrator", "model op_types_to_calibrate"), _create_calibrator, ">=1.18")


def own_options() -> set[str]:
    """The extra options that are read here, if this patch is in force."""
    return {NUM_BINS_OPTION} if PATCH.around in current().arounds.get(PATCH.target, ()) else set()
