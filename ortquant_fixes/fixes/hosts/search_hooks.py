"""What the search needs inside `quantize_static`: to reuse one calibration, and to keep a model's opset for QNN.

The search tries many recipes on one model and one set of samples. It calls `quantize_static` for each, so that the call
which it prints at the end writes the same bytes for the user. Inside `with reusing(store)`, the first call calibrates
every tensor that any recipe could need, and later calls take their ranges from the store.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from onnx import ModelProto

from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.context import bound
from ortquant_fixes.fixes.hosts.request import static_op_types
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Host, Patch

NUM_BINS_OPTION = "CalibNumBins"


class RangeStore:
    """Holds the calibrated ranges of one model, for one calibration method. It is empty until the first call."""

    ranges: Any = None


_STORE: ContextVar[RangeStore | None] = ContextVar("ortquant_fixes.ranges", default=None)


def reusing(store: RangeStore) -> AbstractContextManager[None]:
    """Return a context in which `quantize_static` fills the store or, if that is filled, does not calibrate."""
    return bound(_STORE, store)


_SILENCING = threading.Lock()


def _print_unless_searching(*args: Any, **kwargs: Any) -> None:
    if _STORE.get() is None:
        print(*args, **kwargs)


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide what upstream's histogram methods print, by giving their module a `print` of its own.

    Swapping `sys.stdout` would silence the user's other threads too.
    """
    module = seams.upstream("quantization.calibrate")
    with _SILENCING:
        module.print = _print_unless_searching
        try:
            yield
        finally:
            del module.print


class _StoredCalibrator:
    """Takes a calibrator's place, and answers from the store. `calibrator` is a real one if the store is empty."""

    def __init__(self, store: RangeStore, calibrator: Any, selected: set[str]) -> None:
        self.store, self.calibrator, self.selected = store, calibrator, selected

    def collect_data(self, reader: Any) -> None:
        if self.calibrator is not None:
            self.calibrator.collect_data(reader)
            with _silenced():
                self.store.ranges = self.calibrator.compute_data()

    def compute_data(self) -> Any:
        ranges = copy.copy(self.store.ranges)
        ranges.data = {name: entry for name, entry in ranges.data.items() if name in self.selected}
        return ranges


def create_calibrator(
    proceed: Any, loaded: ModelProto, model: Any, op_types_to_calibrate: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Return a calibrator that answers from the store, if one is in use. `loaded` is the job's model."""
    if (store := _STORE.get()) is None:
        return proceed(model, op_types_to_calibrate, *args, **kwargs)
    nodes = [node for node in walk.nodes(loaded.graph) if node.op_type in op_types_to_calibrate]
    selected = {name for node in nodes for name in (*node.input, *node.output)}
    calibrator = None
    if not store.ranges:
        # A later call may quantize more operator types than this one.
        calibrator = proceed(model, [*static_op_types(), *op_types_to_calibrate], *args, **kwargs)
    return _StoredCalibrator(store, calibrator, selected)


_IS_KEPT = ContextVar("ortquant_fixes.kept_opset", default=False)


def keeping_opset(is_kept: bool) -> AbstractContextManager[None]:
    """Return a context in which `quantize_static` upgrades a model's opset only as far as 8 bits need.

    QNN's 16-bit nodes are com.microsoft's, which need no upgrade to opset 21.
    """
    return bound(_IS_KEPT, is_kept)


def _update_opset(proceed: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    return proceed(model, seams.upstream().QuantType.QInt8) if _IS_KEPT.get() else proceed(model, *args, **kwargs)


_UPDATE = seams.seam("quant_utils", "update_opset_version", "model weight_type")
KEPT_OPSET = Host("kept opset", (Patch(_UPDATE, _update_opset, ">=1.23"),))
