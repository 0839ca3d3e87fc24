"""An operand that must be exact is not rounded just because another node reads it too.

Such operands are the scales of a Resize, the bounds of a Range and the exponent of a Pow. A rounded scale or bound
gives another shape, and a rounded exponent gives NaN for a negative base. The same goes for floats that are cast to
sizes or indexes.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.exact_nodes import READ_UNROUNDED, protect_reads, would_round
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.roles import roles
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.patching.fix import Fix, Step

_EXACT_SLOTS = {"Resize": (1, 2), "Upsample": (1,), "Range": (0, 1, 2), "OneHot": (1,), "Pow": (1,)}
# The operators that take sizes or indexes, with the position of the first such input.
_FIRST_INDEX_SLOTS = dict.fromkeys(("ConstantOfShape", "Range", "OneHot"), 0) | dict.fromkeys(
    [
        "Gather",
        "GatherElements",
        "GatherND",
        "ScatterElements",
        "ScatterND",
        "Reshape",
        "Resize",
        "Slice",
        "Split",
        "Expand",
        "Tile",
        "Pad",
        "TopK",
    ],
    1,
)


def _index_casts(plan: Plan) -> set[str]:
    """The results of the Casts that turn floats into sizes or indexes."""
    casts = (node for node in plan.all_nodes if walk.is_op(node, "Cast") and plan.is_float(node.input[0]))
    integers = {
        node.output[0] for node in casts if walk.attribute(node, "to") in (TensorProto.INT32, TensorProto.INT64)
    }
    takers = (node for node in plan.all_nodes if integers and node.op_type in _FIRST_INDEX_SLOTS)
    indexes = (
        name for node in takers for name in node.input[_FIRST_INDEX_SLOTS[node.op_type] :] if not plan.is_float(name)
    )
    return integers & dataflow.upstream(plan.all_nodes, indexes, dataflow.ARITHMETIC | {"Gather", "Where", "Mod"})


def _exact_reads(plan: Plan, casts: set[str]) -> Iterator[tuple[NodeProto, int]]:
    """Each node and input position that must be exact, unless the user asked to quantize that very node."""
    wanted = {plan.key(node) for node in plan.wanted}
    for node in plan.all_nodes:
        for slot in (0,) if plan.key(node) in casts else _EXACT_SLOTS.get(node.op_type, ()):
            if plan.is_float(walk.operand(node, slot)) and not (plan.key(node) in wanted and slot in roles(plan, node)):
                yield node, slot


def _keep_producers_float(plan: Plan, reads: list[tuple[NodeProto, int]], casts: set[str]) -> set[str]:
    """Keep the nodes float that compute these operands from constants, or indexes by arithmetic.

    Return the tensors to read unrounded. Those nodes need exact inputs in turn, so their reads are added to `reads`.
    """
    producers = dataflow.producers(plan.all_nodes)
    fixed = dataflow.constants(plan.all_nodes, plan.initializers, ("Shape", "Size"))
    wanted = {plan.key(node) for node in plan.wanted}
    to_indexes = dataflow.upstream(plan.all_nodes, casts, dataflow.ARITHMETIC) - plan.initializers.keys()
    computed, visited = set(), set()
    for node, slot in reads:
        name = node.input[slot]
        is_fixed, is_index = name in producers and name in fixed, name in to_indexes
        if is_fixed or is_index:
            computed.add(name)
        if not is_fixed and not (is_index and name in producers and producers[name].op_type in dataflow.ARITHMETIC):
            continue
        producer = producers[name]
        key = plan.key(producer)
        if key in visited:
            continue
        visited.add(key)
        if key in wanted and would_round(plan, producer):
            plan.note_float(producer, "it computes a scale, bound, exponent or index that must be exact")
        plan.float_nodes.add(key)
        reads += [(producer, index) for index, source in enumerate(producer.input) if plan.is_float(source)]
    return computed


def _protect(plan: Plan) -> None:
    casts = _index_casts(plan)
    if reads := list(_exact_reads(plan, casts)):
        computed = _keep_producers_float(plan, reads, casts)
        plan.float_nodes |= casts
        protect_reads(plan, reads, computed)


def _probe() -> bool:
    text = "g (float[2, 2] x) => (float[2, 2] y) { h = Mul(x, e)  p = Pow(x, e)  y = Add(h, p) }"
    source = probing.model(text, e=np.array([7, 2], np.float32))
    return probing.differs(source, probing.static(source, op_types_to_quantize=["Mul"]))


EXACT_OPERANDS = Fix(
    name="exact-operands",
    fault="An exponent, the scales of a Resize, or sizes and indexes that are computed in float are rounded.",
    probe=_probe,
    cure=(Step(PLAN, _protect), READ_UNROUNDED),
)
