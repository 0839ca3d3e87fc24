"""Where most weights are used in subgraphs, those are quantized too, unless the caller passes `EnableSubgraph`."""

from __future__ import annotations

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.layers import weight_sizes
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.patching.runner import log_change


def _enable_if_most(model: ModelProto, request: Request) -> bool:
    # A client's own calibrator has no ranges for subgraphs, and no calibrator has any for a loop.
    is_dynamic = request.mode is Mode.DYNAMIC
    if "EnableSubgraph" in request.extra or not (is_dynamic or request.is_whole_job):
        return False
    reachable = list(walk.graphs(model.graph))[1:] if is_dynamic else list(walk.branches(model.graph))
    inner = {name for scope in reachable for node in scope.node if request.wants(node) for name in node.input}
    sizes = weight_sizes(model.graph) if inner else {}
    if sum(sizes[name] for name in inner & sizes.keys()) > sum(sizes.values()) / 2:
        request.add_option("EnableSubgraph", True)
        log_change(SKIPPED_SUBGRAPHS, ["the option EnableSubgraph"])
    return False


def _probe() -> bool:
    text = """g (float[2, 16] x) => (float[2, 16] y) <bool c = {1}> { y = If(c) <
        then_branch = a () => (float[2, 16] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 16] v) { v = Neg(x) }> }"""
    return probing.lacks(probing.dynamic(probing.model(text, w=(16, 16))), "MatMulInteger")


SKIPPED_SUBGRAPHS = Fix(
    name="skipped-subgraphs",
    fault="A model whose weights are used under an If, such as a merged decoder, comes back unquantized.",
    probe=_probe,
    cure=(Step(REWRITE, _enable_if_most),),
)
