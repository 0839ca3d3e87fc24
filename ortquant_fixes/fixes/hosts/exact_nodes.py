"""Keep nodes in float, and give them unrounded inputs even where a quantized node reads the same tensor."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import NodeProto

from ortquant_fixes.fixes.hosts.context import StateKey
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, roles, shared_initializers
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.patching.fix import Step

# Each entry is a node's first output and one of its input positions, or a graph output and None.
_UNROUNDED_READS = StateKey[list[tuple[str, int | None]]]()


def would_round(plan: Plan, node: NodeProto) -> bool:
    """Return whether quantizing a node gives one of its inputs a scale."""
    return any(role.form is not Form.FOLLOWS for role in roles(plan, node).values())


def is_callers_choice(plan: Plan, node: NodeProto) -> bool:
    """Return whether the caller asked for this very node to be quantized, by its name or by overriding its result."""
    return node.name in plan.request.included or plan.key(node) in plan.overrides


def keep_exact(plan: Plan, nodes: Iterable[NodeProto], reason: str) -> None:
    """Keep nodes in float, and pass their results to each other and to the graph's outputs unrounded.

    The fix that calls this needs `READ_UNROUNDED` in its cure.
    """
    wanted = {plan.key(node) for node in plan.wanted}
    chosen = [node for node in nodes if not is_callers_choice(plan, node)]
    for node in chosen:
        plan.keep_float(node, reason if plan.key(node) in wanted and would_round(plan, node) else "")
    reads = [(node, slot) for node in chosen for slot, name in enumerate(node.input) if plan.is_float(name)]
    inputs = {value.name for value in plan.graph.input}.intersection(node.input[slot] for node, slot in reads)
    protect_reads(plan, reads, inputs.union(*(node.output for node in chosen)))


def protect_reads(plan: Plan, reads: list[tuple[NodeProto, int]], tensors: Iterable[str]) -> None:
    """Give these inputs of nodes float copies of constants that get quantized, and the `tensors` unrounded."""
    if not reads:
        return
    unrounded = set(tensors)
    plan.state.setdefault(_UNROUNDED_READS, []).extend(
        (node.output[0], slot) for node, slot in reads if node.input[slot] in unrounded
    )
    plan.state[_UNROUNDED_READS] += [(value.name, None) for value in plan.graph.output if value.name in unrounded]
    quantized = {name for name, uses in shared_initializers(plan).items() if uses.quantized}
    copies: dict[str, str] = {}
    for node, slot in reads:
        name = node.input[slot]
        if name in quantized:
            if name not in copies:
                copies[name] = plan.add_variant(name, plan.names.fresh(name))
            node.input[slot] = copies[name]


def _unround_outputs(plan: Plan, outputs: set[str]) -> None:
    """Make these graph outputs the float tensors again. Upstream gives their names to the dequantized ones."""
    pairs, names, renamed = Pairs(plan.graph), Names.of_values(plan.graph), {}
    computed = {name for node in plan.graph.node for name in node.output}
    for name in sorted(outputs):
        if (source := pairs.source(name)) and source in computed and pairs.dequantizers[name].input[0] != source:
            renamed.update({source: name, name: names.fresh(f"{name}_rounded")})
    for node in walk.nodes(plan.graph) if renamed else ():
        for field in (node.input, node.output):
            field[:] = [renamed.get(name, name) for name in field]


def _read_unrounded(plan: Plan) -> None:
    """Connect the protected inputs to the float tensors. In QDQ, upstream gives all readers the dequantized ones."""
    reads = set(plan.state.get(_UNROUNDED_READS) or ())
    plan.state[_UNROUNDED_READS] = []  # Several fixes have this step, and only the first of them does the work.
    if plan.mode is not Mode.QDQ or not reads:
        return
    _unround_outputs(plan, {name for name, slot in reads if slot is None})
    pairs = Pairs(plan.graph)
    for node in walk.nodes(plan.graph):
        key = node.output[0].removesuffix("_QuantizeLinear_Input")
        for slot, name in enumerate(node.input):
            if (key, slot) in reads and name in pairs.dequantizers:
                quantizer = pairs.quantizers.get(pairs.dequantizers[name].input[0])
                node.input[slot] = quantizer.input[0] if quantizer else name


READ_UNROUNDED = Step(FINISH, _read_unrounded)
