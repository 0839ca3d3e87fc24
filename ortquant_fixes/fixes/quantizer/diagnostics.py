"""Errors and warnings about the arguments of a quantization call and about its result. These change no model."""

from __future__ import annotations

import functools
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, listing, warn, warn_of_unknown
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import StateKey
from ortquant_fixes.fixes.hosts.job import JOB, REWRITE, RUNNING_JOB
from ortquant_fixes.fixes.hosts.plan import Plan, result_is_final
from ortquant_fixes.fixes.hosts.planner import CHECK, PLAN, running_retry
from ortquant_fixes.fixes.hosts.request import Mode, Request, dynamic_op_types, static_op_types
from ortquant_fixes.graph import verify, walk
from ortquant_fixes.graph.functions import called_nodes
from ortquant_fixes.graph.layers import file_size, stored_tensors, weight_sizes
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.graph.snapshot import is_preprocessed
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.patching.selection import current

# --- unsupported-types ---
# A `weight_type` or `activation_type` that the chosen kind of quantization does not support is refused before
# calibration starts. The error names the argument.


_EIGHT_BITS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E4M3FN)
_WEIGHTED = ("MatMul", "Gemm", "Conv", "Attention")


def _unsupported_argument(model: ModelProto, request: Request) -> tuple[str, str] | None:
    """Return the name of the argument whose type is not supported and the reason, or None."""
    weight, activation = request.weight_type, request.activation_type
    has_weights = any(node.op_type in _WEIGHTED for node in request.wanted_nodes(model))
    if request.mode is Mode.DYNAMIC:
        if has_weights and weight not in (TensorProto.INT8, TensorProto.UINT8):
            return "weight_type", "quantize_dynamic takes QInt8 or QUInt8. Use quantize_static for other types"
        return None
    if request.mode is Mode.OPERATORS:
        advice = "the QOperator format takes 8 bits. Use quant_format=QuantFormat.QDQ"
        if activation not in _EIGHT_BITS:
            return "activation_type", advice
        if has_weights and weight not in _EIGHT_BITS:
            return "weight_type", advice
    if (activation, weight) == (TensorProto.INT8, TensorProto.UINT8):
        return "weight_type", "with activation_type QInt8 it must be signed too"
    if (activation == TensorProto.FLOAT8E4M3FN) != (weight == TensorProto.FLOAT8E4M3FN):
        return "weight_type", "it must be float8 if activation_type is, and only then"
    if request.reduce_range and has_weights and weight == TensorProto.FLOAT8E4M3FN:
        return "weight_type", "reduce_range is for integer types"
    return None


def _type_error_message(model: ModelProto, request: Request) -> str | None:
    if not request.is_whole_job or (found := _unsupported_argument(model, request)) is None:
        return None
    argument, reason = found
    return f"{argument} cannot be {TensorProto.DataType.Name(getattr(request, argument)).lower()}: {reason}."


def _refuse_unsupported_types(model: ModelProto, request: Request) -> bool:
    if complaint := _type_error_message(model, request):
        raise OrtQuantError(complaint)
    return False


def _warn_of_unsupported_types(model: ModelProto, request: Request) -> bool:
    """Warn instead of raising, because a subclass, a patch or a later release may support more types."""
    if complaint := _type_error_message(model, request):
        warn(f"In the tested releases of onnxruntime, {complaint}")
    return False


def _probe_unsupported_types() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    return not probing.complains(
        lambda: probing.dynamic(source, weight_type=seams.upstream().QuantType.QInt16), "weight_type"
    )


UNSUPPORTED_TYPES = Fix(
    name="unsupported-types",
    kind=Kind.DIAGNOSIS,
    fault="An unsupported `weight_type` or `activation_type` gives an invalid model, or an error only after "
    "calibration.",
    probe=_probe_unsupported_types,
    cure=(Step(REWRITE, _refuse_unsupported_types),),
    relies_on=(seams.QUANTIZER,),
    fallback=(Step(REWRITE, _warn_of_unsupported_types),),
)


# --- misspelt-options ---
# Upstream ignores an operator type, node name or extra option that it does not know. Here it gets a warning.


# Optimum and Olive pass these whether or not the release reads them, so they are not the user's mistake.
_CLIENT_OPTIONS = frozenset({"ForceSymmetric", "MinimumRealRange", "TensorQuantOverrides", "extra.Sigmoid.nnapi"})


@functools.cache
def _known_options() -> frozenset[str]:
    """Return the names of the extra options. No release lists them, so they are read from its source files."""
    folder = Path(seams.upstream().__file__).parent
    files = [*folder.glob("*quantize*.py"), *folder.glob("operators/*.py")]
    pattern = re.compile(r'"([A-Z][a-z]*[A-Z][A-Za-z0-9]+|extra\.[\w.]+)"')
    return frozenset(name for file in files for name in pattern.findall(file.read_text("utf-8")))


def _warn_of_misspellings(model: ModelProto, request: Request) -> bool:
    if request.mode is Mode.CALIBRATION:
        return False
    nodes = [*walk.nodes(model.graph), *called_nodes(model)]
    present = {*static_op_types(), *dynamic_op_types(), *(node.op_type for node in nodes)}
    if not present.issuperset(request.op_types.spelt):
        present.update(schema.name for schema in onnx.defs.get_all_schemas())
        warn_of_unknown("operator type", request.op_types.spelt, present)
    if listed := [*request.included.spelt, *request.excluded.spelt]:
        lowered = [node for node in nodes if node.op_type == "Gemm" and request.mode is Mode.DYNAMIC]
        derived = {f"{node.name}_{part}" for node in lowered for part in ("MatMul", "Add", "Transpose")}
        warn_of_unknown("node name", listed, {node.name for node in nodes} | derived)
    # Subclasses and patchers have options of their own.
    if request.extra and _known_options() and not any(map(current().foreign_in, seams.EVERYTHING)):
        ours = {option for fix in current().selection.fixes.values() for option in fix.options}
        warn_of_unknown("extra option", request.extra, _known_options() | _CLIENT_OPTIONS | ours)
    return False


def _probe_misspelt_options() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    return not probing.complains(lambda: probing.dynamic(source, op_types_to_quantize=["Matmul", "MatMul"]), "Matmul")


MISSPELT_OPTIONS = Fix(
    name="misspelt-options",
    kind=Kind.DIAGNOSIS,
    fault="A misspelt operator type, node name or extra option is ignored without a warning.",
    probe=_probe_misspelt_options,
    cure=(Step(REWRITE, _warn_of_misspellings),),
    report="huggingface/optimum#1418",
)


# --- last-check ---
# If quantization has made a valid model invalid, nothing is written, and the error gives the reason from onnx's
# checker.

_MODEL_BEFORE = StateKey[ModelProto]()


def _remember_float_model(plan: Plan) -> None:
    job = RUNNING_JOB.get()
    plan.state[_MODEL_BEFORE] = job.model if job else verify.stubbed(plan.model)


def _refuse_invalid_result(plan: Plan) -> None:
    after = verify.sorted_stub(plan.model)  # Upstream sorts only when it saves.
    if fault := verify.new_fault(plan.state[_MODEL_BEFORE], after):
        advice = f"{fault} Leave that node out with nodes_to_exclude, and report this."
        if result_is_final():
            raise OrtQuantError(f"Quantization made the model invalid, so nothing was written: {advice}")
        plan.note("The quantized model fails onnx's checker", advice)


def _probe_last_check() -> bool:
    """Make the quantizer remove a node that gives a graph output, and see whether it reports that."""
    text = "g (float[2, 4] x) => (float[2, 4] y, float[2, 4] z) { h = MatMul(x, w)  z = Abs(h)  y = Neg(h) }"
    source = probing.model(text, w=(4, 4))
    tools, calibrate = seams.upstream(), seams.upstream("quantization.calibrate")
    bounds = (np.float32(-1), np.float32(1))
    ranges = calibrate.TensorsData(tools.CalibrationMethod.MinMax, {"x": bounds, "h": bounds})
    signed = tools.QuantType.QInt8
    quantizer = tools.QDQQuantizer(source, False, False, signed, signed, ranges, [], [], ["MatMul"], {})
    quantizer.remove_node(next(node for node in quantizer.model.nodes() if node.op_type == "Neg"))
    return not probing.complains(quantizer.quantize_model, "'y'")


LAST_CHECK = Fix(
    name="last-check",
    kind=Kind.DIAGNOSIS,
    fault="An invalid quantized model is saved without a warning.",
    probe=_probe_last_check,
    cure=(
        JOB,
        Step(PLAN, _remember_float_model),
        Step(CHECK, _refuse_invalid_result),
    ),
)


# --- nothing-quantized ---
# A call that quantized nothing gets a warning, which compares the requested operator types with those of the model.


_QUANTIZED_OP = re.compile(r"[qQ]uantize|Integer|^Q[A-Z]")
_COUNT_BEFORE = StateKey[int]()


def _count_quantized(plan: Plan) -> int:
    """Return the number of quantized nodes and int8 tensors. The tensors count for weight-only quantization."""
    nodes = sum(bool(_QUANTIZED_OP.search(node.op_type)) for node in walk.nodes(plan.graph))
    return nodes + sum(tensor.data_type == TensorProto.INT8 for tensor in walk.initializers(plan.graph))


def _remember_quantized_count(plan: Plan) -> None:
    plan.state[_COUNT_BEFORE] = _count_quantized(plan)


def _report_nothing_quantized(plan: Plan) -> None:
    if _count_quantized(plan) != plan.state[_COUNT_BEFORE] or running_retry():
        return
    if any(plan.key(node) in plan.float_nodes and node.op_type in HEAVY for node in plan.all_nodes):
        plan.note("Nothing was quantized", "the layers have to stay float")
        return
    asked = listing(sorted(map(repr, plan.request.op_types.spelt)))
    present = listing(sorted({repr(node.op_type) for node in plan.graph.node}))
    plan.note("Nothing was quantized", f"the operator types asked for are {asked}, and the model has {present}")


def _probe_nothing_quantized() -> bool:
    source = probing.model("g (float[2] x) => (float[2] y) { y = Tanh(x) }")
    return not probing.complains(lambda: probing.dynamic(source), "quantized")


NOTHING_QUANTIZED = Fix(
    name="nothing-quantized",
    kind=Kind.DIAGNOSIS,
    fault="A call that quantizes nothing returns the float model without a warning.",
    probe=_probe_nothing_quantized,
    cure=(
        Step(PLAN, _remember_quantized_count),
        Step(CHECK, _report_nothing_quantized),
    ),
    yields_to=seams.NODE_WRITERS,
    fallback=(),
)


# --- float-weights ---
# If most weights are still float after quantization, a warning says why, and what to do about it.


_UNQUANTIZED_TYPES: dict[int, str] = {TensorProto.BFLOAT16: "bfloat16", TensorProto.DOUBLE: "float64"}
_WEIGHT_TYPES = (*FLOAT_TYPES, *_UNQUANTIZED_TYPES)


class _FloatModel(NamedTuple):
    """Describes the model as the quantizer got it, before any fix stored a weight in int8."""

    float_bytes: int
    is_preprocessed: bool


_BEFORE_QUANTIZING = StateKey[_FloatModel]()


def _measure_float_weights(plan: Plan) -> None:
    floats = weight_sizes(plan.graph, _WEIGHT_TYPES).total()
    plan.state[_BEFORE_QUANTIZING] = _FloatModel(floats, is_preprocessed(plan.model))


def _advice_for_weight(plan: Plan, node: NodeProto, weight: tuple[str, int], is_nested: bool) -> str | None:
    """Return why a node's weight stayed float, and what to do. `weight` is its name and its element type.

    Return None if the user chose this, or if another warning already covers it.
    """
    request, op = plan.request, node.op_type
    default = dynamic_op_types() | {"Gemm"} if plan.mode is Mode.DYNAMIC else static_op_types()
    if op == "QuantizeLinear" or plan.key(node) in plan.float_nodes:
        return None
    if kind := _UNQUANTIZED_TYPES.get(weight[1]):
        return f"{weight[0]!r} is {kind}, which onnxruntime does not quantize, so export the model in float32"
    may_fold = not plan.state[_BEFORE_QUANTIZING].is_preprocessed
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
    return None if is_nested else f"{op} cannot quantize them in this form{step}"


def _report_float_weights(plan: Plan) -> None:
    left, total = weight_sizes(plan.graph, _WEIGHT_TYPES), plan.state[_BEFORE_QUANTIZING].float_bytes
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
                if advice := _advice_for_weight(plan, node, (name, types[name]), scope is not plan.graph):
                    causes[advice] += left[name]
    if causes.total() > total / 2:
        share, size = min(left.total() / total, 1), left.total() / file_size(plan.model)
        what = f"{share:.0%} of the weights stay float, and take up {size:.0%} of the result"
        plan.note(what, causes.most_common(1)[0][0])


def _probe_float_weights() -> bool:
    text = "g (float[2, 1, 16] x) => (float[2, 1, 1, 16] y) { h = MatMul(x, m)  y = GRU<hidden_size = 16>(h, w, r) }"
    source = probing.model(text, m=(16, 16), w=(1, 48, 16), r=(1, 48, 16))
    return not probing.complains(lambda: probing.dynamic(source), "GRU")


FLOAT_WEIGHTS = Fix(
    name="float-weights",
    kind=Kind.DIAGNOSIS,
    fault="There is no warning when most weights stay float, such as those of a GRU or of an operator that this mode "
    "skips.",
    probe=_probe_float_weights,
    cure=(
        Step(PLAN, _measure_float_weights),
        Step(CHECK, _report_float_weights),
    ),
    yields_to=seams.NODE_WRITERS,
    fallback=(),
    report="microsoft/onnxruntime#8488",
)


# --- slow-convolutions ---
# ConvInteger is often slower than a float Conv, so a result that has such nodes gets a warning with the alternatives.


def _report_slow_convolutions(plan: Plan) -> None:
    if any(node.op_type == "ConvInteger" for node in walk.nodes(plan.graph)):
        plan.note(
            "On a CPU, the result's ConvInteger nodes can be several times slower than Conv",
            "for speed, use quantize_static, or leave Conv out of op_types_to_quantize",
        )


def _probe_slow_convolutions() -> bool:
    source = probing.model("g (float[1, 2, 3] x) => (float[1, 2, 3] y) { y = Conv(x, w) }", w=(2, 2, 1))
    return not probing.complains(lambda: probing.dynamic(source), "slow")


SLOW_CONVOLUTIONS = Fix(
    name="slow-convolutions",
    kind=Kind.DIAGNOSIS,
    fault="Dynamic quantization makes convolutions slower than in float, without a warning.",
    probe=_probe_slow_convolutions,
    cure=(Step(CHECK, _report_slow_convolutions),),
)
