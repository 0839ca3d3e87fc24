"""A Gemm that the user listed stays listed when dynamic quantization renames it."""

from __future__ import annotations

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Step


def _follow_listed_gemms(model: ModelProto, request: Request) -> bool:
    if request.mode is Mode.DYNAMIC:
        names = Names.of_nodes(model.graph)
        for node in walk.nodes(model.graph):
            if node.name and walk.is_op(node, "Gemm") and request.lists(node.name):
                request.alias(node.name, [names.fresh(f"{node.name}_MatMul")])
    return False


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Gemm(x, w, b) }", w=(4, 4), b=(4,))
    source.graph.node[0].name = "head"
    return not probing.lacks(probing.dynamic(source, nodes_to_exclude=["head"]), "MatMulInteger")


LISTED_GEMMS = Fix(
    name="listed-gemms",
    fault="A Gemm escapes `nodes_to_exclude` and `nodes_to_quantize` under the name of its MatMul.",
    probe=_probe,
    cure=(Step(REWRITE, _follow_listed_gemms),),
    report="microsoft/onnxruntime#19503",
)
