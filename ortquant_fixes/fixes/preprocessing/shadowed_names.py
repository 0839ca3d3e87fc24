"""A subgraph does not define a name that an outer graph has. The optimizer's float16 Casts get such names."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.pipeline import AFTER, Run
from ortquant_fixes.graph import verify, walk
from ortquant_fixes.graph.names import separate_scopes
from ortquant_fixes.patching.fix import Fix, Kind, Step


def _separate(model: ModelProto, _run: Run) -> ModelProto:
    has_subgraphs = any(map(walk.subgraphs, model.graph.node))
    if has_subgraphs and "single static assignment" in (verify.structure_fault(verify.stubbed(model)) or ""):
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
