"""A few of the calibration samples, kept so that the result can be checked without reading the reader again.

They stay in memory, within a fixed size, so no file holds the user's data. They are chosen by a hash of their values,
so the order in which the reader gives them does not matter.
"""

from __future__ import annotations

import copy
import zlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, helper

_FEWEST, _MOST = 2, 32
_MOST_FEED_BYTES, _MOST_OUTPUT_BYTES = 2**27, 2**26


@dataclass(eq=False)
class CheckSample:
    """Samples of one `group` are of one kind, such as a decoder's first steps. Each group is judged on its own."""

    feed: Mapping[str, Any]
    group: Hashable = None
    outputs: dict[str, Any] = field(default_factory=dict)  # The float model's, as far as they are known.


def _size(value: Any) -> int:
    if isinstance(value, (Mapping, list)):
        return sum(map(_size, value.values() if isinstance(value, Mapping) else value))
    return int(getattr(value, "nbytes", 8))


def _plain(value: Any, dtype: Any = None) -> Any:
    """Return a tensor as an ordinary array, whether it came as an OrtValue, a list or a masked array."""
    if hasattr(value, "is_tensor"):
        return value.numpy()
    if dtype is not None or isinstance(value, np.ndarray):
        return np.asarray(value, None if isinstance(value, np.ndarray) else dtype)
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _digest(value: Any, start: int = 0) -> int:
    if isinstance(value, list):
        for item in value:
            start = _digest(item, start)
        return start
    is_numbers = isinstance(value, np.ndarray) and not value.dtype.hasobject
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data if is_numbers else repr(value).encode()
    return zlib.crc32(data, zlib.crc32(repr(np.shape(value)).encode(), start))


def _group(feed: Mapping[str, Any]) -> Hashable:
    """Tell apart the samples that take other ways through a model: by their switches, and by which inputs are empty."""
    arrays = [(name, value) for name, value in sorted(feed.items()) if isinstance(value, np.ndarray)]
    switches = tuple(name for name, value in arrays if value.size == 1 and value.dtype == bool and value.all())
    return switches, tuple(name for name, value in arrays if not value.size)


def _is_blank(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (not value.size or bool((value == value.flat[0]).all()))


class KeptSamples:
    """Each group gets an equal share of the room, and copies of a sample count once."""

    def __init__(self, graph: GraphProto, outputs: Sequence[str] = ()) -> None:
        self._output_names = outputs  # Those to keep too.
        tensors = ((value.name, value.type.tensor_type.elem_type) for value in graph.input)
        self._dtypes = {name: helper.tensor_dtype_to_np_dtype(kind) for name, kind in tensors if kind}
        self._kept: dict[int, CheckSample] = {}  # By digest, with the first to keep first.
        self._newest: CheckSample | None = None
        self.offered = 0
        self.are_copies = True  # Whether all that were offered are equal.
        self.are_blank = True  # Whether each input of each sample holds one value throughout, such as zero.
        self.wanted_outputs: Sequence[str] = ()  # Of the sample that was offered last.

    @property
    def samples(self) -> list[CheckSample]:
        return list(self._kept.values())

    def offer(self, given: Mapping[str, Any]) -> None:
        self.wanted_outputs = ()
        try:
            feed = {name: _plain(value, self._dtypes.get(name)) for name, value in given.items()}
            digest = _digest([feed[name] for name in sorted(feed)])
            self.are_blank = self.are_blank and all(map(_is_blank, feed.values()))
            self.are_copies = self.are_copies and (not self._kept or digest in self._kept)
            self.offered += 1
            if digest not in self._kept:
                self._keep(digest, CheckSample(feed, _group(feed)))
        except Exception:  # No array can hold it, or it is wrong, which calibration is about to say.
            self.are_blank = self.are_copies = False

    def _keep(self, digest: int, sample: CheckSample) -> None:
        candidates, ranks, places = {**self._kept, digest: sample}, Counter[Hashable](), {}
        for each in sorted(candidates):
            ranks[candidates[each].group] += 1
            places[each] = ranks[candidates[each].group], each
        kept, size = dict[int, CheckSample](), 0
        for each in sorted(candidates, key=places.__getitem__)[:_MOST]:
            size += _size(candidates[each].feed)
            if size <= _MOST_FEED_BYTES or len(kept) < _FEWEST:
                kept[each] = candidates[each]
        if digest in kept:
            sample.feed = copy.deepcopy(sample.feed)  # A reader may fill the same array again.
            self._kept, self._newest, self.wanted_outputs = kept, sample, self._output_names

    def add_outputs(self, outputs: Mapping[str, Any]) -> None:
        """Keep the float outputs that calibration has computed, while there is room. That saves running it again."""
        if self._newest:
            self._newest.outputs = copy.deepcopy(dict(outputs))  # One may share its memory with an input.
        size, self.wanted_outputs = 0, ()
        for sample in self._kept.values():
            if (size := size + _size(sample.outputs)) > _MOST_OUTPUT_BYTES:
                sample.outputs = {}


# Set while a calibrator reads samples that a fix wants kept.
KEEPING: ContextVar[KeptSamples | None] = ContextVar("ortquant_fixes.kept_samples", default=None)
