"""An operand that must be exact is not rounded just because another node reads it too.

Such operands are the scales of a Resize, the bounds of a Range and the exponent of a Pow. A rounded scale or bound
gives another shape, and a rounded exponent gives NaN for a negative base.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH, PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, roles
from ortquant_fixes.fixes.hosts.shared_weights import shared_initializers
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_EXACT_SLOTS = {"Resize": (1, 2), "Upsample": (1,), "Range": (0, 1, 2), "OneHot": (1,), "Pow": (1,)}


def _exact_reads(plan: Plan) -> Iterator[tuple[NodeProto, int]]:
    """Each node and input position that must be exact, unless the user asked to quantize that very node."""
    wanted = {plan.key(node) for node in plan.wanted}
    for node in plan.all_nodes:
        for slot in _EXACT_SLOTS.get(node.op_type, ()):
            if plan.is_float(walk.operand(node, slot)) and not (plan.key(node) in wanted and slot in roles(plan, node)):
                yield node, slot


def _independent_of_values(plan: Plan) -> set[str]:
    """The tensors that are computed from constants and shapes alone."""
    found = set(plan.initializers)
    for node in plan.all_nodes:
        is_derived = found.issuperset(walk.reads(node)) and not node.op_type.startswith("Random")
        if is_derived or node.op_type in ("Shape", "Size"):
            found.update(node.output)
    return found


def _keep_producers_float(plan: Plan, reads: list[tuple[NodeProto, int]]) -> set[str]:
    """Keep the nodes float that compute these operands from constants, and return the tensors that they give.

    Those nodes need exact inputs in turn, so their reads are added to `reads`.
    """
    producers = dataflow.producers(plan.all_nodes)
    fixed, wanted = _independent_of_values(plan), {plan.key(node) for node in plan.wanted}
    computed, visited = set(), set()
    for node, slot in reads:
        name = node.input[slot]
        if name not in producers or name not in fixed:
            continue
        computed.add(name)
        producer = producers[name]
        key = plan.key(producer)
        if key in visited:
            continue
        visited.add(key)
        would_round = key in wanted and any(role.form is not Form.FOLLOWS for role in roles(plan, producer).values())
        if would_round:
            plan.note_float(producer, "it computes a scale, bound or exponent that must be exact")
        plan.float_nodes.add(key)
        reads += [(producer, index) for index, source in enumerate(producer.input) if plan.is_float(source)]
    return computed


def _copy_quantized_constants(plan: Plan, reads: list[tuple[NodeProto, int]]) -> None:
    quantized = {name for name, uses in shared_initializers(plan).items() if uses.quantized}
    copies: dict[str, str] = {}
    for node, slot in reads:
        name = node.input[slot]
        if name in quantized:
            if name not in copies:
                copies[name] = plan.add_variant(name, plan.names.fresh(name))
            node.input[slot] = copies[name]


def _protect(plan: Plan) -> None:
    reads = list(_exact_reads(plan))
    plan.state[FIX.name] = set()
    if reads:
        plan.state[FIX.name] = _keep_producers_float(plan, reads)
        _copy_quantized_constants(plan, reads)


def _read_before_rounding(plan: Plan) -> None:
    """QDQ gives every reader the rounded form of a computed tensor."""
    names = plan.state[FIX.name]
    if plan.mode is not Mode.QDQ or not names:
        return
    pairs = Pairs(plan.graph)
    for node in walk.nodes(plan.graph):
        for slot, name in enumerate(node.input):
            is_exact = slot in _EXACT_SLOTS.get(node.op_type, ()) or plan.key(node) in plan.float_nodes
            if is_exact and (source := pairs.source(name)) and source in names:
                node.input[slot] = source


def _probe() -> bool:
    text = "g (float[2, 2] x) => (float[2, 2] y) { h = Mul(x, e)  p = Pow(x, e)  y = Add(h, p) }"
    source = probing.model(text, e=np.array([7, 2], np.float32))
    return probing.differs(source, probing.static(source, op_types_to_quantize=["Mul"]))


FIX = Fix(
    name="exact-operands",
    kind=Kind.CORRECTNESS,
    fault="An exponent, or the scales of a Resize, are rounded because another node reads them too.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        Step(PLAN, _protect),
        Step(FINISH, _read_before_rounding),
    ),
)
