"""A weight that several nodes read is stored once, and its float values stay exactly as long as something reads them.

Upstream writes the same tensors and DequantizeLinear node for each reader. RTN keeps the float values of a weight with
two readers, and drops those of one that a subgraph reads too. And on some releases the integer kernels compute wrong
results for a weight that float16 layers share, or that a subgraph reads from the graph around it.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from onnx import GraphProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.layers import drop_unread
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_repeats, remove_where, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.passes.blocks.kernel_faults import avoid_kernel_faults
from ortquant_fixes.patching.fix import Fix, Kind
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

_MADE_PER_READER = ("DequantizeLinear", "Transpose")


def _drop_repeats(scope: GraphProto) -> list[str]:
    tensors = remove_repeats(scope.initializer, lambda tensor: tensor.name)
    nodes = remove_repeats(scope.node, lambda node: node.output[0] if walk.is_op(node, *_MADE_PER_READER) else None)
    return [*tensors, *nodes]


def _dequantize_beside_the_weights(graph: GraphProto, given: Container[str]) -> list[str]:
    """Move upstream's nodes up to the graph that has their weight. The names in `given` are the user's.

    Left in a subgraph, they may repeat a name of the graph around it, and the session's optimizer fails on them.
    """
    moved = []
    for home in reversed(list(walk.graphs(graph))):
        made, nodes = {tensor.name for tensor in home.initializer if tensor.name not in given}, []
        for scope in list(walk.graphs(home))[1:]:
            for node in scope.node:
                if walk.is_op(node, *_MADE_PER_READER) and node.input[0] in made:
                    made.add(node.output[0])
                    nodes.append(node)
            remove_where(scope.node, lambda node, made=made: not made.isdisjoint(node.output))  # type: ignore[misc]
        if nodes:
            set_nodes(home, [*nodes, *home.node])
            moved += [node.output[0] for node in nodes]
    return moved


def _keep_what_is_read(graph: GraphProto, floats: dict[str, TensorProto]) -> list[str]:
    present, read = {tensor.name for tensor in graph.initializer}, walk.read_names(graph)
    lost = [name for name in floats if name in read and name not in present]
    graph.initializer.extend(floats[name] for name in lost)
    return [*lost, *drop_unread(graph, floats)]


def _process(proceed: Any, quantizer: Any) -> None:
    request = Request(quantizer)
    given = Names.of_values(request.model.graph).taken
    floats = {each.weight.name: each.weight.tensor for each in request.reached_layers()} if request.is_like_rtn else {}
    proceed(quantizer)
    graph = request.model.graph
    changed = _dequantize_beside_the_weights(graph, given) if request.is_qdq else []
    changed += [name for scope in walk.graphs(graph) for name in _drop_repeats(scope)]
    changed += _keep_what_is_read(graph, floats)
    log_change(FIX, (f"tensor {name!r}" for name in changed))
    log_change(FIX, map(walk.describe, avoid_kernel_faults(graph)))


def _probe() -> bool:
    text = "g (float[4, 32] x) => (float[4, 32] y) { h = MatMul(x, w)  y = MatMul(h, w) }"
    return release_is(">=1.19") and calls.is_invalid(calls.as_qdq(probing.model(text, 21, 10, w=(32, 32))))


FIX = Fix(
    name="nbits-shared-weights",
    kind=Kind.CORRECTNESS,
    fault="A weight with several readers breaks the 4-bit QDQ format, and RTN stores it twice or drops it.",
    releases=">=1.19",
    probe=_probe,
    cure=seams.around_process(_process),
)
