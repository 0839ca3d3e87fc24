"""Sum XᵀX over the samples for the input X of each layer. The sums are on disk, and one at a time in memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortquant_fixes.graph.dataflow import Array, Dataflow, Node
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.passes.activations import Place, Session, each_sample
from ortquant_fixes.passes.layers import find_groups
from ortquant_fixes.samples.sources import Samples

_MOST_WAITING_BYTES = 2**29
_MOST_ENERGY = 1e28  # Sums of such rows still fit a float32.


class Products(NamedTuple):
    sums: Array
    rows: int


class LayerInputs:
    """What the samples show of the inputs of the layers of `flow`, kept in `folder`."""

    def __init__(self, flow: Dataflow, folder: Path) -> None:
        self._model, self._folder = flow.model, folder
        self._places: dict[Node, Place] = {
            layer.node: (index, position)
            for index, group in enumerate(find_groups(flow))
            for position, layers in enumerate(group.places)
            for layer in layers
            if not layer.is_conv
        }

    def collect(self, samples: Samples, weights: Weights) -> None:
        """For excluded layers too, so that the result for one layer does not depend on which others are rounded."""
        finished = self._folder / "collected"
        if finished.exists() or not self._places:
            return
        session = Session(self._model, weights, sorted({index for index, _ in self._places.values()}))
        waiting: dict[Place, list[Array]] = defaultdict(list)
        counts, waiting_bytes = Counter[Place](), 0
        for sample in each_sample(samples, "Collecting statistics"):
            for place, rows in session.run(sample)[1]:
                waiting[place].append(rows)
                waiting_bytes += rows.nbytes
            if waiting_bytes > _MOST_WAITING_BYTES:
                self._add(waiting, counts)
                waiting_bytes = 0
        self._add(waiting, counts)
        finished.touch()

    @np.errstate(all="ignore")
    def _add(self, waiting: dict[Place, list[Array]], counts: Counter[Place]) -> None:
        while waiting:
            place, parts = waiting.popitem()
            rows = np.concatenate(parts)
            # Rows of zeros say nothing, and one with NaN or an enormous value would spoil all the others.
            energy = np.einsum("ij,ij->i", rows, rows)
            if not (is_usable := (energy > 1 / _MOST_ENERGY) & (energy < _MOST_ENERGY)).any():
                continue
            rows = rows if is_usable.all() else rows[is_usable]
            sums = rows.T @ rows
            if counts[place]:
                sums += self._read(place).sums
            counts[place] += len(rows)
            with open(self._path(place), "wb") as file:
                np.save(file, sums)
                np.save(file, counts[place])

    def _path(self, place: Place) -> Path:
        return self._folder / "input-{}-{}.npy".format(*place)

    def _read(self, place: Place) -> Products:
        with open(self._path(place), "rb") as file:
            return Products(np.load(file), int(np.load(file)))

    def _usable(self, layers: Iterable[Node]) -> list[Place]:
        places = sorted({self._places[layer] for layer in layers if layer in self._places})
        return [place for place in places if self._path(place).exists()]

    def has_seen(self, layers: Iterable[Node]) -> bool:
        return bool(self._usable(layers))

    def products(self, layers: Iterable[Node]) -> Products | None:
        """Over all these layers. None if the samples have shown nothing of their inputs."""
        parts = [self._read(place) for place in self._usable(layers)]
        if not parts:
            return None
        largest = max(part.sums.diagonal().max() for part in parts)  # Only ratios matter, and these cannot overflow.
        return Products(reduce(np.add, (part.sums / largest for part in parts)), sum(part.rows for part in parts))
