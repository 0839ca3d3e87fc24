"""Fixes that check the arguments of a weight-only quantizer, and report the weights that it leaves in float."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, explained, listing, one_line, warn, warn_of_unknown
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.tools import nbits, tool_seams
from ortquant_fixes.fixes.tools.nbits import NBitsLayer, NBitsRequest, find_layers, weight_slots
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_nodes
from ortquant_fixes.graph.layers import fan_in
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.runtime import release
from ortquant_fixes.runtime.release import release_is

# --- nbits-misspelt-names ---
# A node name or an operator type that matches nothing gets a warning, with the nearest match.


def _warn_of_unknown_names(proceed: Any, quantizer: Any) -> None:
    request = NBitsRequest(quantizer)
    nodes = [*walk.nodes(request.model.graph), *called_nodes(request.model)]
    listed = {*quantizer.nodes_to_exclude, *request.included, *request.per_node}
    warn_of_unknown("node name", sorted(listed, key=str), {node.name for node in nodes})
    if others := request.op_types - {"MatMul", "Gather", *(node.op_type for node in nodes)}:
        warn_of_unknown("operator type", sorted(others), {schema.name for schema in onnx.defs.get_all_schemas()})
    proceed(quantizer)


def _probe_misspelt_names() -> bool:
    source = probing.model(nbits.ONE_LAYER, w=(32, 32))
    return not probing.complains(lambda: nbits.quantized(source, nodes_to_exclude=["lm_haed"]), "lm_haed")


NBITS_MISSPELT_NAMES = Fix(
    name="nbits-misspelt-names",
    kind=Kind.DIAGNOSIS,
    fault="The 4-bit quantizers silently ignore a misspelt node name or operator type.",
    probe=_probe_misspelt_names,
    cure=tool_seams.around_process(_warn_of_unknown_names),
)


# --- nbits-bits ---
# `bits` is either obeyed or refused, whichever algorithm runs. Any other argument that `algo_config` overrides gets a
# warning.

_DEFAULTS = {"bits": 4, "block_size": 128, "is_symmetric": False, "accuracy_level": None}
_WRITABLE = {"DEFAULT": (2, 4, 8), "HQQ": (2, 4, 8), "RTN": (4, 8), "k_quant": (4, 8), "GPTQ": (4,)}


def _require_writable(request: NBitsRequest, bits: int) -> None:
    """Raise if the algorithm or the format cannot store weights with this many bits."""
    writable = (4,) if request.is_qdq else _WRITABLE[request.algorithm]
    if bits not in writable:
        writer = "The QDQ format" if request.is_qdq else f"The algorithm {request.algorithm}"
        raise OrtQuantError(
            f"{writer} cannot store weights with bits={bits}. Ask for {' or '.join(map(str, writable))} bits, "
            "or use the default algorithm and the QOperator format."
        )


def _warn_of_overruled(request: NBitsRequest) -> None:
    """Warn of the quantizer's arguments that have no effect, because `algo_config` has other values for them."""
    given = {name: getattr(request.quantizer, name, default) for name, default in _DEFAULTS.items()}
    overruled = [
        f"{name}={value}"
        for name, value in given.items()
        if value not in (_DEFAULTS[name], getattr(request.config, name, value))
    ]
    if overruled:
        warn(f"algo_config has settings of its own, so these have no effect: {listing(overruled)}. Set them there.")


def _apply_bits(proceed: Any, quantizer: Any) -> None:
    request = NBitsRequest(quantizer)
    if not request.is_known:
        proceed(quantizer)
        return
    # Both the quantizer and its config have `bits`. Use the one that is not at its default of 4.
    bits = getattr(quantizer, "bits", 4) if request.bits == 4 else request.bits
    _require_writable(request, bits)
    if not request.has_own_blocks:
        proceed(quantizer)
        return
    request.config.bits = bits
    try:
        _warn_of_overruled(request)
        proceed(quantizer)
    finally:
        request.config.bits = request.bits


def _apply_bits_per_node(proceed: Any, quantizer: Any) -> Any:
    """Put the requested bits into the per-node settings of RTN, k_quant and GPTQ, where upstream always writes 4."""
    settings, request = proceed(quantizer), NBitsRequest(quantizer)
    for name, entry in settings.items() if request.bits != 4 else ():
        entry["bits"] = request.per_node.get(name, {}).get("bits", request.bits)
    return settings


def _probe_bits() -> bool:
    if release_is("<1.22"):  # Only HQQ has bits.
        return False
    config = nbits.new_config("Default", bits=8, quant_format=seams.upstream().QuantFormat.QDQ)
    try:
        result = nbits.quantized(probing.model(nbits.ONE_LAYER, 21, 10, w=(32, 32)), algo_config=config)
    except ValueError:
        return False
    return probing.lacks(result, "DequantizeLinear")


NBITS_BITS = Fix(
    name="nbits-bits",
    fault="`bits` is ignored when an `algo_config` is given, and 8 bits in the QDQ format leave the model in float.",
    releases=">=1.22",
    probe=_probe_bits,
    cure=(
        Patch(tool_seams.NBITS_PROCESS, _apply_bits),
        Patch(
            tool_seams.late(tool_seams.NBITS, f"{tool_seams.NBITS_CLASS}._generate_q4_node_config"),
            _apply_bits_per_node,
        ),
    ),
    yields_to=(tool_seams.BLOCK_WRITERS,),
    fallback=(),
)


# --- nbits-left-float ---
# One warning lists the weights that the user asked to quantize and that are still float, each with the reason.

# Operators that multiply by a matrix as MatMul does but have no 4-bit form, with the inputs that may be weights.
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


def _is_a_weight(layer: NBitsLayer) -> bool:
    """Tell whether the stored tensor is a float matrix, as opposed to a list of sizes or indices."""
    tensor = layer.tensor
    return len(tensor.dims) > 1 and tensor.data_type in (*FLOAT_TYPES, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def _why_still_float(request: NBitsRequest, layer: NBitsLayer) -> str:
    if reason := request.why_skipped(layer) or request.why_unfit(layer):
        return reason
    if layer.tensor.data_type == TensorProto.BFLOAT16:
        return "the weight has the type bfloat16"
    if layer.node.op_type != "Gather" and len(layer.tensor.dims) > 2:
        return "the weight has more than two axes"
    if layer.is_hidden:
        return "quantizing would save nothing, as the weight is small or an unquantized node reads it too"
    return f"{request.algorithm} does not quantize it with these settings"


def _warn_of_float_weights(proceed: Any, quantizer: Any) -> None:
    proceed(quantizer)
    request, by_reason, others = NBitsRequest(quantizer), dict[str, list[str]](), []

    def wanted_slots(node: NodeProto) -> Sequence[int]:
        if slots := _OTHER_PRODUCTS.get(("" if node.domain in walk.DEFAULT_DOMAINS else node.domain, node.op_type)):
            return range(len(node.input))[slots] if request.wants(NodeProto(op_type="MatMul", name=node.name)) else []
        return [slot for slot in weight_slots(node) if request.wants(node)]

    for layer in filter(_is_a_weight, find_layers(request.model, wanted_slots)):
        if weight_slots(layer.node):
            by_reason.setdefault(_why_still_float(request, layer), []).append(walk.describe(layer.node))
        else:
            others.append(walk.describe(layer.node))
    if others:
        by_reason["their operator has no 4-bit form; export them as MatMul"] = list(dict.fromkeys(others))
    if by_reason:
        parts = (f"{listing(nodes, 3)} ({reason})" for reason, nodes in by_reason.items())
        warn(f"These weights stay in float: {'; '.join(parts)}.")


def _probe_left_float() -> bool:
    source = probing.model("g (float[2, 32] x) => (float[2, 2, 8] y) { y = MatMul(x, w) }", w=(2, 32, 8))
    source.graph.node[0].name = "batched"
    return not probing.complains(lambda: nbits.quantized(source), "batched")


NBITS_LEFT_FLOAT = Fix(
    name="nbits-left-float",
    kind=Kind.DIAGNOSIS,
    fault="The 4-bit quantizers do not warn of the weights that they leave in float.",
    probe=_probe_left_float,
    cure=tool_seams.around_process(_warn_of_float_weights),
    yields_to=(tool_seams.BLOCK_WRITERS,),
    fallback=(),
)


# --- nbits-block-size ---
# A block size is refused if this release cannot write it or run it. Which sizes work depends on the release, the
# algorithm and the format, so an unusual size is first tried on a small layer.

_USUAL_BLOCK_SIZES = {16, 32, 64, 128, 256}
_PER_CHANNEL = -1  # For RTN, one block with all the rows.


def _block_sizes(request: NBitsRequest) -> set[int]:
    """Return the block sizes that the wanted MatMul and Gemm layers will get."""
    sizes = set()
    for layer in request.wanted_layers():
        if layer.node.op_type == "Gather" or len(layer.tensor.dims) < 2:
            continue
        size = request.block_size
        if request.is_like_rtn:
            size = request.per_node.get(layer.node.name, {}).get("group_size", size)
            size = fan_in(layer.node, layer.shape) if size == _PER_CHANNEL else size
        sizes.add(size)
    return sizes


def _gives_wrong_results(proceed: Any, request: NBitsRequest, size: int) -> bool:
    """Quantize a small layer with this block size, run it, and tell whether its output is wrong."""
    rows = max(2 * size, 2)
    source = probing.model(f"g (float[4, {rows}] x) => (float[4, 8] y) {{ y = MatMul(x, w) }}", 21, 10, w=(rows, 8))
    config = nbits.new_config("RTN") if request.is_like_rtn else copy.copy(request.config)
    config.block_size, config.op_types_to_quantize = size, {"MatMul"}
    trial = nbits.new_quantizer(source, block_size=size, algo_config=config)
    proceed(trial)
    feed = probing.samples(source, 1)[0]
    wanted, got = probing.run(source, feed)[0], probing.run(trial.model.model, feed, optimize=True)[0]
    return not np.linalg.norm(wanted - got) < 0.8 * np.linalg.norm(wanted)  # Even 2 bits err by only about 0.5.


def _check_block_sizes(proceed: Any, quantizer: Any) -> None:
    request = NBitsRequest(quantizer)
    has_blocks = not getattr(request.config, "channel_wised_quantize", False)
    may_be_unusual = request.block_size not in _USUAL_BLOCK_SIZES or request.per_node
    for size in sorted(_block_sizes(request) - _USUAL_BLOCK_SIZES) if has_blocks and may_be_unusual else ():
        problem = f"onnxruntime {release.version()} cannot use block_size={size} with these settings"
        advice = "Choose 16, 32, 64, 128 or 256."
        try:
            is_wrong = _gives_wrong_results(proceed, request, size)
        except ImportError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class.
            raise explained(error, f"{problem} ({one_line(error, 200)}). {advice}") from error
        if is_wrong:
            raise OrtQuantError(f"{problem}: the model would give wrong results. {advice}")
    proceed(quantizer)


def _probe_block_size() -> bool:
    source = probing.model(nbits.ONE_LAYER, w=(32, 32))
    try:
        result = (nbits.by_rtn if nbits.has_rtn() else nbits.quantized)(source, block_size=8)
    except ValueError:
        return False
    return nbits.is_far(source, result)


NBITS_BLOCK_SIZE = Fix(
    name="nbits-block-size",
    fault="The 4-bit quantizer accepts block sizes with which the model does not run, or gives wrong results.",
    probe=_probe_block_size,
    cure=(Patch(tool_seams.NBITS_PROCESS, _check_block_sizes),),
    yields_to=(tool_seams.BLOCK_WRITERS,),
    fallback=(),
)
