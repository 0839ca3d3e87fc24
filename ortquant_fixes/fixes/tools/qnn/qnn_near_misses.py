"""Nodes that only resemble a fusion's pattern are left as they are.

Upstream crashes where the graph ends before the pattern does, or a size is a symbol. And it removes tensors that the
caller or a subgraph still reads.
"""

from __future__ import annotations

from typing import Any

from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.qnn import calls
from ortquant_fixes.fixes.tools.qnn.proposals import Proposal
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _fuse(proceed: Any, fusion: Any, *args: Any, **kwargs: Any) -> None:
    proposal = Proposal(fusion)
    try:
        proceed(fusion, *args, **kwargs)
    except (KeyError, TypeError, ValueError):  # A tensor without a reader, a symbol for a size, an array for a number.
        proposal.withdraw()
        return
    lost = _outputs(proposal.removed) - _outputs(proposal.added)
    if lost and not lost.isdisjoint(walk.observed_names(fusion.model.graph())):
        log_change(FIX, [walk.describe(proposal.removed[0])])
        proposal.withdraw()


def _outputs(nodes: list[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output[:]}


def _apply(proceed: Any, fusion: Any) -> Any:
    """Upstream ends by removing the constants that no node of the main graph reads."""
    graph = fusion.model.graph()
    captured = {name for node in graph.node for name in walk.captures(node)}
    tensors = [tensor for tensor in graph.initializer if tensor.name in captured]
    inputs = [value for value in graph.input if value.name in captured]
    constants = [node for node in graph.node if walk.is_op(node, "Constant") and node.output[0] in captured]
    result = proceed(fusion)
    if lost := captured and captured - walk.defined_names(graph):
        graph.initializer.extend(tensor for tensor in tensors if tensor.name in lost)
        graph.input.extend(value for value in inputs if value.name in lost)
        for node in (node for node in constants if node.output[0] in lost):
            graph.node.insert(0, node)
        log_change(FIX, (f"tensor {name!r}" for name in sorted(lost)))
    return result


def _probe() -> bool:
    text = """g (float[2, 8] x) => (float[2, 8] y, float[2, 8] e)
        <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half) }"""
    source = probing.model(text)
    return probing.differs(source, calls.preprocessed(source))


FIX = Fix(
    name="qnn-near-misses",
    kind=Kind.CORRECTNESS,
    fault="A fusion crashes on part of its pattern, or removes a tensor that an output or a subgraph needs.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        Patch(seams.FUSE_LAYER_NORM, _fuse),
        Patch(seams.late(seams.GELU, "FusionGelu.fuse"), _fuse),
        Patch(seams.late(seams.LP_NORM, "FusionLpNormalization.fuse"), _fuse),
        Patch(seams.late(seams.SPACE_TO_DEPTH, "FusionSpaceToDepth.fuse"), _fuse, ">=1.23"),
        Patch(seams.late(seams.FUSION, "Fusion.apply"), _apply),
    ),
)
