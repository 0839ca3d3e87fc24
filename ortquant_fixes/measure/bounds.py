"""One-sided 95% confidence bounds on a mean loss. Whole samples are resampled, as one sample's tokens err together."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

RISK = 0.05
LEAST_SAMPLES = 10  # Fewer say too little about their own spread for a bootstrap.
_RESAMPLES, _VALUES_AT_ONCE = 2000, 2**20
_NORMAL_95, _NORMAL_99 = 1.645, 2.326
_LEAST_ERRING = 5
_TAIL, _MOST_BEYOND_WORST = 4, 25  # benchmarks/verdicts.py shows what these are worth.
_OUTLIER_FACTOR = 20
_MOST_SAMPLES_ADVISED = 10**5


def binomial_bound(errors: float, count: int) -> float:
    """Return the exact (Clopper-Pearson) upper bound on an error rate. A fraction of an error counts as one."""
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


def rarest_seen(count: int) -> int:
    """Return the N for which `count` samples include, with 95% confidence, a kind of input that makes up 1 in N."""
    return math.floor(1 / binomial_bound(0, count))


@dataclass(frozen=True)
class Losses:
    """A loss and a weight per sample. The mean loss is the ratio of their sums."""

    loss: NDArray[np.float64]
    weight: NDArray[np.float64]
    are_counts: bool = False  # Each loss counts errors among `weight` answers; a negative one counts corrections.

    def __len__(self) -> int:
        return len(self.loss)

    @cached_property
    def _total_weight(self) -> float:
        return float(max(self.weight.sum(), np.finfo(np.float64).tiny))

    @cached_property
    def mean(self) -> float:
        return float(self.loss.sum()) / self._total_weight

    @cached_property
    def _error(self) -> float:
        """Return the standard error of the mean."""
        if not math.isfinite(self.mean):
            return math.inf
        squares = np.square(self.loss - self.mean * self.weight).sum()
        return math.sqrt(squares * len(self) / max(len(self) - 1, 1)) / self._total_weight

    def _unseen_loss(self) -> float:
        """Estimate the loss, per unit of weight, of a bad sample that these samples may have missed.

        It lies far out on the tail that the median and the 90th percentile suggest. Positive losses can differ by
        orders of magnitude, because clipping is rare and costly, so their tail is extrapolated on a log scale.
        """
        each = self.mean + (self.loss - self.mean * self.weight) / np.maximum(self.weight, self.weight.mean())
        least, median, high, worst = np.quantile(each, [0, 0.5, 0.9, 1])
        if self.are_counts:
            return float(min(max(median + _TAIL * (high - median), worst), 1))
        if least >= 0 and median > 0:
            log_factor = min(_TAIL * math.log(high / median), math.log(_MOST_BEYOND_WORST * worst / median))
            return float(max(median * math.exp(log_factor), worst))
        return float(max(median + _TAIL * (high - median), worst))

    def _bootstrap(self, unseen: float, repeats: float = 1) -> float:
        """Return the bound of a Bayesian bootstrap over the samples, each taken `repeats` times, and an unseen one."""
        weight = np.append(self.weight, self.weight.mean())
        loss = np.append(self.loss, unseen * weight[-1])
        random, means = np.random.default_rng(0), []
        rows = min(max(_VALUES_AT_ONCE // len(loss), 1), _RESAMPLES)
        times = 1 if repeats == 1 else np.append(np.full(len(self), repeats), 1)
        for _ in range(_RESAMPLES // rows):
            shares = random.standard_gamma(times, (rows, len(loss)))
            means.append(shares @ loss / (shares @ weight))
        return float(np.quantile(np.concatenate(means), 1 - RISK))

    @cached_property
    def _bootstrap_margin(self) -> float:
        """Return how far the bootstrap's bound lies above the mean."""
        if self._error <= abs(self.mean) * 1e-9 or math.isinf(self._error):
            return self._error
        return max(self._bootstrap(self._unseen_loss()) - self.mean, _NORMAL_95 * self._error)

    def _binomial_bound(self, count: int) -> float:
        """Return the exact bound with one trial per sample. Errors and corrections are bounded separately."""
        total = self.weight.sum()
        errors, corrections = (float(np.maximum(sign * self.loss, 0).sum() / total) for sign in (1, -1))
        above = binomial_bound(errors * count, count) - errors
        below = corrections - (1 - binomial_bound((1 - corrections) * count, count))
        return self.mean + math.hypot(above, below)

    def _is_binomial(self, count: int) -> bool:
        """Return whether to use the binomial bound: with one answer per sample, or too few errors to resample."""
        is_too_little = count < LEAST_SAMPLES or np.count_nonzero(self.loss > 0) < _LEAST_ERRING
        return self.are_counts and bool(self.weight.max() == 1 or is_too_little)

    def _bound(self, count: int) -> float:
        """Return the bound that `count` samples like these would give."""
        if self._is_binomial(count):
            return self._binomial_bound(count)
        bound = self.mean + self._bootstrap_margin * math.sqrt(len(self) / count)
        return min(bound, self._binomial_bound(count)) if self.are_counts else bound

    @cached_property
    def bound(self) -> float:
        """Return the 95% upper bound on the true mean loss, or infinity if there are too few samples."""
        return self._bound(len(self)) if self.are_counts or len(self) >= LEAST_SAMPLES else math.inf

    def drift(self, count: int) -> float:
        """Return the standard deviation of the difference between this mean and that of `count` other samples."""
        return self._error * math.sqrt(1 + len(self) / count)

    def forecast(self, count: int, allowed: float) -> float:
        """Return a value that the bound on `count` other samples nearly always stays below.

        The margin is wide, because worse samples also spread more, and a search picks the luckiest of many forecasts.
        Where even a flawless model's bound would not come down to `allowed`, the mean is forecast instead of the bound.
        """
        drift = _NORMAL_99 * self.drift(count)
        if self._is_binomial(count):
            return drift + (self._bound(count) if binomial_bound(0, count) <= allowed else self.mean)
        if len(self) < LEAST_SAMPLES <= count:  # A bootstrap of so few is erratic.
            return drift + self.mean + 2 * _NORMAL_95 * self._error * math.sqrt(len(self) / count)
        return drift + (self._bound(count) + self._outlier_allowance(count) if count >= LEAST_SAMPLES else self.mean)

    def _outlier_allowance(self, count: int) -> float:
        """Return how much one sample that is far worse than these would add to the bound on `count` others."""
        is_amount = not self.are_counts and self.loss.min() >= 0
        return self.mean * _OUTLIER_FACTOR * binomial_bound(0, count) if is_amount else 0

    def samples_needed(self, allowed: float) -> int | None:
        """Estimate how many samples bring the bound down to `allowed`. Return None if no practical number does."""
        counts = range(max(len(self) + 1, LEAST_SAMPLES), len(self) + _MOST_SAMPLES_ADVISED)
        if self.mean > allowed - abs(allowed) * 1e-6 or self._bound(counts[-1]) > allowed:
            return None
        return counts[0] + bisect.bisect_left(counts, True, key=lambda count: self._bound(count) <= allowed)


@dataclass(frozen=True)
class Shares(Losses):
    """Counts of wrong objects, characters or pixels, of which one sample can have few or many."""

    are_counts: bool = True
    unseen_share: float = 1  # How wrong a kind of sample can be that none of these suggests.
    largest_share: float = 1  # A word error rate can exceed 1, as when a model repeats itself.

    def _is_binomial(self, count: int) -> bool:
        return count < LEAST_SAMPLES or bool(self.weight.max() == 1)

    def _resampled_bound(self, count: int) -> float:
        """Return the bootstrap's bound, with an unseen sample that has two or three times the worst one's errors."""
        repeats, factor = count / len(self), 3 if count < 2 * LEAST_SAMPLES else 2
        unseen = min(factor * float(self.loss.max()) * len(self) / self._total_weight, self.largest_share)
        normal = self.mean + _NORMAL_95 * self._error / math.sqrt(repeats)
        return min(max(self._bootstrap(unseen, repeats), normal), self.largest_share)

    def _least_bound(self, count: int) -> float:
        """Return a flawless model's exact bound if too few samples have errors for a bootstrap, and else 0."""
        is_too_little = np.count_nonzero(self.loss) * count / len(self) < _LEAST_ERRING
        return self.unseen_share * binomial_bound(0, count) if is_too_little else 0

    def _bound(self, count: int) -> float:
        if self._is_binomial(count):
            return self._binomial_bound(count)
        return max(self._resampled_bound(count), self._least_bound(count))

    def forecast(self, count: int, allowed: float) -> float:
        """Forecast the bound without `_least_bound`, which is the same for all accurate models and so ranks none."""
        if self._is_binomial(count):
            return super().forecast(count, allowed)
        return self._resampled_bound(count) + _NORMAL_99 * self.drift(count)
