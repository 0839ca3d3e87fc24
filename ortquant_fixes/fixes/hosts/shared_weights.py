"""Who reads each float initializer, and in which role."""

from __future__ import annotations

from typing import NamedTuple

from onnx import NodeProto

from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, Role, roles
from ortquant_fixes.graph import dataflow, walk


class Use(NamedTuple):
    position: int  # The node's place in the quantizer's walk.
    node: NodeProto
    slot: int
    role: Role


class Uses(NamedTuple):
    quantized: list[Use]  # In order.
    is_read_as_float: bool  # By a node that would get the quantized form, dequantized.
    is_output: bool


def shared_initializers(plan: Plan) -> dict[str, Uses]:
    """The float initializers that are read more than once. Subgraphs and graph outputs count."""
    readers = dataflow.readers(plan.all_nodes)
    outputs = {value.name for scope in walk.graphs(plan.graph) for value in scope.output}
    wanted = {id(node) for node in plan.wanted}
    result = {}
    for name, found in readers.items():
        if len(found) + (name in outputs) > 1 and plan.float_initializer(name):
            quantized: list[Use] = []
            for position, node, slot in found:
                role = roles(plan, node).get(slot) if id(node) in wanted else None
                if role and (role.form is not Form.FOLLOWS or any(use.role.form is not Form.BIAS for use in quantized)):
                    quantized.append(Use(position, node, slot, role))
            taken = {(use.position, use.slot) for use in quantized}
            as_float = [position for position, _, slot in found if (position, slot) not in taken]
            if plan.mode is not Mode.QDQ and quantized:
                # These formats go through the nodes once, and a node that came earlier keeps the float original.
                as_float = [position for position in as_float if position >= quantized[0].position]
            result[name] = Uses(quantized, bool(as_float), name in outputs)
    return result
