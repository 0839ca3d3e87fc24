"""Calibrate and statically quantize the nodes inside If branches when `EnableSubgraph` is on.

The calibrator gets a model in which the branches' tensors are visible in the main graph. The quantizer gets a flat
graph, in which the branches' nodes are part of the main graph. So neither needs to know about subgraphs. The bodies of
Loop and Scan stay float.

This happens only inside `quantize_static`, because a calibrator that the caller ran has no ranges for the branches. The
flat graph cannot run, so the fix is off if a subclass or a patch could see it.
"""

from __future__ import annotations

from typing import Any

from onnx import GraphProto, ModelProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import StateKey
from ortquant_fixes.fixes.hosts.job import REWRITE, RUNNING_JOB
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH, MAKE_LOADABLE, PLAN
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.branches import FlatGraph, hoist_large_initializers
from ortquant_fixes.graph.exposing import expose_branch_values
from ortquant_fixes.graph.names import separate_node_names, separate_scopes
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.runtime.release import release_is

_FLAT_GRAPH = StateKey[FlatGraph]()


def _float_tensors(graph: GraphProto) -> dict[str, int]:
    """Return the element type of each computed float tensor in a graph and its If branches."""
    scopes = [graph, *walk.branches(graph)]
    constants = {tensor.name for scope in scopes for tensor in scope.initializer}
    types = {
        name: value.type.tensor_type.elem_type for scope in scopes for name, value in walk.value_infos(scope).items()
    }
    return {name: kind for name, kind in types.items() if kind in FLOAT_TYPES and name not in constants}


def _has_branch_work(model: ModelProto, request: Request) -> bool:
    """Return whether the request asks for static quantization of a node that lies in an If branch."""
    if not request.enters_subgraphs or request.mode not in (Mode.QDQ, Mode.OPERATORS):
        return False
    nodes = [node for branch in walk.branches(model.graph) for node in branch.node if request.wants(node)]
    floats = _float_tensors(model.graph) if nodes else {}
    return any(not request.only_follows(node) and node.output[0] in floats for node in nodes)


def _separate_names(model: ModelProto, request: Request) -> bool:
    if request.is_whole_job and _has_branch_work(model, request):
        separate_scopes(model.graph)
        for name, new_names in separate_node_names(model.graph, across_graphs=True).items():
            request.alias(name, new_names)
    return False


def _expose_branch_tensors(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> None:
    proceed(calibrator, *args, **kwargs)
    job = RUNNING_JOB.get()
    if job and _has_branch_work(calibrator.model, job.request):
        graph, op_types = calibrator.model.graph, calibrator.op_types_to_calibrate
        floats = _float_tensors(graph)
        nodes = (node for branch in walk.branches(graph) for node in branch.node if node.op_type in op_types)
        wanted = {name: floats[name] for node in nodes for name in (*node.input, *node.output) if name in floats}
        expose_branch_values(calibrator.model, wanted)
        calibrator._ortquant_branch_tensors = set(wanted)


def _select_branch_tensors(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> Any:
    selected, value_infos = proceed(calibrator, *args, **kwargs)
    selected.update(getattr(calibrator, "_ortquant_branch_tensors", ()))
    return selected, value_infos


def _was_reached(plan: Plan, branch: GraphProto) -> bool:
    """Return whether any sample took this branch. Otherwise its tensors have the range [0, 0], or none."""
    ranges = (
        plan.ranges[name].range_value for node in walk.nodes(branch) for name in node.output if name in plan.ranges
    )
    return any(low <= high and (low or high) for low, high in ranges)


def _flatten(plan: Plan) -> None:
    if RUNNING_JOB.get() and _has_branch_work(plan.model, plan.request):
        for branch in walk.branches(plan.graph):
            if not _was_reached(plan, branch):
                for node in filter(plan.request.wants, branch.node):
                    if any(map(plan.is_float, node.output)):
                        plan.keep_float(node, "no calibration sample takes its branch")
        plan.state[_FLAT_GRAPH] = FlatGraph(plan.graph)
        plan.refresh()


def _report_float_subgraphs(plan: Plan) -> None:
    if plan.mode is Mode.DYNAMIC or not plan.request.enters_subgraphs:
        return
    for node in plan.graph.node:
        inner = (each for subgraph in walk.subgraphs(node) for each in walk.nodes(subgraph))
        if any(
            plan.request.wants(each) and not plan.request.only_follows(each) and plan.is_float(each.output[0])
            for each in inner
        ):
            cause = "only quantize_static with onnxruntime's own quantizer calibrates it"
            cause = cause if walk.is_op(node, "If") else "it cannot be calibrated"
            plan.note(
                f"The subgraph stays float, as {cause} (quantize_dynamic needs no calibration)", walk.describe(node)
            )


def _restore_branches(plan: Plan) -> None:
    if (flat := plan.state.get(_FLAT_GRAPH)) is not None:
        flat.restore()


def _hoist_weights(model: ModelProto) -> bool:
    """Move the weights of If branches to the main graph, and return whether any was moved.

    The optimizer inlines a branch whose condition is constant, and some releases then fail if it holds a weight.
    """
    nodes = list(walk.nodes(model.graph)) if release_is(">=1.24,<1.28") else []
    fixed = dataflow.constants(nodes, (tensor.name for tensor in walk.initializers(model.graph)), ("Shape", "Size"))
    is_inlined = any(walk.is_op(node, "If") and node.input[0] in fixed for node in nodes)
    return is_inlined and hoist_large_initializers(model.graph)


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) { m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)  y = If(c) <
        then_branch = a () => (float[2, 4] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 4] v) { v = Neg(x) }> }"""
    source = probing.model(text, w=(4, 4))
    result = probing.operators(source, extra_options={"EnableSubgraph": True})
    return probing.lacks(result, "QLinearMatMul") or probing.differs(source, result)


STATIC_BRANCHES = Fix(
    name="static-branches",
    fault="Even with `EnableSubgraph`, static quantization skips the nodes in If branches without a warning.",
    probe=_probe,
    cure=(
        Step(REWRITE, _separate_names),
        Patch(seams.CALIBRATOR_INIT, _expose_branch_tensors),
        Patch(seams.seam("calibrate", "CalibraterBase.select_tensors_to_calibrate", "model"), _select_branch_tensors),
        Step(PLAN, _flatten),
        Step(PLAN, _report_float_subgraphs),
        Step(FINISH, _restore_branches),
        Step(MAKE_LOADABLE, _hoist_weights),
    ),
    yields_to=(seams.MODEL_HOLDERS, seams.QUANTIZER.only("__init__")),
    fallback=(Step(PLAN, _report_float_subgraphs),),
)
