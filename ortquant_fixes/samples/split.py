"""Split the samples into those that calibrate, those that choose a model, and those that only the verdict sees."""

from __future__ import annotations

import hashlib
import random
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.samples.inputs import Feed
from ortquant_fixes.samples.sources import Samples

# Ranges settle after a few samples, and a score does not, so most samples judge.
_MOST_CALIBRATION, _MOST_SELECTION = 32, 256
# Fewer samples give no useful bound however they are split, so the model's quality comes first. Ranges from two or
# three samples clip most others, and the search would keep layer after layer float to make up for that.
_FEW = 18


@dataclass(frozen=True)
class Split:
    calibration: Samples
    selection: Samples
    held_out: Samples
    notes: list[str]
    not_finite: list[Samples]  # Those with NaN or infinity among their inputs, which are worth checking early.


def _digest(feed: Feed) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(feed.items()):
        digest.update(repr((name, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.digest()


def _kind(feed: Feed) -> tuple[object, ...]:
    """Return a key for the path that a sample takes. Flags and empty inputs mark a decoder's first step."""
    flags = [(name, array.item()) for name, array in feed.items() if array.dtype == np.bool_ and array.size == 1]
    return (*sorted(flags), *sorted(name for name, array in feed.items() if not array.size))


class _Distinct:
    """Finds repeated samples, which add no evidence and could leak from one part into the held-out one."""

    def __init__(self) -> None:
        self.seen: set[bytes] = set()
        self.repeats = 0
        self.not_finite: list[Samples] = []

    def by_kind(self, samples: Samples) -> list[list[int]]:
        """Return the indexes of the samples that were not seen before, grouped by kind."""
        kinds = defaultdict(list)
        for index in progress(samples.indexes, "Reading samples"):
            feed = samples.load(index).feed
            if (digest := _digest(feed)) in self.seen:
                self.repeats += 1
            else:
                self.seen.add(digest)
                kinds[_kind(feed)].append(index)
            if not all(np.isfinite(array).all() for array in feed.values() if array.dtype.kind == "f"):
                self.not_finite.append(samples.take([index]))
        return list(kinds.values())

    def notes(self) -> list[str]:
        return [f"{self.repeats} samples repeat others, and were left out."] if self.repeats else []


def _shuffled(kinds: list[list[int]]) -> list[int]:
    """Return a seeded order that starts with one sample of each kind, and has the kinds in proportion throughout."""
    shuffler, places = random.Random(0), {}
    for indexes in kinds:
        for rank, index in enumerate(shuffler.sample(indexes, len(indexes))):
            places[index] = rank / len(indexes)
    return sorted(places, key=places.__getitem__)


def distinct(samples: Samples) -> tuple[Samples, list[str]]:
    """Return the samples without repeats, in their order, and a note if there were any."""
    finder = _Distinct()
    return samples.take(sorted(index for kind in finder.by_kind(samples) for index in kind)), finder.notes()


def _sizes(count: int, selects: bool, holds_out: bool) -> tuple[int, int]:
    """Return how many samples calibrate and how many others select. With no others, the same samples do both."""
    if not (selects or holds_out):
        return count, 0
    if selects and holds_out and count < _FEW:
        return max(2 * (count // 3), 1), 0
    calibrating = max(min(count // (4 if selects and holds_out else 2), _MOST_CALIBRATION), 1)
    rest = count - calibrating
    return calibrating, min(rest // 3 if holds_out else rest, _MOST_SELECTION) if selects else 0


def split(data: Samples, evaluation: Samples | None, selects: bool) -> Split:
    """Split `data`, or hold out `evaluation` if it is given. Without `selects`, none are set aside for selection."""
    finder = _Distinct()
    held_out = None
    if evaluation is not None:
        held_out = evaluation.take(sorted(index for kind in finder.by_kind(evaluation) for index in kind))
    order = _shuffled(finder.by_kind(data))
    if not order:
        parts = split(data, None, selects)
        parts.notes.append("The evaluation data holds every sample of the data, so the data was split instead.")
        return parts
    calibrating, choosing = _sizes(len(order), selects, holds_out=held_out is None)
    calibration, rest = data.take(sorted(order[:calibrating])), order[calibrating:]
    selection, notes = data.take(rest[:choosing]) if choosing else calibration, finder.notes()
    if held_out is None:
        held_out = data.take(rest[choosing:]) if rest else calibration
    if held_out is calibration:
        notes.append("The only sample both calibrated and judged.")
    return Split(calibration, selection, held_out, notes, finder.not_finite)
