"""An Add, Mul or Softmax stays float if its result can be empty.

On two or more threads, QLinearAdd and QLinearMul end the process on many empty tensors. Before 1.32, QLinearSoftmax
fails on all of them.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.sample_facts import (
    SAMPLE_FACTS,
    WATCH_SHORTCUTS,
    empty_tensors,
)
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.qdq import EIGHT_BITS
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is

_SELECTING = ("NonZero", "Compress", "NonMaxSuppression")  # They may find nothing, even if no sample shows it.
_KEEPS_EMPTY = (dataflow.ARITHMETIC - {"Concat"}) | {"Gather", "GatherND", "GatherElements", "Where", "Exp", "Log"}
_KEEPS_EMPTY |= {"Relu", "Sigmoid", "Tanh", "Sqrt", "Pow", "Softmax"}


def _maybe_empty(plan: Plan) -> set[str]:
    seen = {*empty_tensors(plan), *(name for name in plan.ranges if 0 in (plan.dims(name) or ()))}
    selected = [node.output[0] for node in plan.all_nodes if walk.is_op(node, *_SELECTING)]
    found = dataflow.downstream(plan.all_nodes, seen, _KEEPS_EMPTY)
    found |= dataflow.downstream(plan.all_nodes, selected, _KEEPS_EMPTY | {"MatMul", "Gemm"})
    return {name for name in found if not all(isinstance(size, int) and size for size in plan.dims(name) or [None])}


def _has_faulty_kernel(plan: Plan, node: NodeProto) -> bool:
    if not walk.is_op(node, "Add", "Mul"):
        return walk.is_op(node, "Softmax") and release_is("<1.32")
    # The kernels are sound where both operands end in an axis of several elements, as with a bias.
    shapes = (plan.initializers[name].dims if name in plan.initializers else plan.dims(name) for name in node.input)
    return not all(dims and isinstance(dims[-1], int) and dims[-1] > 1 for dims in shapes)


def _keep_float(plan: Plan) -> None:
    if plan.mode is Mode.DYNAMIC or plan.request.activation_type not in EIGHT_BITS or not (empty := _maybe_empty(plan)):
        return
    wanted = {plan.key(node) for node in plan.wanted}
    scaled = {name for node in plan.wanted for name in (*node.input, *node.output)}

    def gets_kernel(node: NodeProto) -> bool:
        """A session also fuses a float node that has Q/DQ pairs all around it."""
        is_surrounded = plan.mode is Mode.QDQ and scaled.issuperset([*node.input, *node.output])
        return plan.is_float(node.output[0]) and (plan.key(node) in wanted or is_surrounded)

    nodes = [node for node in plan.all_nodes if node.output[0] in empty and _has_faulty_kernel(plan, node)]
    plan.avoid_kernel(list(filter(gets_kernel, nodes)), "its integer kernel crashes on an empty tensor")


def _probe() -> bool:
    """It reads the result, as running it would end the process."""
    text = """g (float[8] x) => (float[N] y) <float half = {0.5}> {
        keep = Greater(x, half)  found = Compress(x, keep)  y = Mul(found, half) }"""
    result = probing.operators(probing.model(text), feeds=[{"x": np.arange(8, dtype=np.float32)}])
    return not probing.lacks(result, "QLinearMul")


EMPTY_TENSORS = Fix(
    name="empty-tensors",
    fault="On an empty tensor, a quantized Add or Mul ends the process, and a quantized Softmax fails.",
    probe=_probe,
    cure=(SAMPLE_FACTS, WATCH_SHORTCUTS, Step(PLAN, _keep_float)),
)
