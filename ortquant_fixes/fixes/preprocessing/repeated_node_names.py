"""Nodes that share a name get one each. onnx allows that, and onnxruntime does not."""

from __future__ import annotations

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.pipeline import BEFORE, Run
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import separate_node_names
from ortquant_fixes.patching.fix import Fix, Step


def _separate(model: ModelProto, request: Request) -> bool:
    for name, new_names in separate_node_names(model.graph).items():
        request.alias(name, new_names)
    return False


def _separate_for_optimizer(model: ModelProto, _run: Run) -> None:
    separate_node_names(model.graph)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, w)  y = MatMul(h, w) }", w=(4, 4))
    twins = copy_of(source)
    for node in twins.graph.node:
        node.name = "same"
    return probing.differs(source, probing.preprocessed(twins))


REPEATED_NODE_NAMES = Fix(
    name="repeated-node-names",
    fault="Two nodes of one name stop the optimizer and calibration.",
    releases=">=1.16",
    probe=_probe,
    cure=(
        Step(BEFORE, _separate_for_optimizer),
        Step(REWRITE, _separate),
    ),
)
