"""A quantized model is run beside its float model, and a ruined one is quantized again until it is good.

Static quantization is checked on a few of its calibration samples, and dynamic quantization on made-up inputs. A sound
result is left as it is. accuracy/ruin.py draws the line, and remedies.py has the remedies.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice

import numpy as np
from onnx import ModelProto

from ortquant_fixes.accuracy.check import GLANCE, IS_CHECKED, THOROUGH, ChangedModel, Check, limits_for_made_up_inputs
from ortquant_fixes.accuracy.processors import as_on_processor, risky_matrices
from ortquant_fixes.accuracy.ruin import GOOD, RUINED, Damage
from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import feeds
from ortquant_fixes.fixes.hosts.clients import CHECK_INPUTS, job_for
from ortquant_fixes.fixes.hosts.job import JOB, Job
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK, running_retry
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer.repair.remedies import USABLE, Repair
from ortquant_fixes.fixes.quantizer.repair.variants import VariantBuilder, better_arguments, may_leave_nodes_float
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.server import Limits, Settings
from ortquant_fixes.runtime.worker import WorkerError

_MOST_READ = 32
_LARGEST_RUN = 2**32  # Bytes of a float model that is run although the user gave no samples.
_SECONDS_PER_LOOP = 300  # On real samples, only a Loop can run on without end once it is quantized.
_SLOWER, _TIMED_RUNS, _TIMING_SECONDS = 0.8, 9, 0.2
_LEAST_DELAY = 2e-5  # Seconds. Less cannot be told from the cost of a call.
_LOG = logging.getLogger("ortquant_fixes")
_CANNOT_CHECK = (OrtQuantError, WorkerError, OSError, MemoryError)


class _Checker:
    """Measures the results of one job."""

    def __init__(self, job: Job) -> None:
        self.job, self.is_dynamic = job, job.request.mode is Mode.DYNAMIC
        # A dynamic result is judged as an x86 processor without VNNI would run it, whichever this one is.
        self.saturates = True
        self.line = USABLE if self.is_dynamic else RUINED
        size = weights.total_bytes(job.model)
        # Another runtime computes what the file says, whatever this processor's fused kernels make of it.
        level = sessions.NONE if job.request.is_for_another_runtime else sessions.ALL
        self.check = Check(job.model, job.weights, job.samples.samples, level, self._limits())
        if self.is_dynamic and self.check.is_possible and size <= _LARGEST_RUN:
            self.check.make_up_samples(job.model.graph)

    def _limits(self) -> Limits | None:
        if self.is_dynamic:
            return limits_for_made_up_inputs(self.job.model)
        has_loop = any(walk.is_op(node, "Loop") for node in walk.nodes(self.job.model.graph))
        return Limits(_SECONDS_PER_LOOP, 2**62) if has_loop and not sessions.registered_libraries() else None

    def measure(self, plan: Plan, glances: bool = False) -> Damage:
        """Return a result's damage. With `glances`, the first few samples settle it for a clearly sound one."""
        runner, plan.runner = plan.runner if self.check.level == sessions.ALL else None, None
        model = as_on_processor(plan.model, self.job.weights, self.saturates) if self.is_dynamic else plan.model
        changed = ChangedModel(self.check, model, runner if model is plan.model else None)
        if glances and (damage := changed.damage(GLANCE)).score <= self.line / 2 and damage.answers <= GOOD:
            return damage
        return changed.damage(THOROUGH)

    def first_damage(self, plan: Plan) -> Damage:
        """Return the damage of upstream's result. Saturation is left out if the caller has asked for all 8 bits."""
        damage, is_chosen = self.measure(plan, glances=True), "reduce_range" in self.job.request.passed
        if damage.score > self.line and self.is_dynamic and is_chosen:
            self.saturates = False
            return self.measure(plan, glances=True) if risky_matrices(plan.model) else damage
        return damage

    def note_saturation(self, plan: Plan, unsaturated: Damage) -> None:
        """Warn if a result that keeps all 8 bits is ruined where they saturate."""
        if not self.saturates and risky_matrices(plan.model):
            self.saturates = True
            if (damage := self.measure(plan, glances=True)).score > max(RUINED, 2 * unsaturated.score):
                cause = f"With reduce_range=False the weights saturate on x86 processors without VNNI ({damage})"
                plan.note(cause, "for those, pass reduce_range=True")

    def speed(self, model: ModelProto) -> float:
        """Return the float model's time over this one's, on one thread. It decides nothing, and is only told."""
        store, feed, seconds = self.job.weights, self.check.samples[0].feed, []
        for each in (self.job.model, model):
            session, runs = sessions.Session(store.stage(store.set_aside(each)), Settings(sessions.ALL)), list[float]()
            while len(runs) < 2 or (len(runs) < _TIMED_RUNS and sum(runs) < _TIMING_SECONDS):
                runs.append(session.seconds(feed))
            seconds.append(min(runs))
            del session
        return seconds[0] / seconds[1] if seconds[1] > seconds[0] + _LEAST_DELAY else 1


def _read_samples_past_the_cache(job: Job) -> None:
    """Read some samples although the ranges came from a cache, or a rerun would write the ruined model."""
    with suppress(Exception):  # With a cache, upstream does not need the reader to work.
        for feed in islice(feeds(job.unread_reader), _MOST_READ):
            job.samples.offer(feed)


def _note_useless_samples(plan: Plan, job: Job) -> None:
    if job.samples.offered and job.samples.are_blank:
        cause = "Each calibration sample holds only zeros, or another single value"
    elif job.samples.offered > 1 and job.samples.are_copies:
        cause = f"All {job.samples.offered} calibration samples are copies of one"
    else:
        return
    plan.note(f"{cause}, so the ranges may not fit real inputs", "give real samples that differ")


@contextmanager
def _never_failing(plan: Plan) -> Iterator[None]:
    """End the block on an error, and not the user's call. Only an error that nobody foresaw is told."""
    try:
        yield
    except _CANNOT_CHECK as error:
        _LOG.debug("The result could not be checked or repaired further: %s", one_line(error))
    except Exception as error:
        _LOG.debug("The check failed.", exc_info=True)
        plan.note("The check of the result failed, which is a fault to report", f"{error!r:.200}")


def _checker_for(plan: Plan, job: Job) -> _Checker | None:
    """Return None where no check can be made."""
    if job.unread_reader is not None and not job.samples.samples:
        _read_samples_past_the_cache(job)
    _note_useless_samples(plan, job)
    if not job.samples.samples and plan.mode is not Mode.DYNAMIC:
        return None
    checker = _Checker(job)
    return checker if checker.check.is_possible and checker.check.look(GLANCE) else None


def _describe(damage: Damage, checker: _Checker) -> str:
    state = "ruined" if damage.is_ruined else "close to ruin"
    return (
        f"On {'made-up inputs' if checker.is_dynamic else 'the calibration samples'} the result was {state} ({damage})"
    )


def _report(plan: Plan, damage: Damage, checker: _Checker, why: str) -> None:
    if damage.is_ruined:
        _, changes, withheld = better_arguments(checker.job.request)
        cures = [*withheld, *changes, "excluding the most sensitive layers"]
        advice = f"try {', '.join(cures)}. `ortquant-fixes compare` names those, and `ortquant-fixes quantize` searches"
        plan.note(f"{_describe(damage, checker)}, and is written as it is, {why}", advice)


def _costs(result: ModelProto, checker: _Checker, opset: int | None) -> Iterator[str]:
    """Yield sentences on what a repaired result costs. `opset` is that of the ruined one."""
    sizes = [weights.total_bytes(each) for each in (result, checker.job.model)]
    yield f"It has {sizes[0] / sizes[1]:.0%} of the float model's size"
    if walk.default_opset(result) != opset:
        yield f"Its opset was raised from {opset} to {walk.default_opset(result)}, for the scales per channel"
    with suppress(*_CANNOT_CHECK):
        if checker.check.level == sessions.ALL and (speed := checker.speed(result)) < _SLOWER:
            yield f"It is slower than float here, at {speed:.1f} times the speed"


def _adopt(plan: Plan, repair: Repair, damage: Damage, checker: _Checker) -> None:
    result = repair.best
    costs = list(_costs(result.plan.model, checker, walk.default_opset(plan.model)))
    if not checker.job.light_path:
        checker.job.weights.bring_all_in(result.plan.model)
    sort_nodes(result.plan.graph)
    if result.damage.is_ruined:
        costs.insert(0, "Int8 weights alone leave about as much, so these inputs likely overstate the error")
    plan.adopt(result.plan)
    _note_useless_samples(plan, checker.job)
    outcome = "a repair brings it only" if result.damage.is_ruined else "is repaired"
    plan.note(
        f"{_describe(damage, checker)}, and {outcome} to {result.damage.figure} on them",
        ". ".join(
            [
                ", ".join(repair.builder.describe(result.variant)),
                *costs,
                f"ORTQUANT_FIXES_SKIP={RUINED_RESULTS.name} turns this off",
            ]
        ),
    )


def _repair(plan: Plan, damage: Damage, checker: _Checker) -> Damage:
    """Put a repaired result in the plan if one is found, and return the damage of what the plan then holds."""
    repair, samples = (
        Repair(VariantBuilder(plan, checker.job), damage, checker.check, checker.measure),
        checker.job.samples,
    )
    with _never_failing(plan):  # The best result so far still counts.
        repair.run(samples_are_blank=bool(samples.offered) and samples.are_blank)
    if repair.has_succeeded:
        _adopt(plan, repair, damage, checker)
        return repair.best.damage
    if not may_leave_nodes_float(checker.job.request):
        _report(plan, damage, checker, "as your arguments rule out a repair")
    # Made-up inputs on which no int8 model does much better say nothing about this one.
    elif not checker.is_dynamic or damage.score > repair.bound(RUINED):
        _report(plan, damage, checker, "as no repair was found")
    return damage


def _check(may_repair: bool, plan: Plan) -> None:
    if running_retry() or plan.load_error or not IS_CHECKED.get():
        return
    with _never_failing(plan), job_for(plan) as job, weights.using(job.weights if job else None):
        if job and (checker := _checker_for(plan, job)):
            if (damage := checker.first_damage(plan)).score > checker.line and may_repair:
                damage = _repair(plan, damage, checker)
            else:
                _report(plan, damage, checker, "because a subclass or a patch controls the quantizer")
            checker.note_saturation(plan, damage)


def _probe() -> bool:
    """One channel's weights are a thousand times the others', and a later node makes up for that."""
    sizes = np.array([1000] + [1] * 15, np.float32)
    weight = np.random.default_rng(0).standard_normal((16, 16)).astype(np.float32) * sizes
    text = "g (float[8, 16] x) => (float[8, 16] y) { h = MatMul(x, w)  y = Div(h, sizes) }"
    source = probing.model(text, w=weight, sizes=sizes)
    return probing.differs(source, probing.static(source), optimize=True)


RUINED_RESULTS = Fix(
    name="ruined-results",
    fault="With their default arguments, static and dynamic quantization ruin the accuracy of many models without a "
    "warning.",
    probe=_probe,
    cure=(JOB, CHECK_INPUTS, Step(CHECK, partial(_check, True))),
    yields_to=(seams.QUANTIZER, seams.RANGE_GIVERS),
    fallback=(JOB, CHECK_INPUTS, Step(CHECK, partial(_check, False))),
    needs=("default-session", "bad-samples"),
)
