"""A few of the calibration samples, kept so that the result can be checked without reading the reader again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ortquant_fixes.accuracy.ruin import Sample
from ortquant_fixes.graph.weights import Weights

_FEWEST, _MOST = 4, 32
_MOST_BYTES = 2**27  # Past this, only the fewest are kept.
_MOST_BYTES_IN_MEMORY = 2**14  # Of one array. Larger ones go to the scratch folder.


def _size(values: Mapping[str, Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values.values())


class KeptSamples:
    """They are spread evenly over all that were offered, as readers often give similar samples in a row."""

    def __init__(self, output_names: Sequence[str], store: Weights) -> None:
        self._output_names, self._store = output_names, store
        self._kept: list[Sample] = []
        self._offered, self._stride = 0, 1
        self.wanted_outputs: Sequence[str] = ()  # Of the sample that was offered last.

    def _copy(self, value: Any) -> Any:
        """A reader may fill the same array again."""
        if not isinstance(value, np.ndarray):
            return value
        if value.nbytes <= _MOST_BYTES_IN_MEMORY or value.dtype.hasobject:
            return value.copy()
        np.save(path := self._store.new_path(".npy"), value)
        return np.asarray(np.load(path, mmap_mode="r"))

    def offer(self, feed: Mapping[str, Any]) -> None:
        size = sum(_size(sample.feed) for sample in self._kept)
        is_full = len(self._kept) >= _MOST or (size >= _MOST_BYTES and len(self._kept) >= 2 * _FEWEST)
        if is_full and self._offered % self._stride == 0:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        is_kept = self._offered % self._stride == 0
        if is_kept:
            self._kept.append(Sample({name: self._copy(value) for name, value in feed.items()}, {}))
        self.wanted_outputs = self._output_names if is_kept else ()
        self._offered += 1

    def add_outputs(self, outputs: Mapping[str, Any]) -> None:
        """Calibration computes them anyway. They are kept while there is room, which saves running the float model."""
        if _size(outputs) + sum(_size(sample.outputs) for sample in self._kept) <= _MOST_BYTES:
            self._kept[-1].outputs.update({name: self._copy(value) for name, value in outputs.items()})
        self.wanted_outputs = ()

    def spread(self) -> list[Sample]:
        """In an order in which the first few lie far apart too: 0, 16, 8, 24, 4 and so on."""
        return [self._kept[index] for index in sorted(range(len(self._kept)), key=lambda i: f"{i:08b}"[::-1])]


# Set while a calibrator reads samples that a fix wants kept.
KEEPING: ContextVar[KeptSamples | None] = ContextVar("ortquant_fixes.kept_samples", default=None)
