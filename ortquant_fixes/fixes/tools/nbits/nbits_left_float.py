"""One warning names the weights that were asked for and stay in float, with the reason."""

from __future__ import annotations

from typing import Any

from onnx import NodeProto, TensorProto

from ortquant_fixes.errors import listing, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.layers import Layer, layers
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

# Operators that multiply by a matrix as MatMul does, with the inputs that may be their weights.
_OTHER_PRODUCTS = {
    ("", "Einsum"): slice(None),
    **{("", op_type): slice(1, 3) for op_type in ("GRU", "LSTM", "RNN")},
    **{
        ("com.microsoft", op_type): slice(1, 2)
        for op_type in (
            *("Attention", "DecoderMaskedSelfAttention", "LongformerAttention", "PackedAttention"),
            *("FusedGemm", "FusedMatMul", "GemmFastGelu"),
        )
    },
    ("com.microsoft", "DecoderAttention"): slice(2, 4),
    ("com.microsoft", "MoE"): slice(2, None),
}


def _is_a_weight(layer: Layer) -> bool:
    """As opposed to a list of sizes or of indices."""
    tensor = layer.weight.tensor
    return len(tensor.dims) > 1 and tensor.data_type in (*FLOAT_TYPES, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def _reason(request: Request, layer: Layer) -> str:
    if reason := request.limit(layer) or request.flaw(layer):
        return reason
    if layer.weight.tensor.data_type == TensorProto.BFLOAT16:
        return "the weight has the type bfloat16"
    if layer.node.op_type != "Gather" and len(layer.weight.tensor.dims) > 2:
        return "the weight has more than two axes"
    if layer.is_hidden:
        return "blocks would save nothing, as the weight is small or a node that is not quantized reads it too"
    return f"{request.algorithm} does not quantize it with these settings"


def _out_of_reach(request: Request) -> list[Layer]:
    """Return the weights of operators that the user may take for MatMuls, and that no algorithm quantizes."""

    def weight_inputs(node: NodeProto) -> list[str]:
        slots = _OTHER_PRODUCTS.get(("" if node.domain in walk.DEFAULT_DOMAINS else node.domain, node.op_type))
        return node.input[slots] if slots and request.wants(NodeProto(op_type="MatMul", name=node.name)) else []

    return list(layers(request.model.graph, weight_inputs))


def _process(proceed: Any, quantizer: Any) -> None:
    proceed(quantizer)
    request, by_reason = Request(quantizer), dict[str, list[str]]()
    for layer in filter(_is_a_weight, request.wanted_layers()):
        by_reason.setdefault(_reason(request, layer), []).append(walk.describe(layer.node))
    if others := [walk.describe(layer.node) for layer in _out_of_reach(request) if _is_a_weight(layer)]:
        by_reason["their operator has no 4-bit form; export them as MatMul"] = list(dict.fromkeys(others))
    if by_reason:
        parts = (f"{listing(nodes, 3)} ({reason})" for reason, nodes in by_reason.items())
        warn(f"These weights stay in float: {'; '.join(parts)}.")


def _probe() -> bool:
    source = probing.model("g (float[2, 32] x) => (float[2, 2, 8] y) { y = MatMul(x, w) }", w=(2, 32, 8))
    source.graph.node[0].name = "batched"
    return not probing.complains(lambda: calls.quantized(source), "batched")


FIX = Fix(
    name="nbits-left-float",
    kind=Kind.DIAGNOSIS,
    fault="The 4-bit quantizers do not warn of the weights that they leave in float.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=seams.around_process(_process),
    yields_to=(seams.BLOCK_WRITERS,),
    fallback=(),
)
