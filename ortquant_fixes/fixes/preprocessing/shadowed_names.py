"""After preprocessing, a name that several graphs use cannot be taken for another graph's tensor.

The optimizer gives its float16 Casts in a subgraph names that an outer graph has. And it keeps the shape annotation of
a tensor that it removes from one If branch, while the other branch may have a different tensor of that name.
"""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, ModelProto, TypeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.pipeline import AFTER, Run
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_named
from ortquant_fixes.graph.names import separate_scopes
from ortquant_fixes.patching.fix import Fix, Step

_CAST_PREFIXES = ("InsertedPrecisionFreeCast_", "InsertedCast_")


def _shadows_a_cast(graph: GraphProto) -> bool:
    outer = {name for node in graph.node for name in node.output if name.startswith(_CAST_PREFIXES)}
    subgraphs = [subgraph for node in graph.node for subgraph in walk.subgraphs(node)]
    inner = (name for subgraph in subgraphs for node in walk.nodes(subgraph) for name in node.output)
    return not outer.isdisjoint(inner) or any(map(_shadows_a_cast, subgraphs))


def _drop_stale_shapes(graph: GraphProto) -> None:
    """Remove each annotation whose tensor is gone, if another graph has a tensor of that name and another type."""
    types: dict[str, list[TypeProto | None]] = {}
    for scope in walk.graphs(graph):
        annotations = walk.value_infos(scope)
        for name in walk.defined_names(scope):
            types.setdefault(name, []).append(annotations[name].type if name in annotations else None)

    def visit(scope: GraphProto, outer: set[str]) -> None:
        visible = outer | walk.defined_names(scope)
        gone = (value for value in scope.value_info if value.name not in visible)
        stale = {value.name for value in gone if any(kind != value.type for kind in types.get(value.name, ()))}
        remove_named(scope.value_info, stale)
        for node in scope.node:
            for subgraph in walk.subgraphs(node):
                visit(subgraph, visible)

    visit(graph, set())


def _separate(model: ModelProto, _run: Run) -> ModelProto:
    if any(map(walk.subgraphs, model.graph.node)):
        _drop_stale_shapes(model.graph)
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


SHADOWED_NAMES = Fix(
    name="shadowed-names",
    fault="Preprocessing makes a float16 model with subgraphs invalid, by using a name twice.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(AFTER, _separate),),
)
