"""Let the held-out samples confirm the search's finalists, from the safest to the cheapest.

The order is fixed beforehand, and the first that falls short ends it. So a false "met" needs the first finalist that
truly misses the target to pass, and is as rare as with one model alone. This is known as fixed-sequence testing.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ortquant_fixes.measure.evaluation import Evaluation
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.measure.verdict import MET, MISSED, judge_accuracy
from ortquant_fixes.search.strategy import Candidate


def confirm(
    finalists: Sequence[Candidate],
    best: Candidate,
    evaluate: Callable[[Candidate], Evaluation],
    target: Target,
    deadline: float,
) -> tuple[Candidate, Evaluation]:
    """The last finalist that does as well as the first. Only "met", with time to spare, leads past `best`."""
    first_outcome = None
    for candidate in finalists:
        start = time.monotonic()
        evaluation = evaluate(candidate)
        outcome = MISSED if evaluation.ruined else judge_accuracy(target, evaluation).outcome
        first_outcome = first_outcome or outcome
        if outcome != first_outcome:
            break
        confirmed = candidate, evaluation
        seconds = time.monotonic() - start
        has_time = time.monotonic() + seconds <= deadline
        if outcome == MISSED or (candidate is best and not (outcome == MET and has_time)):
            break
    return confirmed
