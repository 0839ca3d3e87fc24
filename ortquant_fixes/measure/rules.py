"""The rules that a quantized model must keep for TensorRT and QNN. docs/profiles.md has the sources."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import INTEGER, Pairs, heavy_nodes
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.graph.weights import to_array
from ortquant_fixes.measure import htp_limits

_QDQ = ("QuantizeLinear", "DequantizeLinear")
_WEIGHT_SLOTS = {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3}

_TENSORRT_OPSETS = range(9, 26)
_TENSORRT_TYPES = ("int8", "int4", "float8e4m3fn", "float4e2m1")
# Standard operators that it lacks, and those that it has though the installed onnx may not know them.
_TENSORRT_LACKS = """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im
    Compress ConcatFromSequence Det ImageDecoder MaxRoiPool MaxUnpool MelWeightMatrix Multinomial
    NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement RegexFullMatch SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss
    SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer Unique"""
_TENSORRT_11_HAS = ("Swish", "DFT")
_TENSORRT_HAS = "Attention ImageScaler ParametricSoftplus RMSNormalization RotaryEmbedding ScaledTanh TensorScatter"

_QNN_TYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32")
_QNN_LATE_INTEGER = ("QLinearConv", "QLinearMatMul", "DynamicQuantizeLinear", "ConvInteger", "MatMulInteger")
# With those that it has only in a fusion, such as Erf, or that a session folds away, such as ConstantOfShape.
_QNN_HAS = """Abs Add And ArgMax ArgMin Asin Atan Attention AveragePool BatchNormalization Bernoulli Cast CastLike Ceil
    Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos CumSum DepthToSpace DequantizeLinear Div Dropout Einsum
    Elu Equal Erf Exp Expand Flatten Floor FusedMatMul GRU Gather GatherBlockQuantized GatherElements GatherND Gelu Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GroupQueryAttention HardSigmoid
    HardSwish Identity If InstanceNormalization Inverse IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less
    LessOrEqual Log LogSoftmax LpNormalization LpPool MatMul MatMulNBits Max MaxPool MaxRoiPool Mean Min Mod Mul Neg
    NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow QuantizeLinear QuickGelu RMSNormalization RandomNormalLike
    RandomUniformLike Range Reciprocal ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu
    Reshape Resize RoiAlign RotaryEmbedding Round STFT ScatterElements ScatterND Selu Shape Sigmoid Sign
    SimplifiedLayerNormalization Sin Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
    ThresholdedRelu Tile TopK Transpose Unsqueeze Upsample Where Xor"""

Offenders = Callable[[ModelProto], Iterator[str]]


@dataclass(frozen=True)
class Rule:
    text: str
    offenders: Offenders
    is_binding: bool = True  # False where it depends on the release, or is mended after quantization.


def integer_weights(graph: GraphProto) -> Iterator[tuple[NodeProto, NDArray[Any]]]:
    """Yield each quantized layer that has 8-bit weights, with their integer values."""
    pairs = Pairs(graph)
    for node in heavy_nodes(graph)[0]:
        name = walk.operand(node, _WEIGHT_SLOTS.get(node.op_type, 1))
        tensor = pairs.constants.get(name, pairs.weight(name))
        if tensor is None or node.op_type == "MatMulNBits":
            continue
        if tensor.data_type in (TensorProto.INT8, TensorProto.UINT8):
            yield node, to_array(tensor)


def _nodes_where(breaks: Callable[[NodeProto], bool]) -> Offenders:
    def offenders(model: ModelProto) -> Iterator[str]:
        functions = {(each.domain, each.name) for each in model.functions}
        nodes = (*walk.nodes(model.graph), *(node for each in model.functions for node in each.node))
        return (walk.describe(node) for node in nodes if (node.domain, node.op_type) not in functions and breaks(node))

    return offenders


def _conversions(model: ModelProto) -> Iterator[tuple[NodeProto, int | None, TensorProto | None]]:
    """Yield each QuantizeLinear and DequantizeLinear, with its integer type and zero point where they are known."""
    known = Pairs(model.graph).constants
    for node in walk.nodes(model.graph):
        if node.op_type in _QDQ:
            zero_point = known.get(walk.operand(node, 2))
            if zero_point is not None:
                yield node, zero_point.data_type, zero_point
            elif node.op_type == "DequantizeLinear":
                yield node, known[node.input[0]].data_type if node.input[0] in known else None, None
            elif not walk.operand(node, 2):
                yield node, walk.attribute(node, "output_dtype", 0) or TensorProto.UINT8, None


def _types_where(breaks: Callable[[str], bool]) -> Offenders:
    def offenders(model: ModelProto) -> Iterator[str]:
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        for node, element_type, _ in _conversions(model):
            if element_type and breaks(name := names.get(element_type, f"type {element_type}")):
                yield f"{walk.describe(node)} ({name})"

    return offenders


def _asymmetric(model: ModelProto) -> Iterator[str]:
    for node, _, zero_point in _conversions(model):
        if zero_point is not None and to_array(zero_point).astype(float).any():
            yield walk.describe(node)


def _foreign_opset(model: ModelProto) -> Iterator[str]:
    if (opset := walk.default_opset(model)) is not None and opset not in _TENSORRT_OPSETS:
        yield f"opset {opset}"


def _needs_tensorrt_11(model: ModelProto) -> Iterator[str]:
    yield from _nodes_where(lambda node: walk.is_op(node, *_TENSORRT_11_HAS))(model)
    if walk.default_opset(model) == _TENSORRT_OPSETS[-1]:
        yield f"opset {_TENSORRT_OPSETS[-1]}"


def dynamic_inputs(model: ModelProto) -> Iterator[str]:
    for value in model.graph.input:
        dims = dims_of(value.type)
        if dims is None or not all(isinstance(size, int) and size >= 0 for size in dims):
            yield f"input {value.name!r}"


def _products_per_channel(model: ModelProto) -> Iterator[str]:
    known = Pairs(model.graph).constants
    for node in (node for node in walk.nodes(model.graph) if walk.is_op(node, "QLinearMatMul")):
        if node.input[4] in known and any(size > 1 for size in known[node.input[4]].dims):
            yield walk.describe(node)


def _computes_in_integers(node: NodeProto) -> bool:
    return node.op_type in INTEGER or node.op_type.startswith(("QLinear", "DynamicQuantize"))


def _is_unknown_to_tensorrt(node: NodeProto) -> bool:
    """Return whether TensorRT lacks an operator of the default domain, where onnxruntime has some of its own too."""
    if not walk.is_op(node, node.op_type) or node.op_type in _TENSORRT_HAS.split() or node.op_type.startswith("TRT_"):
        return False
    if node.op_type in _TENSORRT_11_HAS:
        return False
    return node.op_type in _TENSORRT_LACKS.split() or not (onnx.defs.has(node.op_type) or _computes_in_integers(node))


def _is_control_flow_beyond_qnn(node: NodeProto) -> bool:
    return walk.is_op(node, "Loop", "Scan") or (walk.is_op(node, "If") and len(node.output) > 1)


def _is_unlisted_for_qnn(node: NodeProto) -> bool:
    return node.op_type not in _QNN_HAS.split() and not (
        _computes_in_integers(node) or walk.is_op(node, "Loop", "Scan")
    )


TENSORRT = (
    Rule("TensorRT needs symmetric quantization, with every zero point 0", _asymmetric),
    Rule("TensorRT needs float biases, not int32 ones", _types_where(lambda name: name == "int32")),
    Rule(
        "TensorRT quantizes only to int8, int4, FP8 (e4m3fn) and FP4",
        _types_where(lambda name: name not in (*_TENSORRT_TYPES, "int32")),
    ),
    Rule("TensorRT has no dynamic or integer operators, only the QDQ format", _nodes_where(_computes_in_integers)),
    Rule("TensorRT lacks onnxruntime's contrib operators", _nodes_where(lambda node: node.domain == "com.microsoft")),
    Rule("TensorRT lacks these operators", _nodes_where(_is_unknown_to_tensorrt)),
    Rule(f"TensorRT takes the opsets {_TENSORRT_OPSETS[0]} to {_TENSORRT_OPSETS[-1]}", _foreign_opset),
    Rule("These need a release of TensorRT 11, and DFT needs 11.2 or later", _needs_tensorrt_11, False),
    Rule(
        "TensorRT needs a plug-in for each operator of another domain",
        _nodes_where(lambda node: node.domain not in ("", "ai.onnx", "com.microsoft", "trt")),
        is_binding=False,
    ),
)
QNN = (
    Rule(
        "QNN needs the QDQ format in place of these integer operators",
        _nodes_where(lambda n: _computes_in_integers(n) and n.op_type not in (*_QNN_LATE_INTEGER, "MatMulNBits")),
    ),
    Rule("QNN takes QLinearMatMul only with one scale for its weight", _products_per_channel),
    Rule("QNN quantizes only to integers of 4, 8 or 16 bits", _types_where(lambda name: name not in _QNN_TYPES)),
    Rule("QNN has no loops, and no If with several outputs", _nodes_where(_is_control_flow_beyond_qnn)),
    Rule("QNN needs two or more inputs for Max, Min, Sum and Mean", _nodes_where(htp_limits.has_one_input)),
    Rule("QNN needs a per-channel weight to be symmetric, with one zero point", htp_limits.asymmetric_channels),
    Rule("QNN clips a Pad's constant to the range of its input", htp_limits.clipped_pads),
    Rule("QNN rounds to other pixels in these nearest-neighbour Resize nodes", htp_limits.shifted_resizes),
    Rule("QNN miscomputes an AveragePool whose last window is cut short by ceil_mode", htp_limits.short_windows),
    Rule("QNN does not compile Selu, or select_last_index", _nodes_where(htp_limits.does_not_compile)),
    Rule("QNN leaves these forms of its operators to the CPU", htp_limits.left_to_the_cpu, is_binding=False),
    Rule(
        "QNN has these only in recent releases of onnxruntime-qnn",
        _nodes_where(lambda node: walk.is_op(node, "If", *_QNN_LATE_INTEGER)),
        is_binding=False,
    ),
    Rule("QNN does not list these operators, so they run on the CPU", _nodes_where(_is_unlisted_for_qnn), False),
    Rule(
        "QNN needs fixed shapes; set them with `python -m onnxruntime.tools.make_dynamic_shape_fixed`",
        dynamic_inputs,
        is_binding=False,
    ),
)
