"""Release 1.23 has no kernel for the QuantizeLinear of opset 23, so the equivalent of com.microsoft takes its place."""

from __future__ import annotations

from onnx import helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is

_DOMAIN = "com.microsoft"


def _use_contrib_operators(plan: Plan) -> None:
    if (walk.default_opset(plan.model) or 0) < 23:
        return
    nodes = [node for node in walk.nodes(plan.graph) if walk.is_op(node, "QuantizeLinear", "DequantizeLinear")]
    # Those of com.microsoft take neither blocks nor float8.
    nodes = [node for node in nodes if all(attribute.name == "axis" for attribute in node.attribute)]
    if not any(node.op_type == "QuantizeLinear" for node in nodes):
        return
    for node in nodes:
        node.domain = _DOMAIN
    if all(entry.domain != _DOMAIN for entry in plan.model.opset_import):
        plan.model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    plan.note(
        f"The Q/DQ nodes are those of {_DOMAIN}, as this onnxruntime cannot run the standard ones of opset 23",
        "for another runtime, export at opset 22 or upgrade onnxruntime",
    )


def _probe() -> bool:
    if release_is("<1.23"):  # These do not run the float model either.
        return False
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", 23, 10, w=(4, 4))
    result = probing.static(source)
    return probing.differs(source, result) or probing.lacks(result, "QuantizeLinear")


MISSING_KERNELS = Fix(
    name="missing-kernels",
    fault="A statically quantized model of opset 23 does not load, as the release lacks its QuantizeLinear.",
    releases=">=1.23,<1.24",
    probe=_probe,
    cure=(Step(FINISH, _use_contrib_operators),),
)
