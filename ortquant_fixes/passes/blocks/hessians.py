"""Sum XᵀX over the samples for the input X of each layer: GPTQ's Hessian. The sums are kept on disk.

XᵀX grows with the square of the number of channels. So the channels of an input that is wide for the model's size are
split into sections, and only the products within each section are kept.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.dataflow import Array, Dataflow, Node
from ortquant_fixes.graph.weights import Weights, byte_size
from ortquant_fixes.passes.blocks.cache import read_arrays, write_arrays
from ortquant_fixes.passes.blocks.formats import BLOCK_SIZES
from ortquant_fixes.passes.layer_groups import find_groups
from ortquant_fixes.passes.model_and_samples import ActivationSession, Place, each_sample
from ortquant_fixes.runtime.blas import one_thread_if_small
from ortquant_fixes.samples.sources import Samples

_MOST_WAITING_BYTES = 2**29
_MOST_ENERGY = 1e28  # Sums of such rows still fit a float32.
# The statistics of one input may take twice the model's size, in memory and on disk, and at least this much.
_LEAST_BUDGET = 2**27
_PEAK_BYTES_PER_PRODUCT = 32  # During the Cholesky factorization.
_SECTION_UNIT = 2 * BLOCK_SIZES[-1]  # Two blocks, as their zero points share a byte.


class Products(NamedTuple):
    """The sum of XᵀX for one input, and the number of rows of X that went into it."""

    sums: Array
    rows: int


class LayerInputs:
    """The statistics of the inputs of the layers of `flow`, kept in `folder`. Damaged files are computed again."""

    def __init__(self, flow: Dataflow, folder: Path, samples: Samples | None, weights: Weights) -> None:
        self._model, self._folder, self._samples, self._weights = flow.model, folder, samples, weights
        self._places: dict[Node, Place] = {
            layer.node: (index, position)
            for index, group in enumerate(find_groups(flow))
            for position, layers in enumerate(group.places)
            for layer in layers
            if not layer.is_conv
        }
        self._budget = max(_LEAST_BUDGET, 2 * sum(byte_size(tensor) for tensor, _ in walk.tensors(flow.model)))
        self._rows = Counter[Place]()  # How many usable rows the samples gave each input.

    def sections(self, channels: int) -> list[slice]:
        """Split the channels of an input into as few sections of about equal width as the budget allows."""
        widest = min(math.isqrt(self._budget // _PEAK_BYTES_PER_PRODUCT), self._budget // (4 * channels))
        if channels <= widest:
            return [slice(0, channels)]
        units = math.ceil(channels / _SECTION_UNIT)
        count = math.ceil(units / max(widest // _SECTION_UNIT, 1))
        width = math.ceil(units / count) * _SECTION_UNIT
        return [slice(start, start + width) for start in range(0, channels, width)]

    def collect(self) -> None:
        """Run the model on the samples, unless an earlier call has left its statistics in the folder."""
        if stored := read_arrays(self._folder / "collected"):
            self._rows = Counter({(index, position): rows for index, position, rows in stored[0].tolist()})
        else:
            self._run_samples()

    def _run_samples(self) -> None:
        """Run the samples and store the sums. Excluded layers count too, so that one cache serves any exclusions."""
        if not self._samples or not self._places:
            return
        finished = self._folder / "collected"
        finished.unlink(missing_ok=True)
        self._rows.clear()
        session = ActivationSession(self._model, self._weights, sorted({index for index, _ in self._places.values()}))
        waiting: dict[Place, list[Array]] = defaultdict(list)
        waiting_bytes = 0
        for sample in each_sample(self._samples, "Collecting statistics"):
            for place, rows in session.run(sample)[1]:
                waiting[place].append(rows)
                waiting_bytes += rows.nbytes
            if waiting_bytes > _MOST_WAITING_BYTES:
                self._add(waiting)
                waiting_bytes = 0
        self._add(waiting)
        write_arrays(finished, [np.array([(*place, rows) for place, rows in self._rows.items()], np.int64)])

    @np.errstate(all="ignore")
    def _add(self, waiting: dict[Place, list[Array]]) -> None:
        while waiting:
            place, parts = waiting.popitem()
            rows = np.concatenate(parts)
            # Rows of zeros say nothing, and one with NaN or an enormous value would spoil all the others.
            energy = np.einsum("ij,ij->i", rows, rows)
            if not (is_usable := (energy > 1 / _MOST_ENERGY) & (energy < _MOST_ENERGY)).any():
                continue
            rows = rows if is_usable.all() else rows[is_usable]
            for section in self.sections(rows.shape[1]):
                part = rows[:, section]
                with one_thread_if_small(part.size * part.shape[1] / 2):
                    sums = part.T @ part
                if self._rows[place]:
                    sums += self._read(place, section, may_rebuild=False)
                write_arrays(self._path(place, section), [sums])
            self._rows[place] += len(rows)

    def _path(self, place: Place, section: slice) -> Path:
        return self._folder / "input-{}-{}-{}".format(*place, section.start)

    def _read(self, place: Place, section: slice, may_rebuild: bool = True) -> Array:
        if stored := read_arrays(path := self._path(place, section)):
            return stored[0]
        if not may_rebuild:
            raise OrtQuantError(f"'{path}' changed while it was in use. Give each running call a cache of its own.")
        self._run_samples()
        return self._read(place, section, may_rebuild=False)

    def _usable(self, layers: Iterable[Node]) -> list[Place]:
        places = sorted({self._places[layer] for layer in layers if layer in self._places})
        return [place for place in places if self._rows[place]]

    def has_seen(self, layers: Iterable[Node]) -> bool:
        """Return whether the samples gave any of these layers a usable input."""
        return bool(self._usable(layers))

    def products(self, layers: Iterable[Node], section: slice) -> Products | None:
        """Return the section's sums over all these layers, or None if the samples gave its channels only zeros."""
        places = self._usable(layers)
        parts = [self._read(place, section) for place in places]
        # Only ratios matter, and these cannot overflow.
        if not (largest := max((part.diagonal().max() for part in parts), default=0)):
            return None
        return Products(reduce(np.add, (part / largest for part in parts)), sum(self._rows[each] for each in places))
