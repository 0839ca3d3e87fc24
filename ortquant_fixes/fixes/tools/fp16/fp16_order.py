"""Each cast goes into the graph of the tensor that it reads, and before its own readers."""

from __future__ import annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16.conversion import REPAIR, Conversion, converted, is_unusable
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _place_casts(conversion: Conversion) -> None:
    graph = conversion.model.graph
    homes = {name: scope for scope in reversed(list(walk.graphs(graph))) for name in walk.defined_names(scope)}
    moved = {}
    # One cast may read another, and then follows it.
    casts = [node for node in graph.node if walk.is_op(node, "Cast")]
    while misplaced := [node for node in casts if homes.get(node.input[0], graph) is not homes[node.output[0]]]:
        for node in misplaced:
            homes[node.output[0]] = homes[node.input[0]]
            moved[node.output[0]] = node
    for name, node in moved.items():
        homes[name].node.append(node)
    inner = {name: scope for name, scope in homes.items() if scope is not graph}
    annotated = {name for scope in list(walk.graphs(graph))[1:] for name in walk.value_infos(scope)}
    strays = {*moved, *(node.input[0] for node in moved.values())}
    for value in graph.value_info:
        if value.name in strays and value.name not in annotated:
            inner[value.name].value_info.append(value)
    remove_where(graph.value_info, lambda value: value.name in strays)
    remove_where(graph.node, lambda node: not moved.keys().isdisjoint(node.output))
    sort_nodes(graph)


def _probe() -> bool:
    return is_unusable(converted(probing.model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), keep_io_types=True))


FIX = Fix(
    name="fp16-order",
    kind=Kind.CORRECTNESS,
    fault="The float16 converter appends its casts to the main graph, out of order and also for nodes in subgraphs.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(REPAIR, _place_casts),),
)
