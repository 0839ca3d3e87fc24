"""Feeds with optional labels, from any source, as a sequence that loads each one when it is asked for."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.samples.files import FORMATS, from_path
from ortquant_fixes.samples.inputs import Feed, Inputs, Sample
from ortquant_fixes.samples.loaders import from_object
from ortquant_fixes.samples.user_code import blaming, load_name
from ortquant_fixes.storage.overwrites import split_loader


class OutOfTime(BaseException):
    """The deadline has passed. Like an interrupt this is no Exception, so that code which handles errors lets it by."""


@dataclass(frozen=True)
class Samples:
    """A sequence of samples that are loaded on demand. Iterating over it gives the feeds."""

    loaders: Mapping[int, Callable[[], Sample]]  # By each sample's index in the user's data.
    deadline: float = math.inf

    @classmethod
    def of(cls, feeds: Iterable[Any]) -> Samples:
        """Return samples for feeds that are in memory, and that fit the model already."""
        return cls({index: partial(Sample, feed, None, f"Sample {index}") for index, feed in enumerate(feeds)})

    def __len__(self) -> int:
        return len(self.loaders)

    def __iter__(self) -> Iterator[Feed]:
        return (self.load(index).feed for index in self.loaders)

    @property
    def indexes(self) -> list[int]:
        return list(self.loaders)

    def load(self, index: int) -> Sample:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        return self.loaders[index]()

    def take(self, indexes: Iterable[int]) -> Samples:
        return replace(self, loaders={index: self.loaders[index] for index in indexes})

    def spread(self, count: int) -> Samples:
        """Return `count` samples from all over the sequence, which may be sorted by class."""
        count, indexes = min(count, len(self)), self.indexes
        return self.take(indexes[place * len(self) // count] for place in range(count))

    def until(self, deadline: float) -> Samples:
        """Return the same samples, which raise OutOfTime when one is loaded after the deadline."""
        return replace(self, deadline=deadline)


def read_samples(data: Any, inputs: Inputs, scratch: Path) -> Samples:
    """Return the samples of a path, a `file.py:function`, a CalibrationDataReader or an iterable."""
    if isinstance(data, Samples):
        return data
    if not isinstance(data, (str, os.PathLike)):
        loaders, complaint = from_object(inputs, data, scratch), "The reader gave no samples."
    elif function := split_loader(data):
        with blaming(f"'{data}'"):
            loaders = from_object(inputs, load_name(*function), scratch, f" of '{data}'")
        complaint = f"'{data}' gave no samples."
    elif Path(data).suffix == ".py":
        raise OrtQuantError(f"Name the function that yields the samples: '{data}:function'.")
    else:
        loaders, complaint = from_path(inputs, Path(data)), f"'{data}' holds no samples. Give {FORMATS}."
    if not loaders:
        raise OrtQuantError(complaint)
    loaders[0]()  # Most slips are in every file, and should show before long work starts.
    return Samples(dict(enumerate(loaders)))
