"""A Softmax that can be sure of a class stays float with int8. The kernel turns a probability of 1 into 0."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Step

_NEARLY_SURE = 0.9  # Where the samples reach this, other inputs will come closer to 1.


def _keep_float(plan: Plan) -> None:
    if plan.mode is Mode.OPERATORS and plan.request.activation_type == TensorProto.INT8:
        softmaxes = (node for node in plan.wanted if walk.is_op(node, "Softmax"))
        sure = [node for node in softmaxes if (plan.extremes(node.output[0]) or (0, 0))[1] > _NEARLY_SURE]
        plan.avoid_kernel(sure, "the int8 Softmax gives 0 for a sure class")


def _probe() -> bool:
    source = probing.model(
        "g (float[2, 2] x) => (float[2, 2] y) { t = Add(x, b)  y = Softmax(t) }", b=np.array([20, 0], np.float32)
    )
    signed = seams.upstream().QuantType.QInt8
    return probing.differs(source, probing.operators(source, activation_type=signed, weight_type=signed))


SURE_SOFTMAX = Fix(
    name="sure-softmax",
    fault="In the QOperator format, an int8 Softmax gives a sure class the probability 0.",
    releases=">=1.18,<1.29",
    probe=_probe,
    cure=(Step(PLAN, _keep_float),),
)
