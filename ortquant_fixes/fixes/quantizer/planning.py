"""Run the steps that surround a quantizer's own work.

1. `PLAN` steps, late in the constructor: the options are known, and no scale is computed yet.
2. `VETO` steps, as `quantize_model` reaches each node: they see what has been quantized so far.
3. `FINISH` steps, on the quantized model. Then one warning says all that was done differently.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from onnx import NodeProto

from ortquant_fixes.errors import warn
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.job import bound
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.preparation import CONSTRUCTORS, PLAN_IN_FORCE
from ortquant_fixes.patching.fix import Patch, Stage
from ortquant_fixes.patching.selection import steps


def plan_of(quantizer: Any) -> Plan | None:
    """The quantizer of a subgraph follows its root's plan."""
    return root_plan(quantizer) or PLAN_IN_FORCE.get()


def root_plan(quantizer: Any) -> Plan | None:
    plan: Plan | None = vars(quantizer).get("_ortquant_plan")
    return plan


class _NodeList(frozenset[str]):
    """Finds a name at once, and also when it is marked."""

    plan: Plan

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(self.plan.plain(name))


@contextmanager
def _in_force(plan: Plan) -> Iterator[None]:
    lists: dict[str, Iterable[str]] = {
        key: vars(plan.quantizer)[key] for key in ("nodes_to_quantize", "nodes_to_exclude")
    }
    for key, names in lists.items():
        lookup = vars(plan.quantizer)[key] = _NodeList(names or ())
        lookup.plan = plan
    try:
        with bound(PLAN_IN_FORCE, plan):
            yield
    finally:
        vars(plan.quantizer).update(lists)


def _make_plan(proceed: Any, quantizer: Any) -> Any:
    if plan_of(quantizer):
        return proceed(quantizer)
    plan = quantizer._ortquant_plan = Plan(quantizer)
    with _in_force(plan):
        plan.refresh()
        for step in steps(PLAN):
            step(plan)
        return proceed(quantizer)


def _should_quantize(proceed: Any, quantizer: Any, node: NodeProto) -> bool:
    plan = plan_of(quantizer)
    if not proceed(quantizer, node) or (plan and plan.float_nodes and plan.key(node) in plan.float_nodes):
        return False
    for veto in steps(VETO) if plan and plan.is_running else ():
        if plan and (reason := veto(plan, quantizer, node)):
            plan.keep_float(node, reason)
            return False
    return True


def _quantize_model(proceed: Any, quantizer: Any) -> Any:
    plan = root_plan(quantizer)
    if plan is None:
        return proceed(quantizer)
    with _in_force(plan):
        plan.is_running = True
        result = proceed(quantizer)
        plan.is_running = False
    for step in steps(FINISH):
        step(plan)
    if summary := plan.summary():
        warn(summary)
    # The plan refers to every float weight, and would keep them all in memory.
    del quantizer._ortquant_plan
    return result


QUANTIZE_MODEL = seams.quantizers("quantize_model")
PATCHES = (
    *CONSTRUCTORS,
    Patch(seams.qdq("calc_graph_quant_params"), _make_plan),
    Patch(seams.operators("calculate_quantization_params"), _make_plan),
    *(Patch(target, _should_quantize) for target in seams.quantizers("should_quantize_node", "node")),
    *(Patch(target, _quantize_model) for target in QUANTIZE_MODEL),
)
PLAN = Stage(*PATCHES)  # (plan)
VETO = Stage(*PATCHES)  # (plan, quantizer, node) -> the reason to leave it in float, or None
FINISH = Stage(*PATCHES)  # (plan)
