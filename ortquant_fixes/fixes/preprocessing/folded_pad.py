"""A Pad with zeros is kept apart from the pool after it.

The optimizer folds it into the pool's own padding. But a MaxPool ignores that, so a negative border stays negative.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnx import ModelProto, NodeProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.pipeline import BEFORE, Run
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.qdq import Pairs, keep_unfused
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is


def _never_negative(nodes: list[NodeProto], constants: dict[str, TensorProto]) -> set[str]:
    def has_floor(clip: NodeProto) -> bool:
        lowest = constants.get(walk.operand(clip, 1))
        return bool((walk.attribute(clip, "min", -1) if lowest is None else weights.to_array(lowest).item()) >= 0)

    sources = (n for n in nodes if walk.is_op(n, "Relu", "Sigmoid", "Abs") or (walk.is_op(n, "Clip") and has_floor(n)))
    kept = {"Identity", "Cast", "Transpose", "MaxPool", "AveragePool"}
    return dataflow.downstream(nodes, (node.output[0] for node in sources), kept)


def _keep_apart(model: ModelProto, _request: Request | None = None) -> bool:
    nodes = list(walk.nodes(model.graph))
    pads = [
        node for node in nodes if walk.is_op(node, "Pad") and walk.attribute(node, "mode", b"constant") == b"constant"
    ]
    if not pads:
        return False
    constants = Pairs(model.graph).constants
    pads = [
        pad
        for pad in pads
        if walk.operand(pad, 2) not in constants or not weights.to_array(constants[pad.input[2]]).any()
    ]
    harmless = _never_negative(nodes, constants)

    def padded(sources: Iterable[NodeProto]) -> set[str]:
        return dataflow.downstream(nodes, (pad.output[0] for pad in sources), {"Cast", "Identity"})

    at_risk = {"MaxPool": padded(pad for pad in pads if pad.input[0] not in harmless)}
    if release_is("<1.21"):  # These do not tell an AveragePool to count the padding.
        at_risk["AveragePool"] = padded(pads)
    pools = (n for n in nodes if n.op_type in at_risk and n.input[0] in at_risk[n.op_type])
    slots = {node.output[0]: 0 for node in pools if not walk.attribute(node, "count_include_pad")}
    keep_unfused(model.graph, slots)
    return bool(slots)


def _keep_from_optimizer(model: ModelProto, run: Run) -> None:
    if not run.options["skip_optimization"]:
        _keep_apart(model)


def _probe() -> bool:
    text = """g (float[1, 4, 4, 4] x) => (float[1, 4, 3, 3] y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        n = Neg(x)  p = Pad(n, pads)  y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(p) }"""
    source = probing.model(text)
    return probing.differs(source, probing.preprocessed(source))


FOLDED_PAD = Fix(
    name="folded-pad",
    fault="The optimizer folds a Pad with zeros into a MaxPool, whose border then turns negative.",
    releases=">=1.20,<1.32",
    probe=_probe,
    cure=(Step(BEFORE, _keep_from_optimizer), Step(REWRITE, _keep_apart)),
)
