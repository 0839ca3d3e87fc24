"""One-sided 95% confidence bounds on a mean loss. Whole samples are resampled, as one sample's tokens err together."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

RISK = 0.05
LEAST_SAMPLES = 10  # Fewer say too little about their own spread for a bootstrap.
_RESAMPLES, _VALUES_AT_ONCE = 2000, 2**20
_NORMAL_80, _NORMAL_95, _NORMAL_98 = 0.842, 1.645, 2.054
_MOST_SAMPLES_ADVISED = 10**5


def binomial_bound(errors: float, count: int) -> float:
    """Clopper and Pearson's exact upper bound on a rate of errors. A fraction of an error counts as one."""
    seen = np.arange(math.ceil(errors - 1e-9) + 1)
    if seen[-1] >= count:
        return 1.0
    log_ways = np.concatenate([[0], np.cumsum(np.log((count - seen[:-1]) / seen[1:]))])
    low, high = 0.0, 1.0
    for _ in range(50):
        rate = (low + high) / 2
        chance = np.exp(log_ways + seen * math.log(rate) + (count - seen) * math.log1p(-rate)).sum()
        low, high = (rate, high) if chance > RISK else (low, rate)
    return high


def _mean_and_error(loss: NDArray[Any], weight: NDArray[Any]) -> tuple[Any, Any]:
    """A ratio of sums along the last axis, and its standard error."""
    total = np.maximum(weight.sum(-1), np.finfo(np.float64).tiny)
    with np.errstate(over="ignore", invalid="ignore"):
        mean, count = loss.sum(-1) / total, loss.shape[-1]
        squares = np.square(loss - mean[..., None] * weight).sum(-1)
        return mean, np.sqrt(squares * count / max(count - 1, 1)) / total


@dataclass(frozen=True)
class Losses:
    """A loss and a weight per sample. The mean loss is the ratio of their sums."""

    loss: NDArray[np.float64]
    weight: NDArray[np.float64]
    are_counts: bool = False  # Each loss counts errors among `weight` answers; a negative one counts corrections.

    def __len__(self) -> int:
        return len(self.loss)

    @cached_property
    def mean(self) -> float:
        return float(_mean_and_error(self.loss, self.weight)[0])

    @cached_property
    def _error(self) -> float:
        return float(_mean_and_error(self.loss, self.weight)[1])

    @cached_property
    def _bootstrap_margin(self) -> float:
        """How far above the mean the studentized bootstrap's bound lies. Infinite where too few samples differ."""
        # Losses have long tails, of which a few samples see little. So one more sample is added: as bad as the worst
        # for counts, which have a limit, and otherwise twice as far from the mean.
        excess = self.loss - self.mean * self.weight
        worst = np.argmax(excess)
        added = self.loss[worst] if self.are_counts else self.loss[worst] + excess[worst]
        loss, weight = np.append(self.loss, added), np.append(self.weight, self.weight[worst])
        mean, error = _mean_and_error(loss, weight)
        noise = abs(mean) * 1e-9
        if error <= noise:
            return 0.0
        random, scores = np.random.default_rng(0), []
        rows = min(max(_VALUES_AT_ONCE // len(loss), 1), _RESAMPLES)
        for _ in range(_RESAMPLES // rows):
            picks = random.integers(0, len(loss), (rows, len(loss)))
            means, errors = _mean_and_error(loss[picks], weight[picks])
            with np.errstate(divide="ignore", invalid="ignore"):
                scores.append(np.where(errors > noise, (mean - means) / errors, np.where(means < mean, np.inf, 0)))
        ordered = np.sort(np.concatenate(scores))
        return float(mean - self.mean + max(ordered[int(len(ordered) * (1 - RISK))], _NORMAL_95) * error)

    def _binomial_bound(self, count: int) -> float:
        """Each sample is one trial. Errors and corrections are bounded apart, and their margins add in squares."""
        total = self.weight.sum()
        errors, corrections = (float(np.maximum(sign * self.loss, 0).sum() / total) for sign in (1, -1))
        above = binomial_bound(errors * count, count) - errors
        below = corrections - (1 - binomial_bound((1 - corrections) * count, count))
        return self.mean + math.hypot(above, below)

    def _is_binomial(self, count: int) -> bool:
        """With one answer per sample that is exact, and with no spread among the samples it is all that there is."""
        return self.are_counts and (self.weight.max() == 1 or count < LEAST_SAMPLES or not self._bootstrap_margin)

    def _bound(self, count: int) -> float:
        """The bound that `count` samples like these would give."""
        if self._is_binomial(count):
            return self._binomial_bound(count)
        bound = self.mean + self._bootstrap_margin * math.sqrt(len(self) / count)
        if self.are_counts:
            return min(bound, self._binomial_bound(count))
        if math.isinf(bound):  # Nearly all samples lose the same. The others are rare events, as bad as the worst.
            each = self.loss / np.maximum(self.weight, self.weight.mean() * 1e-9)
            rate = binomial_bound(np.mean(each > np.median(each)) * count, count)
            return self.mean + rate * float(each.max() - each.min())
        return bound

    @cached_property
    def bound(self) -> float:
        """The true mean loss is below this, with 95% confidence. Infinite if the samples are too few to tell."""
        return self._bound(len(self)) if self.are_counts or len(self) >= LEAST_SAMPLES else math.inf

    def forecast(self, count: int, allowed: float, cautious: bool = False) -> float:
        """What the bound on `count` other samples stays below, about 4 times in 5, or if `cautious` 49 in 50.

        Where even a flawless model's bound would not come down to `allowed`, it is the mean's forecast instead.
        """
        drift = (_NORMAL_98 if cautious else _NORMAL_80) * self._error * math.sqrt(1 + len(self) / count)
        if self._is_binomial(count):
            return drift + (self._bound(count) if binomial_bound(0, count) <= allowed else self.mean)
        if len(self) < LEAST_SAMPLES <= count:  # A bootstrap of so few is erratic.
            return drift + self.mean + 2 * _NORMAL_95 * self._error * math.sqrt(len(self) / count)
        return drift + (self._bound(count) if count >= LEAST_SAMPLES else self.mean)

    def samples_needed(self, allowed: float) -> int | None:
        """About how many samples like these bring the bound down to `allowed`. None if no sensible number does."""
        count = max(len(self) + 1, LEAST_SAMPLES)
        while self.mean <= allowed - abs(allowed) * 1e-6 and count < _MOST_SAMPLES_ADVISED:
            if self._bound(count) <= allowed:
                return count
            count = math.ceil(count * 1.1)
        return None
