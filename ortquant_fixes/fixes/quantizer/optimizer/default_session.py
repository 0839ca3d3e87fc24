"""A quantized model loads in a session with the default options, if its float model does.

onnx's checker passes many models that onnxruntime's optimizer then fails on, and which ones differs between releases.
So the result is loaded. If that fails, `MAKE_LOADABLE` steps try their repairs. If it still fails, the model is
quantized again with the nodes of some types left in float: as few types as it takes.
"""

from __future__ import annotations

from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

from onnx import ModelProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, collecting, one_line
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import bound
from ortquant_fixes.fixes.hosts.job import JOB, RUNNING_JOB, Job
from ortquant_fixes.fixes.hosts.plan import Plan, copy_of_ranges
from ortquant_fixes.fixes.hosts.planner import CHECK, MAKE_LOADABLE, PLAN, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.patching.selection import steps
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES, release_is

_HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "Attention")
_PLAIN = (
    "QuantizeLinear",
    "DequantizeLinear",
    "Conv",
    "Gemm",
    "Add",
    "Relu",
    "MaxPool",
    "GlobalAveragePool",
    "Flatten",
)
_SETTINGS = ("per_channel", "reduce_range", "mode", "static", "weight_qType", "activation_qType")
_LISTS = ("nodes_to_quantize", "nodes_to_exclude", "op_types_to_quantize", "extra_options")
# During another try, the operator types to leave in float.
_LEFT_FLOAT: ContextVar[Collection[str] | None] = ContextVar("ortquant_fixes.float_types", default=None)


def _load_error(model: ModelProto, job: Job, level: Any = sessions.ALL) -> str | None:
    """The weights are mapped from their file, and never packed."""
    path, settings = job.weights.stage(job.weights.set_aside(model)), sessions.options_for_loading(level)
    settings.intra_op_num_threads = 1
    try:
        sessions.open_session(path, settings)
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class.
        return one_line(error)
    return None


def _error_after_repairs(model: ModelProto, job: Job, error: str | None) -> str | None:
    """`error` is that of the model as it stands."""
    for repair in steps(MAKE_LOADABLE):
        if error and repair(model):
            error = _load_error(model, job)
    return error


def _remember(plan: Plan) -> None:
    plan.state[FIX.name] = copy_of_ranges(plan.quantizer.tensors_range)  # Upstream is about to adjust them.


def _keep_float(plan: Plan) -> None:
    for node in list(plan.wanted):
        if node.op_type in (_LEFT_FLOAT.get() or ()):
            plan.keep_float(node, "a default session of this onnxruntime would not load it quantized")


def _quantize_again(plan: Plan, job: Job, float_types: Collection[str]) -> Plan | None:
    """None if that result does not load either."""
    given = vars(plan.quantizer)
    settings, lists = ([given[name] for name in names if name in given] for names in (_SETTINGS, _LISTS))
    with bound(_LEFT_FLOAT, float_types), collecting():
        quantizer = type(plan.quantizer)(copy_of(job.model), *settings, copy_of_ranges(plan.state[FIX.name]), *lists)
        other = root_plan(quantizer)
        quantizer.quantize_model()
    result = quantizer.model.model
    return None if _error_after_repairs(result, job, _load_error(result, job)) else other


def _with_fewest_float_types(plan: Plan, job: Job, error: str) -> Plan | None:
    """Add types until it loads, first those that the error names and last the heavy ones. Then drop needless ones."""
    types = sorted(
        {node.op_type for node in plan.wanted}, key=lambda op: (op in _HEAVY, op.lower() not in error.lower(), op)
    )
    for count in range(1, len(types) + 1):
        chosen = types[:count]
        if best := _quantize_again(plan, job, chosen):
            for op_type in types[: count - 1]:
                fewer = [other for other in chosen if other != op_type]
                if better := _quantize_again(plan, job, fewer):
                    best, chosen = better, fewer
            return best
    return None


def _is_known_to_load(plan: Plan) -> bool:
    """On a deep graph the load takes as long as the rest of the job, so the plainest networks are spared it."""
    request = plan.request
    has_plain_options = plan.mode is Mode.QDQ and not request.extra and not request.included and not request.excluded
    has_plain_types = _has_eight_bits(plan) and TensorProto.FLOAT16 not in plan.types.values()
    is_tested = plan.opset < 21 and release_is("<1.33")
    has_plain_nodes = all(walk.is_op(node, *_PLAIN) for node in plan.graph.node)
    return has_plain_options and has_plain_types and is_tested and has_plain_nodes


def _has_eight_bits(plan: Plan) -> bool:
    return {plan.request.weight_type, plan.request.activation_type} <= {TensorProto.INT8, TensorProto.UINT8}


def _lasting_error(plan: Plan, job: Job) -> str | None:
    """Why the result does not load, though the float model does. If a repair helps, it is made instead."""
    error = _load_error(plan.model, job)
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
    if job is None or _LEFT_FLOAT.get() is not None or _is_known_to_load(plan):
        return
    if (error := _lasting_error(plan, job)) is None:
        return
    if (best := _with_fewest_float_types(plan, job, error)) is None:
        raise OrtQuantError(
            f"onnxruntime cannot load the quantized model, so nothing was written: {error} "
            f"If it is meant for another runtime, skip this check with ORTQUANT_FIXES_SKIP={FIX.name}."
        )
    plan.adopt(best)


def _repair_or_warn(plan: Plan) -> None:
    """Someone else's result is not made again, and may be meant for another runtime."""
    if (job := RUNNING_JOB.get()) and (error := _lasting_error(plan, job)):
        plan.note("The result does not load in a default session, and other code has a part in it", error)


def _probe() -> bool:
    source = probing.model("g (float16[2, 4] x) => (float16[2, 8] y) { y = Concat<axis = 1>(x, x) }", 19, 9)
    unsigned = probing.upstream().QuantType.QUInt8
    return probing.differs(source, probing.static(source, activation_type=unsigned), optimize=True)


FIX = Fix(
    name="default-session",
    kind=Kind.CORRECTNESS,
    fault="The result passes the checker, but does not load in a session with the default options.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        JOB,
        Step(PLAN, _remember),
        Step(PLAN, _keep_float),
        Step(CHECK, _check),
    ),
    yields_to=seams.NODE_WRITERS,
    fallback=(JOB, Step(CHECK, _repair_or_warn)),
    needs=("captured-pairs",),
)
