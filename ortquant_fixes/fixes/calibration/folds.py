"""Fold the extremes of any number of samples into one range per tensor, in bounded memory."""

from __future__ import annotations

import warnings
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes.hosts.calibration import Extremes
from ortquant_fixes.fixes.release import release_is

Range = tuple[NDArray[Any], NDArray[Any]]
_SAMPLES_PER_PAGE = 64


class Widest:
    def __init__(self) -> None:
        self.so_far: Range | None = None

    def add(self, row: Extremes) -> None:
        last_low, last_high = self.so_far or (row.low, row.high)
        low, high = np.fmin(last_low, row.low), np.fmax(last_high, row.high)
        # A tensor that was only ever NaN must not pass for an empty one.
        only_nan = (low > high) & (np.isnan(last_low) | np.isnan(row.low))
        self.so_far = np.where(only_nan, np.nan, low), np.where(only_nan, np.nan, high)

    def range_of(self, columns: slice, dtype: Any) -> Range | None:
        """None for a tensor that was always empty."""
        low, high = (side[columns] for side in self.so_far or ())
        return None if (low > high).all() else (low.astype(dtype), high.astype(dtype))


class Mean:
    """How numpy rounds a sum depends on the number of its terms, so they wait on disk until that is known."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.spool = spool
        self.pages: list[int] = []  # Each is [column, sample, side], so that one read gives a tensor's part.
        self.open_page: NDArray[np.float32] = np.empty((0, _SAMPLES_PER_PAGE, 2), np.float32)
        self.filled = 0

    def add(self, row: Extremes) -> None:
        if self.filled == _SAMPLES_PER_PAGE:
            self.pages.append(self.spool.tell())
            self.spool.write(self.open_page.tobytes())
            self.filled = 0
        if not self.filled:
            self.open_page = np.empty((row.low.size, _SAMPLES_PER_PAGE, 2), np.float32)
        self.open_page[:, self.filled] = np.stack([row.low, row.high], axis=1)
        self.filled += 1

    def _read(self, page: int, columns: slice) -> NDArray[np.float32]:
        like = self.open_page[columns]
        self.spool.seek(page + columns.start * self.open_page.strides[0])
        return np.frombuffer(self.spool.read(like.nbytes), np.float32).reshape(like.shape)

    def range_of(self, columns: slice, dtype: Any) -> Range | None:
        parts = [*(self._read(page, columns) for page in self.pages), self.open_page[columns, : self.filled]]
        lows, highs = np.concatenate(parts, axis=1).T
        if (is_empty := lows > highs).all():
            return None
        terms = [side[~is_empty[:, 0]].astype(dtype, order="C") for side in (lows, highs)]
        # For float16 the two round differently.
        mean = np.mean if release_is("<1.21") and not np.isnan(terms).any() else np.nanmean
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # All NaN, or a mask: it will stay float.
            low, high = (mean(side, 0) for side in terms)
        return low, high
