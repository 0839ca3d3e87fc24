"""The numbers that steer the search."""

from typing import NamedTuple


class Thresholds(NamedTuple):
    # Timings differ by this much from run to run, so a smaller gain is not worth any accuracy. Likewise for sizes.
    same_speed: float = 1.05
    same_size: float = 1.03
    # Raising tensors costs more speed than this, so within it the quieter recipe is the better one to start from.
    same_speed_before_refining: float = 1.15
    much_larger: float = 1.25
    similar_noise: float = 4
    gain_kept_to_be_sure: float = 1 / 2
    most_culprits_at_first: float = 1 / 4
    gap_left_open: float = 1 / 8  # Between too few raised culprits and enough, as a share of the latter.

    # Shares of a model's multiplications that are in Conv nodes.
    mostly_convolutions: float = 0.5
    some_convolutions: float = 0.1

    checked_samples: int = 32
    least_selection: int = 16

    # Shares of the time.
    time_for_one_selection: float = 0.02
    time_for_whole_recipes: float = 0.35
    time_for_ranking: float = 0.25
    most_time_for_verdict: float = 0.35
    most_time_for_timing: float = 1 / 30
    most_time_for_tracing: float = 1 / 15
    verdict_margin: float = 1.3
    equalizing_in_candidates: float = 3  # Roughly how much longer a candidate takes that must equalize first.


THRESHOLDS = Thresholds()
