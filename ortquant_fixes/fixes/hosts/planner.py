"""The planner: the steps that surround a quantizer's own work.

1. `PLAN` steps, late in the constructor: the options are known, and no scale is computed yet.
2. `VETO` steps, as `quantize_model` reaches each node: they see what has been quantized so far.
3. `FINISH` steps edit the quantized model, and `CHECK` steps judge it. One warning then says what was done differently.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from onnx import ModelProto, NodeProto

from ortquant_fixes.errors import collecting, warn
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.context import bound
from ortquant_fixes.fixes.hosts.job import RUNNING_JOB, Job, Retry, rewritten
from ortquant_fixes.fixes.hosts.opening import annotated
from ortquant_fixes.fixes.hosts.plan import Plan, copy_of_ranges
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.snapshot import differences, observe_model
from ortquant_fixes.patching.fix import Host, Patch, Stage
from ortquant_fixes.patching.selection import run_steps, steps
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES
from ortquant_fixes.storage import saving

# The arguments of both quantizers' constructors, before and after the ranges.
_SETTINGS = ("per_channel", "reduce_range", "mode", "static", "weight_qType", "activation_qType")
_LISTS = ("nodes_to_quantize", "nodes_to_exclude", "op_types_to_quantize", "extra_options")
# Set while a quantizer works: those that it builds for subgraphs follow its plan.
_PLAN_IN_FORCE: ContextVar[Plan | None] = ContextVar("ortquant_fixes.plan", default=None)


def plan_of(quantizer: Any) -> Plan | None:
    """Return the plan that a quantizer follows. The quantizer of a subgraph follows that of the main graph."""
    return root_plan(quantizer) or _PLAN_IN_FORCE.get()


def root_plan(quantizer: Any) -> Plan | None:
    """Return the quantizer's own plan. It is None if the caller has given it another model, or has copied it."""
    plan: Plan | None = vars(quantizer).get("_ortquant_plan")
    return plan if plan and plan.graph is quantizer.model.model.graph else None


def running_retry() -> Retry | None:
    job = RUNNING_JOB.get()
    return job.retry if job else None


def _make_plan(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    if plan_of(quantizer) or (saving.has_unloaded_data(quantizer.model.model) and not weights.current()):
        return proceed(quantizer, *args, **kwargs)
    plan = quantizer._ortquant_plan = Plan(quantizer)
    left_float = retry.left_float if (retry := running_retry()) else {}
    for node in (node for node in plan.all_nodes if left_float and plan.key(node) in left_float):
        plan.keep_float(node, left_float[plan.key(node)])
    run_steps(PLAN, plan)
    plan.restore_shared_names()
    return proceed(quantizer, *args, **kwargs)


def _should_quantize(proceed: Any, quantizer: Any, node: NodeProto) -> bool:
    plan = plan_of(quantizer)
    if not proceed(quantizer, node) or (plan and plan.float_nodes and plan.key(node) in plan.float_nodes):
        return False
    # Constructors ask too, before anything is quantized.
    if plan and hasattr(quantizer, "quantized_value_map"):
        for veto in steps(VETO):
            if reason := veto(plan, quantizer, node):
                plan.note_float(node, reason)
                return False
    return True


def _quantize_model(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    plan = root_plan(quantizer)
    if plan is None:
        return proceed(quantizer, *args, **kwargs)
    with bound(_PLAN_IN_FORCE, plan):
        result = proceed(quantizer, *args, **kwargs)
    run_steps(FINISH, plan)
    if (retry := running_retry()) and retry.finish:
        retry.finish(plan.model)
    run_steps(CHECK, plan)
    if summary := plan.summary():
        warn(summary)
    # The plan refers to every float weight, and would keep them all in memory.
    del quantizer._ortquant_plan
    return result


def rewritten_for(arguments: Mapping[str, Any], plan: Plan, model: ModelProto) -> ModelProto:
    """Return a copy of the model that suits other arguments. Scales per channel, for one, may need a later opset."""
    request = replace(Request.of(plan.mode, vars(plan.quantizer) | dict(arguments)), is_whole_job=True)
    with collecting():
        return rewritten(annotated(model), request)


def _is_outside_a_retry(_record: logging.LogRecord) -> bool:
    return running_retry() is None


def quantize_again(plan: Plan, job: Job, retry: Retry) -> Plan:
    """Run another quantizer on the job's model. Its warnings are in the notes of its plan, and are not told.

    Nor is what upstream logs meanwhile, as that is about arguments which the user never passed.
    """
    given, model = vars(plan.quantizer) | dict(retry.arguments), copy_of(job.model)
    settings, lists = ([given[name] for name in names if name in given] for names in (_SETTINGS, _LISTS))
    if not job.light_path:
        job.weights.bring_all_in(model)
    logging.root.addFilter(is_shown := partial(_is_outside_a_retry))  # Each thread adds a filter of its own.
    store = job.weights if job.light_path else None
    try:
        with collecting(), bound(RUNNING_JOB, replace(job, retry=retry)), weights.using(store):
            ranges = copy_of_ranges(plan.given_ranges if retry.ranges is None else retry.ranges)
            quantizer = type(plan.quantizer)(model, *settings, ranges, *lists)
            other: Plan = quantizer._ortquant_plan
            quantizer.quantize_model()
    finally:
        logging.root.removeFilter(is_shown)
    return other


def _observe(plan: Plan) -> Callable[[Any], list[str]]:
    before = plan.snapshot()
    return lambda _: differences(before, plan.snapshot())


def _observe_veto(plan: Plan, _quantizer: Any, node: NodeProto) -> Callable[[Any], list[str]]:
    return lambda reason: [plan.plain(walk.describe(node))] if reason else []


PLANNER = Host(
    "planner",
    (
        Patch(seams.qdq("calc_graph_quant_params"), _make_plan, QUANTIZER_RELEASES),
        Patch(seams.operators("calculate_quantization_params"), _make_plan, QUANTIZER_RELEASES),
        Patch(seams.SHOULD_QUANTIZE, _should_quantize, QUANTIZER_RELEASES),
        *(Patch(target, _quantize_model, QUANTIZER_RELEASES) for target in seams.QUANTIZE_MODEL),
    ),
)
PLAN = Stage[Callable[[Plan], None]]("planner: plan", PLANNER, observer=_observe)
# Gets the quantizer of the node's own graph too. Returns the reason to leave the node in float, or None.
VETO = Stage[Callable[[Plan, Any, NodeProto], str | None]]("planner: veto", PLANNER, observer=_observe_veto)
FINISH = Stage[Callable[[Plan], None]]("planner: finish", PLANNER, observer=_observe)
# When a session does not load the quantized model: edits that, and returns whether it did.
MAKE_LOADABLE = Stage[Callable[[ModelProto], bool]]("planner: make loadable", PLANNER, observer=observe_model)
CHECK = Stage[Callable[[Plan], None]]("planner: check", PLANNER, observer=_observe)
