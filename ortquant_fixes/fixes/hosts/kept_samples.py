"""A few of the calibration samples, kept so that the result can be checked without reading the reader again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortquant_fixes.runtime.soundness import Sample

_FEWEST, _MOST, _MOST_BYTES = 4, 32, 2**24


class KeptSamples:
    """They are spread evenly over all that were offered, as readers often give similar samples in a row."""

    def __init__(self) -> None:
        self._kept: list[Sample] = []
        self._offered, self._stride = 0, 1

    def offer(self, feed: Mapping[str, Any]) -> None:
        if self._offered % self._stride == 0:
            # A reader may fill the same arrays again.
            self._kept.append(
                Sample({name: v.copy() if isinstance(v, np.ndarray) else v for name, v in feed.items()}, {})
            )
            size = sum(getattr(value, "nbytes", 0) for kept in self._kept for value in kept.feed.values())
            if len(self._kept) > _MOST or (size > _MOST_BYTES and len(self._kept) >= 2 * _FEWEST):
                self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._offered += 1

    def spread(self) -> list[Sample]:
        """In an order in which the first few lie far apart too: 0, 16, 8, 24, 4 and so on."""
        return [self._kept[index] for index in sorted(range(len(self._kept)), key=lambda i: f"{i:08b}"[::-1])]


def keep_for(calibrator: Any, samples: KeptSamples) -> None:
    calibrator._ortquant_kept = samples


def kept_by(calibrator: Any) -> KeptSamples | None:
    """None unless a fix has asked for them."""
    return getattr(calibrator, "_ortquant_kept", None)
