"""A state that changes in small steps stays float on its way from the input to the output that is fed back.

A step of less than half a level is rounded away in every run, so a sum or a moving average never moves. One run alone
looks right. Layers that read the state get a rounded copy of it, and are quantized as usual.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from onnx import NodeProto

from ortquant_fixes.accuracy.outputs import state_outputs
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.exact_nodes import READ_UNROUNDED, keep_exact
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.patching.fix import Fix, Step

_CARRYING = dataflow.ARITHMETIC | {"Where", "Relu", "Gather"}
# Where the largest step has fewer levels than this, a usual one has only a few, and much of it is lost.
_FEWEST_LEVELS = 16


def _largest(plan: Plan, name: str) -> float | None:
    if (values := plan.constant(name)) is not None:
        return float(np.abs(values).max(initial=0))
    return None if (extremes := plan.extremes(name)) is None else max(map(abs, extremes))


def _adds_small_step(plan: Plan, node: NodeProto, steps: int) -> bool:
    if not walk.is_op(node, "Add", "Sub", "Sum") or (extremes := plan.extremes(node.output[0])) is None:
        return False
    level = (max(extremes[1], 0) - min(extremes[0], 0)) / steps
    # An operand has no range if no quantized node touches it. Its size is then unknown.
    return any((size := _largest(plan, name)) is None or 0 < size < _FEWEST_LEVELS * level for name in node.input)


def _states(plan: Plan) -> dict[str, list[str]]:
    """Return each output that is fed back, with the inputs that may take it."""
    known = set(state_outputs(plan.graph)) if len(plan.graph.input) > 1 else set()
    inputs = [value.name for value in plan.graph.input if plan.is_float(value.name)]
    inputs, found = [name for name in inputs if name not in plan.initializers], {}
    for output in (value.name for value in plan.graph.output if plan.is_float(value.name)):
        # `total` comes back as `total_out` or `new_total`, and `total_in` as `total_out`.
        named = [name for name in inputs if len(stem := name.removesuffix("_in")) > 2 and stem in output]
        alike = [name for name in inputs if output in known and plan.dims(name) == plan.dims(output)]
        if takers := named or alike or (inputs if output in known and not plan.dims(output) else []):
            found[output] = takers
    return found


def _between(nodes: list[NodeProto], inputs: Iterable[str], outputs: Iterable[str]) -> list[NodeProto]:
    """Return the nodes that carry the inputs to the outputs, with no layer on the way."""
    path = dataflow.downstream(nodes, inputs, _CARRYING) & dataflow.upstream(nodes, outputs, _CARRYING)
    return [node for node in nodes if not path.isdisjoint(node.output)] if path else []


def _keep_float(plan: Plan) -> None:
    if not (steps := plan.request.activation_steps):
        return
    states = _states(plan)
    # One pass for all states first, as a decoder has dozens of them and thousands of nodes.
    candidates = _between(plan.all_nodes, {name for inputs in states.values() for name in inputs}, states)
    for output, inputs in states.items():
        nodes = [node for node in _between(candidates, inputs, [output]) if plan.is_float(node.output[0])]
        if any(_adds_small_step(plan, node, steps) for node in nodes):
            keep_exact(plan, nodes, "a state changes in steps that rounding would lose")


def _probe() -> bool:
    source = probing.model("g (float[1, 4] x, float[1, 4] state) => (float[1, 4] stateN) { stateN = Add(state, x) }")
    ones = np.ones((1, 4), np.float32)
    result = probing.static(source, [{"x": ones * count / 1000, "state": ones * count} for count in (0, 1000)])
    return not probing.run(result, {"x": ones, "state": 0 * ones})[0].all()


SLOW_STATES = Fix(
    name="slow-states",
    fault="A state that is fed back, and moves by less than one level in a run, never moves.",
    probe=_probe,
    cure=(Step(PLAN, _keep_float), READ_UNROUNDED),
)
