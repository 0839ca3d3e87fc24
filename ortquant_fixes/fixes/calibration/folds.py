"""Combine the minima and maxima of any number of samples into one range per tensor, in bounded memory.

`Widest` is plain MinMax calibration, and `Mean` its moving average. Both get one `Extremes` per sample, in which a
tensor is a slice of the columns.
"""

from __future__ import annotations

import warnings
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes.hosts.calibration import Extremes
from ortquant_fixes.runtime.release import release_is

Range = tuple[NDArray[Any], NDArray[Any]]
_SAMPLES_PER_PAGE = 64


class Widest:
    """The lowest minimum and the highest maximum. NaN is ignored, unless there is nothing else."""

    def __init__(self) -> None:
        self.so_far: Range | None = None

    def add(self, sample: Extremes) -> None:
        last_low, last_high = self.so_far or (sample.low, sample.high)
        low, high = np.fmin(last_low, sample.low), np.fmax(last_high, sample.high)
        # An empty tensor has low > high. One that is NaN whenever it is not empty must not pass for always empty.
        only_nan = (low > high) & (np.isnan(last_low) | np.isnan(sample.low))
        self.so_far = np.where(only_nan, np.nan, low), np.where(only_nan, np.nan, high)

    def range_of(self, columns: slice, dtype: Any) -> Range | None:
        """None for a tensor that was always empty."""
        assert self.so_far is not None
        low, high = self.so_far[0][columns], self.so_far[1][columns]
        return None if (low > high).all() else (low.astype(dtype), high.astype(dtype))


class Mean:
    """The mean of the minima and the mean of the maxima, over the samples in which a tensor is not empty.

    A running sum would round differently from upstream's `np.mean`. So all values are kept, in pages in a temporary
    file, and are read back one tensor at a time.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.page_offsets: list[int] = []
        # A page has the axes [column, sample, low or high], so that one read gives a tensor's part of it.
        self.open_page: NDArray[np.float32] = np.empty((0, _SAMPLES_PER_PAGE, 2), np.float32)
        self.filled = 0  # The number of samples in the open page.

    def add(self, sample: Extremes) -> None:
        if self.filled == _SAMPLES_PER_PAGE:
            self.page_offsets.append(self.file.tell())
            self.file.write(self.open_page.tobytes())
            self.filled = 0
        if not self.filled:
            self.open_page = np.empty((sample.low.size, _SAMPLES_PER_PAGE, 2), np.float32)
        self.open_page[:, self.filled] = np.stack([sample.low, sample.high], axis=1)
        self.filled += 1

    def _read(self, page_offset: int, columns: slice) -> NDArray[np.float32]:
        template = self.open_page[columns]
        self.file.seek(page_offset + columns.start * self.open_page.strides[0])
        return np.frombuffer(self.file.read(template.nbytes), np.float32).reshape(template.shape)

    def range_of(self, columns: slice, dtype: Any) -> Range | None:
        """None for a tensor that was always empty."""
        parts = [self._read(offset, columns) for offset in self.page_offsets]
        parts.append(self.open_page[columns, : self.filled])
        lows, highs = np.concatenate(parts, axis=1).T  # Each has the axes [sample, column].
        is_empty = lows > highs
        if is_empty.all():
            return None
        lows, highs = (values[~is_empty[:, 0]].astype(dtype, order="C") for values in (lows, highs))
        # Older releases call np.mean, which rounds float16 differently from np.nanmean.
        mean = np.mean if release_is("<1.21") and not np.isnan([lows, highs]).any() else np.nanmean
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # All NaN, or an overflow: that tensor will stay float.
            return mean(lows, 0), mean(highs, 0)
