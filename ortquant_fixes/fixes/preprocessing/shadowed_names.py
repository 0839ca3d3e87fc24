"""A subgraph does not define a name that an outer graph has. The optimizer's float16 Casts get such names."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.pipeline import AFTER, Run
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import separate_scopes
from ortquant_fixes.patching.fix import Fix, Kind, Step

_CAST_PREFIXES = ("InsertedPrecisionFreeCast_", "InsertedCast_")


def _shadows_a_cast(graph: GraphProto) -> bool:
    outer = {name for node in graph.node for name in node.output if name.startswith(_CAST_PREFIXES)}
    subgraphs = [subgraph for node in graph.node for subgraph in walk.subgraphs(node)]
    inner = (name for subgraph in subgraphs for node in walk.nodes(subgraph) for name in node.output)
    return not outer.isdisjoint(inner) or any(map(_shadows_a_cast, subgraphs))


def _separate(model: ModelProto, _run: Run) -> ModelProto:
    if _shadows_a_cast(model.graph):
        separate_scopes(model.graph)
    return model


def _probe() -> bool:
    text = """g (float16[2, 4] x) => (float16[2, 4] y) {
        h = MatMul(x, w)  m = ReduceMax<keepdims = 0>(x)  c = Greater(m, zero)  y = If(c) <
        then_branch = a () => (float16[2, 4] u) { u = MatMul(h, w) },
        else_branch = b () => (float16[2, 4] v) { v = Neg(h) }> }"""
    source = probing.model(text, w=np.eye(4, dtype=np.float16), zero=np.zeros((), np.float16))
    return probing.differs(source, probing.preprocessed(source))


FIX = Fix(
    name="shadowed-names",
    kind=Kind.CORRECTNESS,
    fault="Preprocessing makes a float16 model with subgraphs invalid, by using a name twice.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(AFTER, _separate),),
)
