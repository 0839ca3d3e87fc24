"""The result of `quantize_static` is run on a few calibration samples, and a ruined one is made again until it is good.

A sound result is left as it is. accuracy/ruin.py draws the line, and repair.py has the ways to repair.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ortquant_fixes.accuracy.ruin import GOOD_DB, RUINED_DB, Clarity, Trial, Yardstick
from ortquant_fixes.accuracy.sensitivity import layer_noises
from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import feeds
from ortquant_fixes.fixes.hosts.context import bound
from ortquant_fixes.fixes.hosts.job import JOB, RUNNING_JOB, Job, job_of
from ortquant_fixes.fixes.hosts.kept_samples import KEEPING
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK, quantize_again
from ortquant_fixes.fixes.quantizer.checks.repair import Candidate, Repairs
from ortquant_fixes.patching.fix import Fix, Kind, Patch, Step
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_FIRST_LOOK, _FULL_LOOK = 3, 8  # Samples. The first look settles it for a result that is well clear of the line.
_CLEAR_DB = 2.0
_MOST_READ = 32
_ENOUGH_VALUES = 1024  # With fewer in an output over those samples, more samples are taken.
_MOST_BUDGETS, _MARGIN = 4, 0.85


class _Outcome(NamedTuple):
    clarity: Clarity
    plan: Plan
    changes: list[str]


class _Judge:
    def __init__(self, job: Job) -> None:
        self.yardstick = Yardstick(job.model, job.weights, job.samples.spread())
        # Another runtime computes what the file says, whatever this processor's fused kernels make of it.
        self.level = sessions.NONE if job.request.is_for_another_runtime else sessions.ALL
        needed = math.ceil(_ENOUGH_VALUES / self.yardstick.fewest_values())
        self.first_look, self.full_look = max(_FIRST_LOOK, needed), max(_FULL_LOOK, needed)

    def clarity(self, plan: Plan, is_first: bool = False) -> Clarity:
        runner, plan.runner = plan.runner if self.level == sessions.ALL else None, None
        try:
            trial = Trial(self.yardstick, plan.model, self.level, runner)
            noises = trial.noises(0, self.first_look)
            if not is_first or self.yardstick.clarity(noises).db < RUINED_DB + _CLEAR_DB:
                noises += trial.noises(self.first_look, self.full_look)
        except OrtQuantError as error:
            return Clarity(-math.inf, str(error).removesuffix(" Check the data."))
        if is_first and self.yardstick.clarity(noises).db < RUINED_DB:
            self.yardstick.ignore_random_outputs()
        return self.yardstick.clarity(noises)


def _keep_samples(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> Any:
    job = job_of(calibrator)
    with bound(KEEPING, job.samples if job else None):
        return proceed(calibrator, *args, **kwargs)


def _read_samples_past_the_cache(job: Job) -> None:
    """Otherwise a rerun would write the ruined model that the first run had repaired."""
    with suppress(Exception):  # With a cache, upstream does not need the reader to work.
        for feed in islice(feeds(job.unread_reader), _MOST_READ):
            job.samples.offer(feed)


def _find_ruin(plan: Plan) -> tuple[Job, _Judge, Clarity] | None:
    job = RUNNING_JOB.get()
    if job is None or job.retry or plan.load_error:
        return None
    if job.unread_reader is not None and not job.samples.spread():
        _read_samples_past_the_cache(job)
    if not job.samples.spread():
        return None
    try:
        judge = _Judge(job)
        clarity = judge.clarity(plan, is_first=True)
    except OrtQuantError:  # The float model needs another execution provider.
        return None
    return (job, judge, clarity) if clarity.db < RUINED_DB else None


def _outcome(repairs: Repairs, judge: _Judge, candidate: Candidate) -> _Outcome:
    try:
        other = quantize_again(repairs.plan, repairs.job, candidate.retry)
    except (ValueError, AssertionError) as error:  # How upstream refuses a model for some arguments.
        return _Outcome(Clarity(-math.inf, one_line(error)), repairs.plan, [])
    return _Outcome(judge.clarity(other), other, candidate.changes)


def _outcomes(repairs: Repairs, judge: _Judge) -> Iterator[_Outcome]:
    """Ever more careful results. Each still has a quantized layer, if the model has any."""
    outcome = partial(_outcome, repairs, judge)
    if repairs.arguments:
        yield outcome(repairs.better_scales())
    if not repairs.may_leave_nodes_float:
        return
    yield (last := outcome(repairs.only_layers()))
    if len(repairs.layers) < 2:
        return
    try:
        noises = layer_noises(repairs.job.model, repairs.roundings(), judge.yardstick, judge.full_look)
    except OrtQuantError:  # One layer's rounding alone makes the model fail, or the CPU lacks a kernel for it.
        return
    allowed, left_out = Clarity(GOOD_DB, "").noise, list[str]()
    for _ in range(_MOST_BUDGETS):
        # The noises add up only roughly, so the budget is set by how the last result compared with their sum.
        predicted = sum(noise for key, noise in noises.items() if key not in left_out)
        budget = _MARGIN * min(allowed, predicted * min(allowed / last.clarity.noise, 1) if left_out else predicted)
        if (more := repairs.most_harmful(noises, budget)[: len(noises) - 1]) == left_out:
            return
        yield (last := outcome(repairs.only_layers(left_out := more)))


def _describe(clarity: Clarity) -> str:
    if clarity.db == -math.inf:
        return f"The result was ruined ({clarity.where})"
    figure = (
        f"{min(clarity.db, RUINED_DB - 0.1):.1f} dB"
        if clarity.db > -100
        else "values that are not finite, or another shape"
    )
    return f"The result was ruined ({figure} in {clarity.where}; it takes {RUINED_DB:.0f} dB to be of use)"


def _repair(plan: Plan) -> None:
    if (ruin := _find_ruin(plan)) is None:
        return
    job, judge, clarity = ruin
    repairs, best = Repairs(plan, job), _Outcome(clarity, plan, [])
    for outcome in _outcomes(repairs, judge):
        best = max(best, outcome, key=lambda each: each.clarity.db)
        if best.clarity.db >= GOOD_DB:
            break
    is_ruled_out = repairs.withheld or not repairs.may_leave_nodes_float
    if best.clarity.db < RUINED_DB and not is_ruled_out:
        best = _outcome(repairs, judge, repairs.only_layers(list(repairs.layers)))
        best = best._replace(changes=["every layer left in float, as none bears quantization"])
    if best.clarity.db < RUINED_DB:
        _report(plan, clarity, repairs, "as your arguments rule out a repair" if is_ruled_out else "as no repair helps")
        return
    plan.adopt(best.plan)
    plan.note(
        f"{_describe(clarity)}, and is repaired to {min(best.clarity.db, 99):.1f} dB",
        f"{', '.join(best.changes)}. ORTQUANT_FIXES_SKIP={FIX.name} turns this off",
    )


def _report(plan: Plan, clarity: Clarity, repairs: Repairs, why: str) -> None:
    cures = [*repairs.withheld, *repairs.changes, "only Conv, Gemm and MatMul, with the most harmful ones excluded"]
    plan.note(
        f"{_describe(clarity)}, and is written as it is, {why}",
        f"try {', '.join(cures)}. `ortquant-fixes compare` names those, and `ortquant-fixes quantize` searches",
    )


def _only_report(plan: Plan) -> None:
    if ruin := _find_ruin(plan):
        _report(plan, ruin[2], Repairs(plan, ruin[0]), "as other code has a part in it")


def _probe() -> bool:
    """One channel's weights are a thousand times the others', and a later node makes up for that."""
    sizes = np.array([1000] + [1] * 15, np.float32)
    weight = np.random.default_rng(0).standard_normal((16, 16)).astype(np.float32) * sizes
    text = "g (float[8, 16] x) => (float[8, 16] y) { h = MatMul(x, w)  y = Div(h, sizes) }"
    source = probing.model(text, w=weight, sizes=sizes)
    return probing.differs(source, probing.static(source), optimize=True)


_SAMPLES = JOB, Patch(seams.MINMAX_COLLECT, _keep_samples), Patch(seams.HISTOGRAM_COLLECT, _keep_samples)
FIX = Fix(
    name="ruined-results",
    kind=Kind.CORRECTNESS,
    fault="With its default arguments, static quantization ruins many a model without a word.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(*_SAMPLES, Step(CHECK, _repair)),
    yields_to=(seams.QUANTIZER, seams.RANGE_GIVERS),
    fallback=(*_SAMPLES, Step(CHECK, _only_report)),
    needs=("default-session", "bad-samples"),
)
