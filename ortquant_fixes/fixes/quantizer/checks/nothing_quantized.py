"""A run that quantized nothing says so."""

from __future__ import annotations

import re

from onnx import TensorProto

from ortquant_fixes.errors import listing
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK, PLAN, running_retry
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.patching.fix import Fix, Kind, Step

_QUANTIZED_OP = re.compile(r"[qQ]uantize|Integer|^Q[A-Z]")


def _quantized_nodes(plan: Plan) -> int:
    """A weight that is stored as int8 for a float layer counts too."""
    nodes = sum(bool(_QUANTIZED_OP.search(node.op_type)) for node in walk.nodes(plan.graph))
    return nodes + sum(tensor.data_type == TensorProto.INT8 for tensor in walk.initializers(plan.graph))


def _count_before(plan: Plan) -> None:
    plan.state[NOTHING_QUANTIZED.name] = _quantized_nodes(plan)


def _notice_nothing(plan: Plan) -> None:
    if _quantized_nodes(plan) != plan.state[NOTHING_QUANTIZED.name] or running_retry():
        return
    if any(plan.key(node) in plan.float_nodes and node.op_type in HEAVY for node in plan.all_nodes):
        plan.note("Nothing was quantized", "the layers have to stay float")
        return
    asked = listing(sorted(map(repr, plan.request.op_types.spelt)))
    present = listing(sorted({repr(node.op_type) for node in plan.graph.node}))
    plan.note("Nothing was quantized", f"the operator types asked for are {asked}, and the model has {present}")


def _probe() -> bool:
    source = probing.model("g (float[2] x) => (float[2] y) { y = Tanh(x) }")
    return not probing.complains(lambda: probing.dynamic(source), "quantized")


NOTHING_QUANTIZED = Fix(
    name="nothing-quantized",
    kind=Kind.DIAGNOSIS,
    fault="A run that quantizes nothing gives the float model back in silence.",
    probe=_probe,
    cure=(
        Step(PLAN, _count_before),
        Step(CHECK, _notice_nothing),
    ),
    yields_to=seams.NODE_WRITERS,
    fallback=(),
)
