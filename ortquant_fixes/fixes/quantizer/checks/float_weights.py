"""A result in which most weights are still float says why, and what to do about it."""

from __future__ import annotations

from collections import Counter

from onnx import GraphProto, NodeProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK, PLAN
from ortquant_fixes.fixes.hosts.request import Mode, dynamic_op_types, static_op_types
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import LARGE_BYTES, byte_size
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _sizes(graph: GraphProto) -> dict[str, int]:
    """The bytes of each float weight. Vectors, such as biases, stay float or grow in any case."""
    tensors = {tensor.name: tensor for scope in walk.graphs(graph) for tensor in scope.initializer}
    for node in walk.nodes(graph):
        if walk.is_op(node, "Constant") and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    found = {name: byte_size(t) for name, t in tensors.items() if t.data_type in FLOAT_TYPES and len(t.dims) > 1}
    return {name: size for name, size in found.items() if size >= LARGE_BYTES}


def _measure(plan: Plan) -> None:
    plan.state[FIX.name] = sum(_sizes(plan.graph).values())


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
    if is_nested and not request.enters_subgraphs:
        return "they are used in subgraphs, so pass extra_options={'EnableSubgraph': True}"
    return None if is_nested else f"{op} does not take them as they are; quant_pre_process may fold it"


def _check(plan: Plan) -> None:
    left, total = _sizes(plan.graph), plan.state[FIX.name]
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
    fault="Most weights stay float without a word: those of a GRU, or in subgraphs without `EnableSubgraph`.",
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
