"""The names that upstream gives its casts are free, and it can tell all tensors apart.

It names a cast after a tensor or, on older releases, after a node, which may have no name. And it keeps the tensors of
all subgraphs in one table.
"""

from __future__ import annotations

import re
from collections import Counter

from onnx import TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16.conversion import PREPARE, REPAIR, Conversion, converted, is_unusable
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_repeats
from ortquant_fixes.graph.names import Names, rename_values, separate_node_names, separate_scopes
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES, release_is

_CAST_NAME = re.compile(r"(.*)_(?:(?:in|out)put_cast_\d+|cast_to_(?:fp16|fp32|bfloat16))")
_OUTER_CAST = re.compile(r"graph_(?:in|out)put_cast\d+")


def _scopes_get_mixed_up(conversion: Conversion) -> bool:
    scopes = list(walk.graphs(conversion.model.graph))
    counts = Counter(name for scope in scopes for name in walk.defined_names(scope))
    floats = Counter(each.name for scope in scopes for each in scope.initializer if each.data_type == TensorProto.FLOAT)
    cast = (node for scope in scopes for node in scope.node if conversion.gets_casts(node))
    is_cast_twice = any(counts[name] > 1 for node in cast for name in (*node.input[:], *node.output[:]))
    return is_cast_twice or any(count > 1 for count in floats.values())


def _free_names(conversion: Conversion) -> None:
    """An earlier conversion has left such names."""
    graph, keeps_ends = conversion.model.graph, bool(conversion.arguments["keep_io_types"])
    cast = filter(conversion.gets_casts, walk.nodes(graph))
    stems = {name for node in cast for name in (node.name, *node.input[:], *node.output[:])}
    names, ends = Names.of_values(graph), {value.name for value in (*graph.input, *graph.output)}
    found = filter(None, map(_CAST_NAME.fullmatch, sorted(names.taken - ends)))
    spent = (each[0] for each in found if each[1] in stems or (keeps_ends and each[1].startswith("graph")))
    if renamed := {name: names.fresh(f"{name}_old") for name in spent}:
        rename_values(graph, lambda name: renamed.get(name, name))
    for node in graph.node if keeps_ends else ():
        if _OUTER_CAST.fullmatch(node.name):  # Upstream would take it for one of its new ones.
            node.name += "_old"


def _prepare(conversion: Conversion) -> None:
    graph = conversion.model.graph
    if _scopes_get_mixed_up(conversion):
        separate_scopes(graph)
    nodes = list(filter(conversion.gets_casts, walk.nodes(graph))) if release_is("<1.25") else []
    counts = Counter(node.name for node in nodes)
    for node in [node for node in nodes if counts[node.name] > 1]:
        conversion.name(node)
    _free_names(conversion)


def _repair(conversion: Conversion) -> None:
    """From 1.25 to 1.31 each reader of a tensor gets the same cast again."""
    graph = conversion.model.graph
    remove_repeats(graph.node, lambda node: (*node.input, *node.output) if walk.is_op(node, "Cast") else None)
    separate_node_names(graph)


def _probe() -> bool:
    text = "g (float[2] x) => (float[2] y) { x_cast_to_fp32 = Max(x, x)  y = Min(x_cast_to_fp32, x) }"
    return is_unusable(converted(probing.model(text)))


FIX = Fix(
    name="fp16-names",
    kind=Kind.CORRECTNESS,
    fault="The float16 converter gives its casts names that are taken, and mixes up the tensors of sibling branches.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(PREPARE, _prepare), Step(REPAIR, _repair)),
    needs=("fp16-order",),
)
