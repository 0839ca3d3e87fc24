"""A result in which most weights are still float says why, and what to do about it."""

from __future__ import annotations

from collections import Counter

from onnx import NodeProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK, PLAN
from ortquant_fixes.fixes.hosts.request import Mode, dynamic_op_types, static_op_types
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weight_sizes import weight_sizes
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _measure(plan: Plan) -> None:
    plan.state[FIX.name] = sum(weight_sizes(plan.graph).values())


def _advice(plan: Plan, node: NodeProto, is_nested: bool) -> str | None:
    """None where the user chose this, or has been told already."""
    request, op = plan.request, node.op_type
    default = dynamic_op_types() | {"Gemm"} if plan.mode is Mode.DYNAMIC else static_op_types()
    if op == "QuantizeLinear" or plan.key(node) in plan.float_nodes:
        return None
    if op not in default:
        if op in dynamic_op_types():
            return f"{op} is quantized only by quantize_dynamic, so use that"
        if op in static_op_types() and op.startswith("Conv"):
            return f"{op} is quantized only by quantize_static, so use that"
        if op in ("GRU", "RNN"):
            return f"onnxruntime cannot quantize {op}, so export the layer as MatMul nodes or as an LSTM"
        return f"{op} reads them and is not quantized; try quant_pre_process, or convert the model to float16"
    if not request.wants(node):
        return None
    if is_nested and "EnableSubgraph" not in request.extra:
        return "they are used in subgraphs, so pass extra_options={'EnableSubgraph': True}"
    return None if is_nested else f"{op} does not take them as they are; quant_pre_process may fold it"


def _check(plan: Plan) -> None:
    left, total = weight_sizes(plan.graph), plan.state[FIX.name]
    if sum(left.values()) <= total / 2:
        return
    # A weight that a QuantizeLinear reads is quantized when the model loads.
    seen = {node.input[0] for node in walk.nodes(plan.graph) if node.op_type == "QuantizeLinear"}
    causes: Counter[str] = Counter()
    for scope in walk.graphs(plan.graph):
        for node in scope.node:
            for name in dict.fromkeys(node.input):
                if name not in left or name in seen:
                    continue
                seen.add(name)
                if advice := _advice(plan, node, scope is not plan.graph):
                    causes[advice] += left[name]
    if causes.total() > total / 2:
        plan.note(
            f"{min(causes.total() / total, 1):.0%} of the weights stay float, and the file keeps most of its size",
            causes.most_common(1)[0][0],
        )


def _probe() -> bool:
    text = "g (float[2, 1, 16] x) => (float[2, 1, 1, 16] y) { h = MatMul(x, m)  y = GRU<hidden_size = 16>(h, w, r) }"
    source = probing.model(text, m=(16, 16), w=(1, 48, 16), r=(1, 48, 16))
    return not probing.complains(lambda: probing.dynamic(source), "GRU")


FIX = Fix(
    name="float-weights",
    kind=Kind.DIAGNOSIS,
    fault="Most weights stay float without a word: those of a GRU, or of an operator that this mode skips.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        Step(PLAN, _measure),
        Step(CHECK, _check),
    ),
    yields_to=seams.NODE_WRITERS,
    fallback=(),
    report="microsoft/onnxruntime#8488",
)
