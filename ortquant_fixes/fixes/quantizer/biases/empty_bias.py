"""A bias that is left out by an empty name is left out altogether. Upstream only counts the inputs."""

from __future__ import annotations

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.patching.fix import Fix, Step


def _drop(model: ModelProto, request: Request) -> bool:
    if request.mode in (Mode.OPERATORS, Mode.DYNAMIC):
        for node in request.wanted_nodes(model):
            if node.op_type in ("Conv", "Gemm") and node.input[2:] == [""]:
                del node.input[2]
    return False


def _probe() -> bool:
    source = probing.model("g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) { y = Conv(x, w) }", w=(2, 2, 1, 1))
    source.graph.node[0].input.append("")
    return probing.differs(source, probing.dynamic(source))


EMPTY_BIAS = Fix(
    name="empty-bias",
    fault="A Conv or Gemm whose bias has an empty name crashes the quantizer, or comes out invalid.",
    probe=_probe,
    cure=(Step(REWRITE, _drop),),
)
