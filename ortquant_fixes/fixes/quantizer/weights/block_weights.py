"""With `BlockSize`, a weight that cannot take blocks gets the scales that it would get without.

Upstream has blocks only for integer matrices. A bias beside such a matrix stays float: no one scale fits it.
"""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import swapped
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, root_plan
from ortquant_fixes.fixes.hosts.roles import has_bias, roles
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change


def _takes_blocks(quantizer: Any, name: str) -> bool:
    weight = quantizer.model.get_initializer(name)
    return weight is not None and len(weight.dims) == 2 and quantizer.weight_qType != TensorProto.FLOAT8E4M3FN


def _parameters(proceed: Any, quantizer: Any) -> Any:
    if not quantizer.block_size:
        return proceed(quantizer)
    matrices = {name: info for name, info in quantizer.tensors_to_quantize.items() if _takes_blocks(quantizer, name)}
    others = {name: info for name, info in quantizer.tensors_to_quantize.items() if name not in matrices}
    if plan := root_plan(quantizer):
        for name, info in others.items():
            if info.tensor_type.name == "WEIGHT" and quantizer.model.get_initializer(name) is not None:
                log_change(BLOCK_WEIGHTS, [f"weight {plan.plain(name)!r}"])
                plan.note("Quantized without blocks, which only integer matrices take", f"weight {name!r}")
    with swapped(quantizer, tensors_to_quantize=matrices):
        blocked = proceed(quantizer)
    with swapped(quantizer, tensors_to_quantize=others, block_size=0):
        return blocked | proceed(quantizer)


def _find_biases(plan: Plan) -> None:
    size = getattr(plan.quantizer, "block_size", 0)
    found = plan.state[BLOCK_WEIGHTS.name] = set()
    for node in plan.wanted:
        if size and has_bias(roles(plan, node)) and _takes_blocks(plan.quantizer, node.input[1]):
            rows, columns = plan.initializers[node.input[1]].dims
            # One block along the rows is a scale per column, which a bias can take.
            is_per_column = rows <= size and not walk.attribute(node, "transB", 0) and not plan.request.per_channel
            if not is_per_column or plan.initializers[node.input[2]].dims != [columns]:
                found.add(node.input[1])


def _keep_bias_float(
    proceed: Any,
    quantizer: Any,
    node_name: str,
    bias_name: str,
    input_name: str,
    weight_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    plan = root_plan(quantizer)
    if plan is None or plan.plain(weight_name) not in plan.state[BLOCK_WEIGHTS.name]:
        proceed(quantizer, node_name, bias_name, input_name, weight_name, *args, **kwargs)


def _probe() -> bool:
    text = "g (float[2, 8] x) => (float[2, 8] y) { n = LayerNormalization(x, gain)  y = Gemm(n, w, b) }"
    source = probing.model(text, 21, 10, gain=(8,), w=(8, 8), b=(8,))
    return probing.differs(source, probing.static(source, extra_options={"BlockSize": 4}))


BLOCK_WEIGHTS = Fix(
    name="block-weights",
    fault="`BlockSize` crashes on a weight that is not a matrix, and on a bias.",
    releases=">=1.27",
    probe=_probe,
    cure=(
        Step(PLAN, _find_biases),
        Patch(seams.qdq("_calc_initializer_quant_params"), _parameters),
        Patch(seams.qdq("quantize_bias_tensor", "node_name bias_name input_name weight_name"), _keep_bias_float),
    ),
)
