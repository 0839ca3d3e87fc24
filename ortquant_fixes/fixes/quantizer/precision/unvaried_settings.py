"""A setting that no sample varied stays float, with the arithmetic that applies it.

Such an input is a pace, a temperature or a gain. Calibrated ranges hold only its one value and the results for that
value, so any larger one would be cut off.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.exact_nodes import READ_UNROUNDED, keep_exact
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.sample_facts import (
    MOST_SETTINGS,
    SAMPLE_FACTS,
    unvaried_inputs,
)
from ortquant_fixes.graph import dataflow
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.patching.fix import Fix, Step

_APPLYING = dataflow.ARITHMETIC | {"Exp", "Log", "Sqrt", "Pow", "Where", "ReduceSum", "CumSum"}


def _is_setting(plan: Plan, name: str) -> bool:
    """Return whether the model declares an input as a few numbers, perhaps for each member of a batch."""
    if (dims := plan.dims(name)) is None:
        return False
    sizes = [size for size in dims if isinstance(size, int)]
    is_fixed = len(sizes) == len(dims) or (len(sizes) == len(dims) - 1 and not isinstance(dims[0], int))
    return is_fixed and math.prod(sizes) == max(sizes, default=1) <= MOST_SETTINGS


def _multiplies_by_zero(plan: Plan, node: NodeProto) -> bool:
    """Models do that to keep an input that they no longer need."""
    factors = map(plan.constant, node.input if node.op_type == "Mul" else ())
    return any(values is not None and not values.any() for values in factors)


def _applied(plan: Plan, setting: str) -> set[str]:
    """Return the tensors whose size follows the setting. An index or a shape passes nothing on."""
    found = {setting}
    for node in plan.all_nodes:
        is_moved = node.op_type in dataflow.MOVERS or node.op_type in ("Gather", "ReduceSum", "CumSum")
        if (is_moved or node.op_type in _APPLYING) and not found.isdisjoint(node.input[: 1 if is_moved else None]):
            found.update(() if _multiplies_by_zero(plan, node) else node.output)
    return set(filter(plan.is_float, found))


def _keep_float(plan: Plan) -> None:
    settings = [name for name in sorted(unvaried_inputs(plan)) if _is_setting(plan, name)]
    if not {value.name for value in plan.graph.input}.difference(plan.initializers, settings):
        return  # These inputs are the data.
    for name in settings:
        applied = _applied(plan, name)
        readers = [node for node in plan.all_nodes if not applied.isdisjoint(node.input)]
        reason = f"no sample varied the input {name!r}, so other values would be cut off"
        keep_exact(plan, (node for node in readers if node.op_type not in HEAVY), reason)
        if any(node.op_type in HEAVY and not applied.isdisjoint(node.input) for node in plan.wanted):
            plan.note(
                "Add samples with other values of these inputs, or quantized layers cut larger ones off", repr(name)
            )


def _probe() -> bool:
    source = probing.model("g (float[4, 4] x, float[1] gain) => (float[4, 4] y) { y = Mul(x, gain) }")
    feeds = [feed | {"gain": np.ones(1, np.float32)} for feed in probing.samples(source)]
    (doubled,) = probing.run(probing.static(source, feeds), feeds[0] | {"gain": np.full(1, 2, np.float32)})
    return not np.allclose(doubled, 2 * feeds[0]["x"], atol=0.1)


UNVARIED_SETTINGS = Fix(
    name="unvaried-settings",
    fault="A setting that was the same in every sample, such as a pace or a gain, cannot be set higher afterwards.",
    probe=_probe,
    cure=(SAMPLE_FACTS, Step(PLAN, _keep_float), READ_UNROUNDED),
)
