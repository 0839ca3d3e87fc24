"""Nodes are put in topological order. onnxruntime runs them in any order, but inference and the quantizer do not."""

from __future__ import annotations

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.pipeline import BEFORE, Run
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Step


def _sort(model: ModelProto, _context: Run | Request) -> bool:
    return sort_nodes(model.graph)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(h, w)  h = Tanh(x) }", w=(4, 4))
    return probing.differs(source, probing.preprocessed(source, skip_optimization=True))


UNSORTED_NODES = Fix(
    name="unsorted-nodes",
    fault="A model whose nodes are out of order comes out invalid, or partly float.",
    releases=">=1.16",
    probe=_probe,
    cure=(
        Step(BEFORE, _sort),
        Step(REWRITE, _sort),
    ),
)
