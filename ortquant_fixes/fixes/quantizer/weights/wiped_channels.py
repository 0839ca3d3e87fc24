"""Where one scale would wipe out most channels of a Conv, the Convs keep int8 weights per channel and compute in float.

Dynamic quantization has one scale per Conv weight, and no samples to judge by. Channels that unequal in one weight come
with activations as unequal in the layers around it, so all of the model's Convs are treated alike.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import RUNNING_JOB
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_named, set_nodes
from ortquant_fixes.graph.int8_weights import rounded_weight
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

# With the largest channel this many times the median one, the latter keeps 4 of its 8 bits, and half keep fewer.
_MOST_SPREAD = 16


def _wipes_channels(weight: TensorProto) -> bool:
    values = weights.to_array(weight)
    ranges = np.abs(values).max(tuple(range(1, values.ndim)), initial=0).astype(np.float64)
    ranges = ranges[ranges > ranges.max(initial=0) * 1e-6]  # A pruned channel has nothing to lose.
    return bool(ranges.size) and bool(ranges.max() > _MOST_SPREAD * np.median(ranges))


def _store_per_channel(plan: Plan) -> None:
    convs = [node for node in plan.wanted if plan.mode is Mode.DYNAMIC and walk.is_op(node, "Conv")]
    convs = [node for node in convs if plan.float_initializer(node.input[1]) and node.input[1] not in plan.overrides]
    culprit = next((node for node in convs if _wipes_channels(plan.initializers[node.input[1]])), None)
    if culprit is None:
        return
    cause = f"One scale would wipe out most channels of the {walk.describe(culprit)}"
    if (job := RUNNING_JOB.get()) and "per_channel" in job.request.passed and not plan.request.per_channel:
        plan.note(cause, "the result is likely ruined. Leave out per_channel=False")
        return
    plan.note(cause, "Conv nodes get int8 weights per channel, and compute in float")
    restoring: dict[str, list[NodeProto]] = {}
    for node in convs:
        name = node.input[1]
        if name not in restoring:
            restoring[name] = rounded_weight(plan.scope_of[name], plan.initializers[name], 0, plan.names)
        node.input[1] = restoring[name][-1].output[0]
        plan.keep_float(node, "")
    for scope in reversed(list(walk.graphs(plan.graph))):
        added = [node for name, nodes in restoring.items() if plan.scope_of[name] is scope for node in nodes]
        unread = restoring.keys() - walk.read_names(scope)
        remove_named(scope.initializer, unread)
        remove_named(scope.input, unread)
        set_nodes(scope, [*added, *scope.node])
    plan.refresh()


def _probe() -> bool:
    sizes = np.array([1000, 1, 1, 1], np.float32).reshape(4, 1, 1)
    weight = np.random.default_rng(0).standard_normal((4, 4, 1)).astype(np.float32) * sizes
    text = "g (float[1, 4, 8] x) => (float[1, 4, 8] y) { c = Conv(x, w)  y = Div(c, sizes) }"
    source = probing.model(text, w=weight, sizes=sizes.reshape(4, 1))
    return probing.differs(source, probing.dynamic(source))


FIX = Fix(
    name="wiped-channels",
    kind=Kind.CORRECTNESS,
    fault="Dynamic quantization gives a Conv one scale, which can wipe out most of its channels.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(PLAN, _store_per_channel),),
)
