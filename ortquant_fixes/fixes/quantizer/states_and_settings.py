"""Fixes for inputs that calibration samples rarely cover: recurrent states, and settings such as a temperature."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from onnx import NodeProto

from ortquant_fixes.accuracy.outputs import state_outputs
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.exact_nodes import READ_UNROUNDED, keep_exact
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.roles import keep_tensors_float
from ortquant_fixes.fixes.hosts.sample_facts import (
    MOST_SETTINGS,
    SAMPLE_FACTS,
    unvaried_inputs,
)
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.patching.fix import Fix, Step

# --- zero-inputs ---
# An input that was zero in every sample stays float, and so does everything that is computed from it alone.
#
# Such an input is usually a recurrent state, and the samples hold only its initial value. Their ranges say nothing
# about later values.


def _keep_zero_inputs_float(plan: Plan) -> None:
    zeros = {value.name for value in plan.graph.input if plan.extremes(value.name) == (0, 0)}
    # An input that only goes into a node such as Transpose has no range itself, so the moved tensors are checked too.
    moved = dataflow.downstream(
        plan.all_nodes, walk.given_names(plan.graph) - plan.initializers.keys(), dataflow.MOVERS
    )
    zeros |= {name for name in moved if plan.is_float(name) and plan.extremes(name) == (0, 0)}
    if not zeros:
        return
    constants = constant_names(plan.graph)
    unknown = constant_names(plan.graph, zeros) - constants
    keep_tensors_float(plan, unknown, "an input was zero in every sample, so its range is unknown")


def _probe_zero_inputs() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    return probing.differs(source, probing.static(source, [{"x": np.zeros((2, 4), np.float32)}]))


ZERO_INPUTS = Fix(
    name="zero-inputs",
    fault="A recurrent state that was zero in every sample gets a range that clips all its later values.",
    probe=_probe_zero_inputs,
    cure=(Step(PLAN, _keep_zero_inputs_float),),
)


# --- slow-states ---
# A recurrent state that changes in small increments stays float, from its input to the output that is fed back.
#
# An increment of less than half a quantization step is rounded away in every run, so a sum or a moving average never
# changes, although each single run looks right. Layers that read the state get a rounded copy of it, and are quantized
# as usual.


_CARRYING = dataflow.ARITHMETIC | {"Where", "Relu", "Gather"}
# If the largest increment spans fewer levels than this, a typical one spans only a few, and much of it is lost.
_FEWEST_LEVELS = 16


def _largest_magnitude(plan: Plan, name: str) -> float | None:
    if (values := plan.constant(name)) is not None:
        return float(np.abs(values).max(initial=0))
    return None if (extremes := plan.extremes(name)) is None else max(map(abs, extremes))


def _adds_small_step(plan: Plan, node: NodeProto, steps: int) -> bool:
    if not walk.is_op(node, "Add", "Sub", "Sum") or (extremes := plan.extremes(node.output[0])) is None:
        return False
    level = (max(extremes[1], 0) - min(extremes[0], 0)) / steps
    # An operand has no range if no quantized node touches it. Its size is then unknown.
    return any(
        (size := _largest_magnitude(plan, name)) is None or 0 < size < _FEWEST_LEVELS * level for name in node.input
    )


def _states(plan: Plan) -> dict[str, list[str]]:
    """Return each output that is fed back as a state, with the inputs that it may be fed into."""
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


def _nodes_between(nodes: list[NodeProto], inputs: Iterable[str], outputs: Iterable[str]) -> list[NodeProto]:
    """Return the nodes that carry the inputs to the outputs, with no layer on the way."""
    path = dataflow.downstream(nodes, inputs, _CARRYING) & dataflow.upstream(nodes, outputs, _CARRYING)
    return [node for node in nodes if not path.isdisjoint(node.output)] if path else []


def _keep_slow_states_exact(plan: Plan) -> None:
    if not (steps := plan.request.activation_steps):
        return
    states = _states(plan)
    # One pass for all states first, as a decoder has dozens of them and thousands of nodes.
    candidates = _nodes_between(plan.all_nodes, {name for inputs in states.values() for name in inputs}, states)
    for output, inputs in states.items():
        nodes = [node for node in _nodes_between(candidates, inputs, [output]) if plan.is_float(node.output[0])]
        if any(_adds_small_step(plan, node, steps) for node in nodes):
            keep_exact(plan, nodes, "a state changes in steps that rounding would lose")


def _probe_slow_states() -> bool:
    source = probing.model("g (float[1, 4] x, float[1, 4] state) => (float[1, 4] stateN) { stateN = Add(state, x) }")
    ones = np.ones((1, 4), np.float32)
    result = probing.static(source, [{"x": ones * count / 1000, "state": ones * count} for count in (0, 1000)])
    return not probing.run(result, {"x": ones, "state": 0 * ones})[0].all()


SLOW_STATES = Fix(
    name="slow-states",
    fault="A recurrent state that changes by less than one quantization step per run never changes.",
    probe=_probe_slow_states,
    cure=(Step(PLAN, _keep_slow_states_exact), READ_UNROUNDED),
)


# --- unvaried-settings ---
# An input such as a speed, a temperature or a gain stays float if it had the same value in every sample, and so does
# the arithmetic that applies it. The calibrated ranges cover only that one value, so any larger one would be clipped.


_APPLYING = dataflow.ARITHMETIC | {"Exp", "Log", "Sqrt", "Pow", "Where", "ReduceSum", "CumSum"}


def _is_setting(plan: Plan, name: str) -> bool:
    """Return whether an input's declared shape holds only a few numbers, apart from a batch axis."""
    if (dims := plan.dims(name)) is None:
        return False
    sizes = [size for size in dims if isinstance(size, int)]
    is_fixed = len(sizes) == len(dims) or (len(sizes) == len(dims) - 1 and not isinstance(dims[0], int))
    return is_fixed and math.prod(sizes) == max(sizes, default=1) <= MOST_SETTINGS


def _multiplies_by_zero(plan: Plan, node: NodeProto) -> bool:
    """Return whether a node multiplies by a constant zero, which models do to keep an input that they do not use."""
    factors = map(plan.constant, node.input if node.op_type == "Mul" else ())
    return any(values is not None and not values.any() for values in factors)


def _scaled_by(plan: Plan, setting: str) -> set[str]:
    """Return the float tensors whose magnitude depends on the setting. Use as an index or a shape does not count."""
    found = {setting}
    for node in plan.all_nodes:
        is_moved = node.op_type in dataflow.MOVERS or node.op_type in ("Gather", "ReduceSum", "CumSum")
        if (is_moved or node.op_type in _APPLYING) and not found.isdisjoint(node.input[: 1 if is_moved else None]):
            found.update(() if _multiplies_by_zero(plan, node) else node.output)
    return set(filter(plan.is_float, found))


def _keep_settings_exact(plan: Plan) -> None:
    settings = [name for name in sorted(unvaried_inputs(plan)) if _is_setting(plan, name)]
    if not {value.name for value in plan.graph.input}.difference(plan.initializers, settings):
        return  # These inputs are the data.
    for name in settings:
        applied = _scaled_by(plan, name)
        readers = [node for node in plan.all_nodes if not applied.isdisjoint(node.input)]
        reason = f"no sample varied the input {name!r}, so other values would be clipped"
        keep_exact(plan, (node for node in readers if node.op_type not in HEAVY), reason)
        if any(node.op_type in HEAVY and not applied.isdisjoint(node.input) for node in plan.wanted):
            plan.note(
                "Add samples with other values of these inputs, or quantized layers will clip larger ones", repr(name)
            )


def _probe_unvaried_settings() -> bool:
    source = probing.model("g (float[4, 4] x, float[1] gain) => (float[4, 4] y) { y = Mul(x, gain) }")
    feeds = [feed | {"gain": np.ones(1, np.float32)} for feed in probing.samples(source)]
    (doubled,) = probing.run(probing.static(source, feeds), feeds[0] | {"gain": np.full(1, 2, np.float32)})
    return not np.allclose(doubled, 2 * feeds[0]["x"], atol=0.1)


UNVARIED_SETTINGS = Fix(
    name="unvaried-settings",
    fault="An input that was the same in every sample, such as a speed or a gain, is clipped if it is later set "
    "higher.",
    probe=_probe_unvaried_settings,
    cure=(SAMPLE_FACTS, Step(PLAN, _keep_settings_exact), READ_UNROUNDED),
)
