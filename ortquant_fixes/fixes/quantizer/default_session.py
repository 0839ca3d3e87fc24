"""A quantized model loads in a session with the default options, if its float model does.

onnx's checker passes many models that onnxruntime's optimizer then fails on, and which ones differs between releases.
So the result is loaded. If that fails, `MAKE_LOADABLE` steps try their repairs. If it still fails, the model is
quantized again with the nodes of some types left in float: as few types as it takes.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from onnx import ModelProto, TensorProto

from ortquant_fixes.accuracy.check import open_runner
from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import JOB, RUNNING_JOB, Job, Retry
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK, MAKE_LOADABLE, quantize_again
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.patching.selection import steps
from ortquant_fixes.runtime import sessions

_REASON = "a default session of this onnxruntime would not load it quantized"


def _load_error(model: ModelProto, job: Job, level: Any = sessions.ALL) -> str | None:
    error = sessions.load_error(job.weights.stage(job.weights.set_aside(model)), level)
    return None if error is None else one_line(error)


def _error_after_repairs(model: ModelProto, job: Job, error: str | None) -> str | None:
    """Try the repairs on a model that fails to load with `error`, and return the error that is left."""
    for repair in steps(MAKE_LOADABLE):
        if error and repair(model):
            error = _load_error(model, job)
    return error


def _with_float_types(plan: Plan, job: Job, op_types: Collection[str]) -> Plan | None:
    """Quantize again with nodes of these types in float. Return None if that result does not load either."""
    nodes = (node for node in job.request.wanted_nodes(job.model) if node.op_type in op_types)
    other = quantize_again(plan, job, Retry(left_float=dict.fromkeys(map(plan.key, nodes), _REASON)))
    return None if other.load_error else other


def _with_fewest_float_types(plan: Plan, job: Job, error: str) -> Plan | None:
    """Add types until it loads, first those that the error names and last the heavy ones. Then drop needless ones."""
    types = sorted(
        {node.op_type for node in plan.wanted}, key=lambda op: (op in HEAVY, op.lower() not in error.lower(), op)
    )
    for count in range(1, len(types) + 1):
        chosen = types[:count]
        if best := _with_float_types(plan, job, chosen):
            for op_type in types[: count - 1]:
                fewer = [other for other in chosen if other != op_type]
                if better := _with_float_types(plan, job, fewer):
                    best, chosen = better, fewer
            return best
    return None


def _has_eight_bits(plan: Plan) -> bool:
    return {plan.request.weight_type, plan.request.activation_type} <= {TensorProto.INT8, TensorProto.UINT8}


def _first_error(plan: Plan, job: Job) -> str | None:
    """Open the result. If it will be run next, it gets a full session, which is kept."""
    if job.samples.samples or (job.retry and job.retry.is_run):
        with suppress(OrtQuantError):
            plan.runner = open_runner(plan.model, job.weights, "the result", sessions.ALL)
            return None
    return _load_error(plan.model, job)


def _lasting_error(plan: Plan, job: Job) -> str | None:
    """Return why the result does not load though the float model does, unless a repair of it helps."""
    try:
        error = plan.load_error = _first_error(plan, job)
    except OSError:  # There is no room for a scratch copy, which must not cost the user the model.
        return None
    if error is None or _load_error(job.model, job):
        return None
    if "NOT_IMPLEMENTED" in error and not _has_eight_bits(plan) and _load_error(plan.model, job, sessions.NONE):
        plan.note("Only another execution provider can run the result, as the CPU's lacks a kernel", error)
        return None
    if _error_after_repairs(repaired := copy_of(plan.model), job, error):
        return error
    plan.replace_model(repaired)
    return None


def _check(plan: Plan) -> None:
    job = RUNNING_JOB.get()
    if job is None or (error := _lasting_error(plan, job)) is None or job.retry:
        return
    if (best := _with_fewest_float_types(plan, job, error)) is None:
        raise OrtQuantError(
            f"onnxruntime cannot load the quantized model, so nothing was written: {error} "
            f"If it is meant for another runtime, skip this check with ORTQUANT_FIXES_SKIP={DEFAULT_SESSION.name}."
        )
    plan.adopt(best)


def _repair_or_warn(plan: Plan) -> None:
    """Someone else's result is not made again, and may be meant for another runtime."""
    if (job := RUNNING_JOB.get()) and (error := _lasting_error(plan, job)):
        plan.note("The result does not load in a default session, and other code has a part in it", error)


def _probe() -> bool:
    source = probing.model("g (float16[2, 4] x) => (float16[2, 8] y) { y = Concat<axis = 1>(x, x) }", 19, 9)
    unsigned = seams.upstream().QuantType.QUInt8
    return probing.differs(source, probing.static(source, activation_type=unsigned), optimize=True)


DEFAULT_SESSION = Fix(
    name="default-session",
    fault="The result passes the checker, but does not load in a session with the default options.",
    probe=_probe,
    cure=(JOB, Step(CHECK, _check)),
    yields_to=seams.NODE_WRITERS,
    fallback=(JOB, Step(CHECK, _repair_or_warn)),
    needs=("captured-pairs",),
)
