"""What the check of a result needs from a client, such as Optimum, that builds a calibrator and a quantizer itself.

There is no job then. So the float model is copied in the quantizer's constructor, and the calibrator's samples are
found again by the ranges that it computed. Nothing is stored on the client's objects, which it may pickle.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from onnx import ModelProto

from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.context import bound
from ortquant_fixes.fixes.hosts.job import CONSTRUCTORS, RUNNING_JOB, SUBGRAPH_PRODUCER, Job, job_of
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Host, Patch, Seam
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES
from ortquant_fixes.samples.kept import KEEPING, KeptSamples
from ortquant_fixes.storage import saving

T = TypeVar("T")
_CHOICES = ("per_channel", "reduce_range", "weight_type", "activation_type")  # A constructor has no defaults.
_LARGEST_COPIED = 2**32  # Bytes. A larger model is not held twice.


class _Given(NamedTuple):
    model: ModelProto  # A copy of the float model.
    samples: KeptSamples
    state: object  # Of the quantizer, as its constructor left it.


class _ByIdentity(Generic[T]):
    """Values that last as long as their owners. Unlike a WeakKeyDictionary, it takes owners that have no hash."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, owner: object) -> T | None:
        return self._values.get(id(owner))

    def pop(self, owner: object) -> T | None:
        return self._values.pop(id(owner), None)

    def set(self, owner: object, value: T) -> T:
        weakref.finalize(owner, self._values.pop, id(owner), None)
        self._values[id(owner)] = value
        return value


_SAMPLES = _ByIdentity[KeptSamples]()  # By calibrator, and by table of ranges.
_GIVEN = _ByIdentity[_Given]()  # By quantizer.


def _keep_samples(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> Any:
    kept = job.samples if (job := job_of(calibrator)) else _SAMPLES.get(calibrator)
    with bound(KEEPING, kept or _SAMPLES.set(calibrator, KeptSamples(calibrator.model.graph))):
        return proceed(calibrator, *args, **kwargs)


def _link_ranges(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> Any:
    ranges = proceed(calibrator, *args, **kwargs)
    if (kept := _SAMPLES.get(calibrator)) and hasattr(ranges, "data"):
        _SAMPLES.set(ranges, kept)
    return ranges


def _state(quantizer: Any) -> object:
    """Return what changes when the client edits the model, or directs the quantizer, after the constructor."""
    model = quantizer.model.model
    digests = [zlib.crc32(tensor.raw_data) for tensor in model.graph.initializer]
    tables = ("new_nodes", "nodes_to_remove", "tensors_to_quantize", "quantized_value_map")
    sizes = [len(getattr(quantizer, name, ())) for name in tables]
    return zlib.crc32(weights.outline(model).SerializeToString()), digests, sizes


def _copy_model(proceed: Any, *args: Any, **kwargs: Any) -> None:
    arguments = bind(proceed, *args, **kwargs).arguments
    model, ranges = arguments["model"], arguments["tensors_range"]
    samples = _SAMPLES.get(ranges)
    is_checkable = (samples or ranges is None) and not RUNNING_JOB.get() and model.producer_name != SUBGRAPH_PRODUCER
    if not is_checkable or saving.has_unloaded_data(model) or weights.total_bytes(model) > _LARGEST_COPIED:
        return proceed(*args, **kwargs)  # type: ignore[no-any-return]
    copy = copy_of(model)
    proceed(*args, **kwargs)
    _GIVEN.set(arguments["self"], _Given(copy, samples or KeptSamples(copy.graph), _state(arguments["self"])))


def _forget_if_edited(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    if (given := _GIVEN.get(quantizer)) and given.state != _state(quantizer):
        _GIVEN.pop(quantizer)
    return proceed(quantizer, *args, **kwargs)


@contextmanager
def job_for(plan: Plan) -> Iterator[Job | None]:
    """Yield the running job, or one that stands for a client's work. It is None if the float model is not known."""
    if (job := RUNNING_JOB.get()) or (given := _GIVEN.pop(plan.quantizer)) is None:
        yield job
        return
    with weights.scratch() as store:
        model, samples = store.set_aside(given.model), given.samples
        del given
        yield Job(store, None, model, replace(plan.request, passed=_CHOICES), None, False, samples, None)


_AROUNDS: dict[Seam, Callable[..., Any]] = {
    seams.MINMAX_COLLECT: _keep_samples,
    seams.HISTOGRAM_COLLECT: _keep_samples,
    seams.seam("calibrate", "MinMaxCalibrater.compute_data"): _link_ranges,
    seams.seam("calibrate", "HistogramCalibrater.compute_data"): _link_ranges,
}
_AROUNDS.update(dict.fromkeys(CONSTRUCTORS, _copy_model))
_AROUNDS.update(dict.fromkeys(seams.QUANTIZE_MODEL, _forget_if_edited))
CHECK_INPUTS = Host("inputs of the check", tuple(Patch(*pair, QUANTIZER_RELEASES) for pair in _AROUNDS.items()))
