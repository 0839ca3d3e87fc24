"""Fixes for float tensors that must not be rounded: sizes, indexes, exponents, positions and lengths."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.exact_nodes import READ_UNROUNDED, keep_exact, protect_reads, would_round
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.roles import roles
from ortquant_fixes.graph import dataflow, layers, walk
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.graph.types import Dim
from ortquant_fixes.patching.fix import Fix, Step

# --- exact-operands ---
# Some float inputs must be exact: the scales of a Resize, the bounds of a Range, the exponent of a Pow, and floats that
# are cast to sizes or indexes. A rounded scale or bound gives another shape, and a rounded exponent gives NaN for a
# negative base. These inputs stay unrounded even if a quantized node computes or reads the same tensor.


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
    """Return the outputs of the Casts that turn floats into sizes or indexes."""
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
    """Yield each node and input position that must be exact, unless the user asked to quantize that node."""
    wanted = {plan.key(node) for node in plan.wanted}
    for node in plan.all_nodes:
        for slot in (0,) if plan.key(node) in casts else _EXACT_SLOTS.get(node.op_type, ()):
            if plan.is_float(walk.operand(node, slot)) and not (plan.key(node) in wanted and slot in roles(plan, node)):
                yield node, slot


def _keep_producers_float(plan: Plan, reads: list[tuple[NodeProto, int]], casts: set[str]) -> set[str]:
    """Keep in float the nodes that compute these inputs from constants, or that compute indexes by arithmetic.

    Return the tensors that must be read unrounded. Those nodes need exact inputs in turn, so their inputs are appended
    to `reads`.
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


def _keep_operands_exact(plan: Plan) -> None:
    casts = _index_casts(plan)
    if reads := list(_exact_reads(plan, casts)):
        computed = _keep_producers_float(plan, reads, casts)
        plan.float_nodes |= casts
        protect_reads(plan, reads, computed)


def _probe_exact_operands() -> bool:
    text = "g (float[2, 2] x) => (float[2, 2] y) { h = Mul(x, e)  p = Pow(x, e)  y = Add(h, p) }"
    source = probing.model(text, e=np.array([7, 2], np.float32))
    return probing.differs(source, probing.static(source, op_types_to_quantize=["Mul"]))


EXACT_OPERANDS = Fix(
    name="exact-operands",
    fault="An exponent, the scales of a Resize, or sizes and indexes that are computed in float are rounded.",
    probe=_probe_exact_operands,
    cure=(Step(PLAN, _keep_operands_exact), READ_UNROUNDED),
)


# --- positions-and-lengths ---
# Token positions and lengths that are computed in float stay float.
#
# A position has no upper bound, so a calibrated range would clip all later positions to that of the longest sample. A
# length or a bucket number that is rounded on the way comes out as another integer.


_WHOLE_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
_COUNTING = dataflow.ARITHMETIC | {"Gather", "Where", "Log", "Sqrt", "Pow", "ReduceSum", "ReduceMax", "CumSum", "Range"}
_PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum"})
_GROWING = _COUNTING | _PRODUCTS
_NEED_EXACT_INPUTS = ("Sin", "Cos", "Floor", "Ceil", "Round", "Mod", "Range")
_MASK_RANGES = ((0, 0), (0, 1), (1, 1))  # Zeros and ones survive rounding.
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")


def _is_outer_product(plan: Plan, node: NodeProto) -> bool:
    """Return whether a product can be that of positions and frequencies, as opposed to a layer with a weight matrix."""
    stored = [(slot, plan.initializers[name]) for slot, name in enumerate(node.input[:2]) if name in plan.initializers]
    return node.op_type in _PRODUCTS and all(layers.fan_in(node, each.dims, slot) == 1 for slot, each in stored)


def _counts(plan: Plan) -> tuple[set[str], list[NodeProto]]:
    """Return the float tensors that are computed only from integers or 1-D inputs, and the nodes that compute them."""
    constants, nodes = dataflow.constants(plan.all_nodes, plan.initializers), []
    inputs = (value.name for value in plan.graph.input if plan.is_float(value.name))
    found = {name for name in inputs if name not in constants and len(plan.dims(name) or ()) == 1}
    for node in plan.all_nodes:
        if node.output[0] in constants or not plan.is_float(node.output[0]):
            continue
        floats = {name for name in node.input if plan.is_float(name)} - constants
        is_cast = walk.is_op(node, "Cast") and plan.types.get(node.input[0]) in _WHOLE_TYPES
        if is_cast or (floats and floats <= found and (node.op_type in _COUNTING or _is_outer_product(plan, node))):
            found.update(node.output)
            nodes.append(node)
    return found, nodes


def _needs_exact_input(plan: Plan, node: NodeProto) -> bool:
    if walk.is_op(node, "Cast"):
        return walk.attribute(node, "to") in (TensorProto.INT32, TensorProto.INT64)
    if walk.is_op(node, *_COMPARISONS):
        return all(plan.extremes(name) not in _MASK_RANGES for name in node.input)
    return walk.is_op(node, *_NEED_EXACT_INPUTS)


def _open_lengths(plan: Plan) -> Iterator[str]:
    """Return the tensors that hold the size of an input's dynamic axis, other than the batch axis."""
    inputs = (plan.dims(value.name) or [] for value in plan.graph.input)
    symbols = {size for dims in inputs for size in dims[1:] if isinstance(size, str)}
    shapes: dict[str, list[Dim]] = {}
    for node in plan.all_nodes if symbols else ():
        if walk.is_op(node, "Shape"):
            part = slice(walk.attribute(node, "start"), walk.attribute(node, "end"))
            shapes[node.output[0]] = (plan.dims(node.input[0]) or [])[part]
        elif walk.is_op(node, "Gather") and (dims := shapes.get(node.input[0])):
            index = plan.constant(node.input[1])
            if index is not None and index.size == 1 and -len(dims) <= index.item() < len(dims):
                shapes[node.output[0]] = [dims[index.item()]]
    return (name for name, dims in shapes.items() if len(dims) == 1 and dims[0] in symbols)


def _positions(plan: Plan) -> set[str]:
    """Return the tensors that grow with the length of an input, and what is computed from them."""

    def is_open(name: str) -> bool:
        return not all(isinstance(size, int) for size in plan.dims(name) or [None])

    starts = [value.name for value in plan.graph.input if "position" in value.name.lower()]
    starts += [node.output[0] for node in plan.all_nodes if walk.is_op(node, "Range", "CumSum")]
    sums = (node.output[0] for node in plan.all_nodes if walk.is_op(node, "ReduceSum") and is_open(node.input[0]))
    return dataflow.downstream(plan.all_nodes, [*filter(is_open, starts), *sums, *_open_lengths(plan)], _GROWING)


def _keep_positions_exact(plan: Plan) -> None:
    counts, makers = _counts(plan)
    if not counts:
        return
    readers = [node for node in plan.all_nodes if not counts.isdisjoint(node.input) and node.op_type not in HEAVY]
    positions = counts & _positions(plan)
    # Other inputs of these nodes keep their scales. Only the counts are followed back.
    users = [node for node in readers if _needs_exact_input(plan, node)]
    users += [node for node in readers if node.op_type != "Shape" and not positions.isdisjoint(node.input)]
    needed = dataflow.upstream(makers, (name for node in users for name in node.input), dataflow.AllBut())
    masks = {plan.key(n) for n in makers if n.op_type == "Cast" and plan.extremes(n.output[0]) in _MASK_RANGES}
    chosen = {plan.key(node) for node in users} | needed.intersection(map(plan.key, makers)) - (masks - positions)
    nodes = (node for node in plan.all_nodes if plan.key(node) in chosen)
    keep_exact(plan, nodes, "it computes positions or lengths, which must be exact at any input length")


def _probe_positions_and_lengths() -> bool:
    text = """g (int64[1] n) => (int64[1] y) <float half = {0.5}> {
        f = Cast<to = 1>(n)  h = Mul(f, half)  y = Cast<to = 7>(h) }"""
    result = probing.static(probing.model(text), [{"n": np.array([n], np.int64)} for n in (2, 10)])
    return bool(probing.run(result, {"n": np.array([100], np.int64)})[0] != 50)


POSITIONS_AND_LENGTHS = Fix(
    name="positions-and-lengths",
    fault="Token positions are clipped to the longest sample, and lengths that are computed in float come out wrong.",
    probe=_probe_positions_and_lengths,
    cure=(Step(PLAN, _keep_positions_exact), READ_UNROUNDED),
)
