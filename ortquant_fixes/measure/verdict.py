"""Say whether a target is met, and never more than the samples show."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ortquant_fixes.errors import listing
from ortquant_fixes.measure.bounds import LEAST_SAMPLES, rarest_seen
from ortquant_fixes.measure.evaluation import Evaluation
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.measure.timing import Speed

MET, NOT_SHOWN, MISSED = "met", "not shown", "missed"
_BEST_FIRST = (MET, NOT_SHOWN, MISSED)


@dataclass(frozen=True)
class Verdict:
    outcome: str
    reasons: str
    score: float | None = None
    bound: float | None = None
    samples_needed: int | None = None

    @property
    def text(self) -> str:
        return f"Target {self.outcome}: {self.reasons}"

    def also(self, outcome: str, reason: str) -> Verdict:
        """Return the verdict with one more condition. The worse outcome holds."""
        worse = max(self.outcome, outcome, key=_BEST_FIRST.index)
        return replace(self, outcome=worse, reasons=f"{self.reasons} {reason}")


def _figure(value: float, target: float) -> str:
    """Format a value with enough digits to tell it from the target."""
    digits = next((digits for digits in range(4, 12) if f"{value:.{digits}g}" != f"{target:.{digits}g}"), 4)
    return f"{value:.{digits}g}"


def resized_note(evaluation: Evaluation) -> str:
    outputs = listing([f"{name!r} in {count}" for name, count in evaluation.resized.items()])
    return (
        f"An output's length differs from float's ({outputs} of {evaluation.samples} samples), so its values cannot "
        "be compared. Judge it with a metric of your own, or choose other outputs with --outputs."
    )


def ruin_note(ruined: Mapping[str, str]) -> str:
    return f"It ruins the output {listing([f'{name!r} ({figure})' for name, figure in ruined.items()], 3)}."


def _shown_target(target: Target, bound: float | None) -> str:
    """Return a sentence on the nearest round target that the bound reaches, or an empty text."""
    if bound is None:
        return ""
    gap = abs(1 - bound) if 0 < bound < 1 and not target.metric.lower_is_better else abs(bound)
    digits = min(max(1 - math.floor(math.log10(gap or 1)), 1), 12)
    value = (math.ceil if target.metric.lower_is_better else math.floor)(bound * 10**digits) / 10**digits
    if not target.metric.accepts(value):
        return ""
    return f"These samples do show {'a target of ' if target.own else f'{target.name}='}{value:.12g}."


def judge_accuracy(target: Target, evaluation: Evaluation, is_held_out: bool = True) -> Verdict:
    if not evaluation.losses:
        nothing = f"no sample could be judged by {target.name}."
        return Verdict(
            NOT_SHOWN, f"{target.name} is unknown. {resized_note(evaluation)}" if evaluation.resized else nothing
        )
    score, bound = target.score(evaluation.loss), target.score(evaluation.bound) if is_held_out else None
    if score is None:
        return Verdict(MISSED, f"{target.name} is not a finite number.")
    side = "most" if target.metric.lower_is_better else "least"
    sure = "" if bound is None else f" (at {side} {_figure(bound, target.value)} with 95% confidence)"
    reasons = (
        f"{target.name} is {_figure(score, target.value)}{sure} on {evaluation.samples} samples, "
        f"and the target is {target.value:g}."
    )
    if evaluation.loss > target.allowed_loss:
        return Verdict(MISSED, reasons, score, bound)
    if is_held_out and evaluation.bound <= target.allowed_loss:
        rare = f"A kind of input that is rarer than 1 in {rarest_seen(evaluation.samples)} can have been missed."
        return Verdict(MET, f"{reasons} {rare}", score, bound)
    needed = None
    counts = [(each.samples_needed(target.allowed_loss), len(each)) for each in evaluation.losses]
    if all(count for count, _ in counts):  # A loss may stand for several samples.
        needed = max((count or 0) * evaluation.samples // length for count, length in counts)
    more = f"{LEAST_SAMPLES} or more" if evaluation.samples < LEAST_SAMPLES else "more"
    advice = _shown_target(target, bound) or f"A useful bound needs {more} held-out samples."
    return Verdict(NOT_SHOWN, f"{reasons} {advice}", score, bound, needed)


def judge_speed(speed: Speed) -> tuple[str, str]:
    """Return the outcome for being at least as fast as float, and a sentence on the speed."""
    pace = f"It runs at {speed.ratio:.2f}x the speed of float ({speed.low:.2f} to {speed.high:.2f})"
    if speed.ratio < 1:
        return MISSED, f"{pace}, so it is slower than float."
    return (NOT_SHOWN, f"{pace}, so it may be no faster.") if speed.low < 1 else (MET, f"{pace}.")
