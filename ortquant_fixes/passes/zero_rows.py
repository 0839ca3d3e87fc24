"""Find the tensors whose rows of zeros, as in a padded batch, must stay exactly zero.

Shifting such a row turns it into rounding noise, which a normalization then amplifies to the size of a real row. The
samples need not hold such a row, so this is read from the graph. An unknown operator is assumed both to give zeros and
to amplify noise.
"""

from __future__ import annotations

import numpy as np

from ortquant_fixes.graph.dataflow import Dataflow, Node, Value
from ortquant_fixes.graph.layers import weight_at
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.passes.layer_groups import BIAS

_MOVES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split", "Gather")
_BIASED = ("Gemm", "Conv", "LayerNormalization", "BatchNormalization")
_POSITIVE = ("Softmax", "Sigmoid", "Exp")
_SMOOTH = ("Neg", "Tanh", "Erf", "Gelu", "LeakyRelu", "ReduceMean", "ReduceSum")
_FILLED_BY_FIRST_INPUT = (
    *(*_MOVES, *_SMOOTH, *_BIASED),
    *("Cast", "Pow", "Sqrt", "Reciprocal", "RMSNormalization", "SimplifiedLayerNormalization"),
)
_KEEP_NOISE_SMALL = (
    *(*_MOVES, *_SMOOTH, *_POSITIVE),
    *("Add", "Sub", "Sum", "Mul", "MatMul", "Gemm", "Conv", "Relu", "Clip", "Concat", "Where", "Shape"),
)
_LEAST_SPREAD = 1e-4


def _fills_rows(node: Node, slot: int, filled: set[Value]) -> bool:
    """Return whether this input is known to have no row of zeros.

    A constant counts only if it varies along each row: an epsilon is too small, and a LayerNormalization removes a bias
    that is the same for all channels.
    """
    if constant := weight_at(node, slot):
        rows = np.atleast_1d(constant.read().squeeze())
        return bool(rows.size and np.ptp(rows, axis=-1).min() > _LEAST_SPREAD)
    return node.inputs.get(slot) in filled


def _has_no_zero_row(node: Node, filled: set[Value]) -> bool:
    if node.is_op("Add", "Sum"):
        return any(_fills_rows(node, slot, filled) for slot in node.inputs)
    if node.is_op("Mul", "MatMul", "Div"):
        computed = [value for slot, value in node.inputs.items() if not weight_at(node, slot)]
        return bool(computed) and filled.issuperset(computed)
    if node.is_op(*_POSITIVE) or (node.is_op(*_BIASED) and _fills_rows(node, BIAS, filled)):
        return True
    return node.is_op(*_FILLED_BY_FIRST_INPUT) and _fills_rows(node, 0, filled)


def _keeps_noise_small(node: Node) -> bool:
    if node.is_op("Cast"):
        return node.attribute("to") in FLOAT_TYPES
    return node.is_op(*_KEEP_NOISE_SMALL) or (node.is_op("Div") and weight_at(node, 1) is not None)


def fragile_values(flow: Dataflow) -> set[Value]:
    """Return the tensors that may hold a row of zeros, and that lead to a node which would amplify noise in it."""
    nodes = [node for scope in flow.scopes for node in scope.nodes]
    filled: set[Value] = set()
    for node in nodes:
        if _has_no_zero_row(node, filled):
            filled.update(node.outputs)
    fragile: set[Value] = set()
    pending = [value for node in nodes if not _keeps_noise_small(node) for value in node.inputs.values()]
    while pending:
        value = pending.pop()
        if value in filled or value in fragile:
            continue
        fragile.add(value)
        if (source := value.producer) and not source.is_op("Shape"):
            pending += source.inputs.values()
            inner = (result for branch in source.branches for each in branch.nodes for result in each.outputs)
            pending += (result for result in inner if result.is_output)
    return fragile
