"""A Clip on a graph input becomes Max and Min. onnxruntime's optimizer fails to fuse it with a QuantizeLinear."""

from __future__ import annotations

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.planner import MAKE_LOADABLE
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import as_max_and_min, replace_own_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Step


def _to_max_and_min(model: ModelProto) -> bool:
    graph, names = model.graph, Names.of_values(model.graph)
    computed = {name for node in graph.node for name in node.output}
    return replace_own_nodes(
        graph,
        lambda node: walk.is_op(node, "Clip") and node.input[0] not in computed and any(node.input[1:]),
        lambda node: as_max_and_min(node, node.input[1:], names),
    )


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) <float top = {6}> { c = Clip(x, , top)  y = MatMul(c, w) }"
    source = probing.model(text, w=(4, 4))
    result = probing.static(source)
    return probing.differs(source, result, optimize=True) or any(t.name == "w" for t in result.graph.initializer)


CLIPPED_INPUTS = Fix(
    name="clipped-inputs",
    fault="A quantized model with a Clip on its input does not load in a default session.",
    releases=">=1.18,<1.24",
    probe=_probe,
    cure=(Step(MAKE_LOADABLE, _to_max_and_min),),
    needs=("default-session",),
)
