"""Which ranges of values can become a quantization scale."""

from __future__ import annotations

from typing import Any

import numpy as np

# Masks use a type's lowest value, or a fraction of it. No real activation comes near these.
_FLOAT32_LIMIT, _FLOAT16_LIMIT = 1e30, 6e4


def is_scalable(low: Any, high: Any) -> bool:
    """False for NaN, for infinities and for values near the limit of their type."""
    low, high = np.asarray(low), np.asarray(high)
    limit = _FLOAT16_LIMIT if low.dtype == np.float16 else _FLOAT32_LIMIT
    return all(abs(value) < limit for value in (*low.ravel().tolist(), *high.ravel().tolist()))
