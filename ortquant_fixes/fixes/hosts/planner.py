"""The planner: the steps that surround a quantizer's own work.

1. `PLAN` steps, late in the constructor: the options are known, and no scale is computed yet.
2. `VETO` steps, as `quantize_model` reaches each node: they see what has been quantized so far.
3. `FINISH` steps edit the quantized model, and `CHECK` steps judge it. One warning then says what was done differently.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from onnx import ModelProto, NodeProto

from ortquant_fixes.errors import warn
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.context import bound
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.graph import weights
from ortquant_fixes.patching.fix import Host, Patch, Stage
from ortquant_fixes.patching.selection import steps
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES
from ortquant_fixes.storage import saving

# Set while a quantizer works: those that it builds for subgraphs follow its plan.
_PLAN_IN_FORCE: ContextVar[Plan | None] = ContextVar("ortquant_fixes.plan", default=None)


def plan_of(quantizer: Any) -> Plan | None:
    """The quantizer of a subgraph follows its root's plan."""
    return root_plan(quantizer) or _PLAN_IN_FORCE.get()


def root_plan(quantizer: Any) -> Plan | None:
    """None also where the caller has given the quantizer another model, or has copied it."""
    plan: Plan | None = vars(quantizer).get("_ortquant_plan")
    return plan if plan and plan.graph is quantizer.model.model.graph else None


def _make_plan(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    if plan_of(quantizer) or (saving.has_unloaded_data(quantizer.model.model) and not weights.current()):
        return proceed(quantizer, *args, **kwargs)
    plan = quantizer._ortquant_plan = Plan(quantizer)
    for step in steps(PLAN):
        step(plan)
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
    for step in (*steps(FINISH), *steps(CHECK)):
        step(plan)
    if summary := plan.summary():
        warn(summary)
    # The plan refers to every float weight, and would keep them all in memory.
    del quantizer._ortquant_plan
    return result


PLANNER = Host(
    "planner",
    (
        Patch(seams.qdq("calc_graph_quant_params"), _make_plan, QUANTIZER_RELEASES),
        Patch(seams.operators("calculate_quantization_params"), _make_plan, QUANTIZER_RELEASES),
        Patch(seams.SHOULD_QUANTIZE, _should_quantize, QUANTIZER_RELEASES),
        *(Patch(target, _quantize_model, QUANTIZER_RELEASES) for target in seams.QUANTIZE_MODEL),
    ),
)
PLAN = Stage[Callable[[Plan], None]]("planner: plan", PLANNER)
# Gets the quantizer of the node's own graph too. Returns the reason to leave the node in float, or None.
VETO = Stage[Callable[[Plan, Any, NodeProto], str | None]]("planner: veto", PLANNER)
FINISH = Stage[Callable[[Plan], None]]("planner: finish", PLANNER)
# When a session does not load the quantized model: edits that, and returns whether it did.
MAKE_LOADABLE = Stage[Callable[[ModelProto], bool]]("planner: make loadable", PLANNER)
CHECK = Stage[Callable[[Plan], None]]("planner: check", PLANNER)
