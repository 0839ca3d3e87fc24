"""A result in which most weights are still float says why, and what to do about it."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK, PLAN
from ortquant_fixes.fixes.hosts.request import Mode, dynamic_op_types, static_op_types
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.layers import file_size, stored_tensors, weight_sizes
from ortquant_fixes.graph.snapshot import is_preprocessed
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind, Step

_UNQUANTIZED_TYPES: dict[int, str] = {TensorProto.BFLOAT16: "bfloat16", TensorProto.DOUBLE: "float64"}
_TYPES = (*FLOAT_TYPES, *_UNQUANTIZED_TYPES)


class _Before(NamedTuple):
    """The model as the quantizer got it, before any fix has stored a weight in int8."""

    float_bytes: int
    is_preprocessed: bool


def _measure(plan: Plan) -> None:
    floats = weight_sizes(plan.graph, _TYPES).total()
    plan.state[FLOAT_WEIGHTS.name] = _Before(floats, is_preprocessed(plan.model))


def _advice(plan: Plan, node: NodeProto, weight: tuple[str, int], is_nested: bool) -> str | None:
    """`weight` has a name and an element type. Return None where the user chose this, or has been told already."""
    request, op = plan.request, node.op_type
    default = dynamic_op_types() | {"Gemm"} if plan.mode is Mode.DYNAMIC else static_op_types()
    if op == "QuantizeLinear" or plan.key(node) in plan.float_nodes:
        return None
    if kind := _UNQUANTIZED_TYPES.get(weight[1]):
        return f"{weight[0]!r} is {kind}, which onnxruntime does not quantize, so export the model in float32"
    may_fold = not plan.state[FLOAT_WEIGHTS.name].is_preprocessed
    if op not in default:
        if op in dynamic_op_types():
            return f"{op} is quantized only by quantize_dynamic, so use that"
        if op in static_op_types() and op.startswith("Conv"):
            return f"{op} is quantized only by quantize_static, so use that"
        if op in ("GRU", "RNN"):
            return f"onnxruntime cannot quantize {op}, so export the layer as MatMul nodes or as an LSTM"
        step = "try quant_pre_process, or convert" if may_fold else "to halve them, convert"
        return f"{op} reads them and is not quantized; {step} the model to float16"
    if not request.wants(node):
        return None
    if is_nested and "EnableSubgraph" not in request.extra:
        return "they are used in subgraphs, so pass extra_options={'EnableSubgraph': True}"
    step = "; quant_pre_process may fold it" if may_fold else ""
    return None if is_nested else f"{op} does not take them as they are{step}"


def _check(plan: Plan) -> None:
    left, total = weight_sizes(plan.graph, _TYPES), plan.state[FLOAT_WEIGHTS.name].float_bytes
    if left.total() <= total / 2:
        return
    types = {name: tensor.data_type for name, tensor in stored_tensors(plan.graph)}
    # A weight that a QuantizeLinear reads is quantized when the model loads.
    seen = {node.input[0] for node in walk.nodes(plan.graph) if node.op_type == "QuantizeLinear"}
    causes: Counter[str] = Counter()
    for scope in walk.graphs(plan.graph):
        for node in scope.node:
            for name in dict.fromkeys(node.input):
                if name not in left or name in seen:
                    continue
                seen.add(name)
                if advice := _advice(plan, node, (name, types[name]), scope is not plan.graph):
                    causes[advice] += left[name]
    if causes.total() > total / 2:
        share, size = min(left.total() / total, 1), left.total() / file_size(plan.model)
        what = f"{share:.0%} of the weights stay float, and take up {size:.0%} of the result"
        plan.note(what, causes.most_common(1)[0][0])


def _probe() -> bool:
    text = "g (float[2, 1, 16] x) => (float[2, 1, 1, 16] y) { h = MatMul(x, m)  y = GRU<hidden_size = 16>(h, w, r) }"
    source = probing.model(text, m=(16, 16), w=(1, 48, 16), r=(1, 48, 16))
    return not probing.complains(lambda: probing.dynamic(source), "GRU")


FLOAT_WEIGHTS = Fix(
    name="float-weights",
    kind=Kind.DIAGNOSIS,
    fault="Most weights stay float without a word: those of a GRU, or of an operator that this mode skips.",
    probe=_probe,
    cure=(
        Step(PLAN, _measure),
        Step(CHECK, _check),
    ),
    yields_to=seams.NODE_WRITERS,
    fallback=(),
    report="microsoft/onnxruntime#8488",
)
