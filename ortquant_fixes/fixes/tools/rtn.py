"""Fixes for the RTN (round to nearest), k_quant and GPTQ algorithms of `MatMulNBitsQuantizer`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.opening import is_path
from ortquant_fixes.fixes.tools import nbits, tool_seams
from ortquant_fixes.fixes.tools.nbits import NBitsRequest
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.names import Nicknames
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.storage import saving

# --- nbits-odd-widths ---
# Two 4-bit values are packed into a byte, and upstream crashes on an odd number of them. RTN has an odd number of zero
# points per column at a width of 384, for example. The per-channel QDQ format has the same fault for a weight of odd
# size.


def _packed(values: NDArray[Any], filler: int) -> NDArray[np.uint8]:
    """Pad each odd-length row with `filler`, and pack two values to a byte with the first in the low bits."""
    even = np.pad(values.astype(np.uint8), ((0, 0), (0, 1)), constant_values=filler)
    return even[:, ::2] | even[:, 1::2] << 4  # type: ignore[return-value]


def _pack_odd_zero_points(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    source, zero_points, blocks = (call.arguments[name] for name in ("node", "zero_point", "k_blocks"))
    if zero_points is None or call.arguments["num_bits"] != 4 or blocks % 2 == 0:
        return proceed(*args, **kwargs)
    call.arguments["zero_point"] = None
    node, initializers = proceed(*call.args, **call.kwargs)
    node.input.append(f"{source.input[1]}_zp")
    initializers.insert(1, numpy_helper.from_array(_packed(zero_points.reshape(-1, blocks), 8), node.input[-1]))
    log_change(NBITS_ODD_WIDTHS, [walk.describe(source)])
    return node, initializers


def _transpose_odd_matrix(proceed: Any, packed: NDArray[np.uint8], rows: int, cols: int) -> Any:
    if rows * cols % 2 == 0:
        return proceed(packed, rows, cols)
    values = np.stack([packed & 0x0F, packed >> 4], axis=1).ravel()[:-1]
    return _packed(values.reshape(rows, cols).T.reshape(1, -1), 0)[0]


def _probe_odd_widths() -> bool:
    source = probing.model("g (float[4, 48] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=(48, 8))
    return nbits.has_rtn() and nbits.is_far(source, nbits.by_rtn(source))


_NODE_PARAMETERS = "node weight_shape num_bits group_size k_blocks q_weight scale zero_point"
NBITS_ODD_WIDTHS = Fix(
    name="nbits-odd-widths",
    fault="RTN crashes on an odd number of blocks, as at a width of 384, and per-channel QDQ on a weight of odd size.",
    releases=tool_seams.RTN_RELEASES,
    probe=_probe_odd_widths,
    cure=(
        Patch(tool_seams.late(tool_seams.RTN, "make_matmul_weight_only_node", _NODE_PARAMETERS), _pack_odd_zero_points),
        Patch(
            tool_seams.late(tool_seams.NBITS, "transpose_packed_int4_matrix", "packed rows cols"), _transpose_odd_matrix
        ),
    ),
)


# --- rtn-one-sign ---
# Upstream takes the range of a block from its minimum and maximum. If all values have one sign, the zero point then
# falls outside the integer range and is clipped, which shifts every value. Such a block is quantized again, with a
# range that includes zero.


def _quantize_including_zero(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(proceed, *args, **kwargs).arguments
    levels, scales, zero_points = result = proceed(*args, **kwargs)
    if arguments.get("scheme", "asym") != "asym" or arguments.get("dtype", "uint") != "uint":
        return result
    blocks, top = np.reshape(arguments["data"], (-1, arguments["group_size"])), 2 ** arguments["num_bits"] - 1
    (rows,) = np.nonzero((blocks.min(axis=1) > 0) | (blocks.max(axis=1) < 0))
    values = blocks[rows].astype(np.float64)
    reach = np.abs(values).max(axis=1, keepdims=True) * arguments.get("ratio", 1)
    step, zero = reach / top, np.where(values[:, :1] > 0, 0, top)
    errors = (levels[rows] - zero_points[rows]) * scales[rows] - np.clip(values, -reach, reach)
    # A block that comes close to zero loses no more than rounding does, and keeps upstream's bytes.
    is_spoilt = (np.abs(errors) > step).any(axis=1)
    spoilt = rows[is_spoilt]
    levels[spoilt] = np.clip(np.round(values / step) + zero, 0, top)[is_spoilt]
    scales[spoilt], zero_points[spoilt] = step[is_spoilt], zero[is_spoilt]
    log_change(RTN_ONE_SIGN, [f"{len(spoilt)} blocks"] if len(spoilt) else [])
    return result


def _probe_one_sign() -> bool:
    source = probing.model(nbits.ONE_LAYER, w=np.linspace(1, 1.1, 1024, dtype=np.float32).reshape(32, 32))
    return nbits.has_rtn() and nbits.is_far(source, nbits.by_rtn(source))


RTN_ONE_SIGN = Fix(
    name="rtn-one-sign",
    fault="RTN, k_quant and GPTQ ruin a block whose values all have one sign, or are all equal.",
    releases=tool_seams.RTN_RELEASES,
    probe=_probe_one_sign,
    cure=tuple(
        Patch(tool_seams.late(tool_seams.RTN, name, "data num_bits group_size"), _quantize_including_zero)
        for name in ("quant_tensor", "quant_tensor_k_quant_cuda")  # The second also serves the CPU.
    ),
)


# --- rtn-graphs ---
# Upstream does not import the domain of MatMulNBits. Its topological sort identifies nodes by name, so it loses all
# unnamed nodes but one. The sort also fails on an input that no node reads, and overlooks what subgraphs read.

_CONTRIB = "com.microsoft"


def _name_nodes_and_import_domain(proceed: Any, quantizer: Any) -> None:
    """Quantize with temporary names on the unnamed nodes, then import com.microsoft if the result needs it."""
    request, excluded = NBitsRequest(quantizer), quantizer.nodes_to_exclude
    if not request.is_like_rtn:
        proceed(quantizer)
        return
    nicknames, quantizer.nodes_to_exclude = Nicknames(request.model.graph), set(excluded)
    for node in request.model.graph.node:
        if not node.name and nicknames.is_shared(node):
            is_excluded, name = "" in excluded, nicknames.give(node)
            quantizer.nodes_to_exclude.update([name] if is_excluded else [])
    try:
        proceed(quantizer)
    finally:
        quantizer.nodes_to_exclude = excluded
        nicknames.take_back(request.model.graph)
    model = request.model
    if any(node.domain == _CONTRIB for node in model.graph.node) and _CONTRIB not in (
        o.domain for o in model.opset_import
    ):
        model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
        log_change(RTN_GRAPHS, ["the opsets"])


def _sort_any_graph(proceed: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Run upstream's sort where it works, to keep its node order, and then sort whatever is still out of order."""
    graph = wrapper.model.graph
    read = {name for node in graph.node for name in node.input[:]}
    if read.issuperset(value.name for value in graph.input) and len({n.name for n in graph.node}) == len(graph.node):
        proceed(wrapper, *args, **kwargs)
    if sort_nodes(graph):
        log_change(RTN_GRAPHS, ["the order of the nodes"])


def _probe_graphs() -> bool:
    return nbits.has_rtn() and nbits.is_invalid(nbits.by_rtn(probing.model(nbits.ONE_LAYER, w=(32, 32))))


RTN_GRAPHS = Fix(
    name="rtn-graphs",
    fault=(
        "RTN, k_quant and GPTQ do not import the domain of MatMulNBits, lose unnamed nodes, and crash on an unused "
        "input."
    ),
    releases=tool_seams.RTN_RELEASES,
    probe=_probe_graphs,
    cure=(
        Patch(tool_seams.NBITS_PROCESS, _name_nodes_and_import_domain),
        Patch(tool_seams.late(tool_seams.RTN_MODEL, "ONNXModel.topological_sort"), _sort_any_graph),
    ),
)


# --- rtn-whole-outputs ---
# These algorithms return their result in a class of their own, whose `save_model_to_file` writes straight into the
# output files. It is replaced by our saver, which writes the files completely or not at all.


def _save_atomically(proceed: Any, wrapper: Any, output_path: Any, use_external_data_format: bool = False) -> None:
    if not is_path(output_path) or saving.has_unloaded_data(wrapper.model):
        proceed(wrapper, output_path, use_external_data_format)
        return
    with weights.scratch() as store:
        external = saving.External() if use_external_data_format else None
        saving.save(wrapper.model, Path(os.fsdecode(output_path)), store, external)


def _probe_whole_outputs() -> bool:
    if not nbits.has_rtn():
        return False
    source = probing.model("g (float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    with probing.saved(source) as (_, output):
        sizes = set()
        for _ in range(2):
            quantizer = nbits.new_quantizer(source, algo_config=nbits.new_config("RTN"))
            quantizer.process()
            quantizer.model.save_model_to_file(output, True)
            sizes.add(os.path.getsize(f"{output}.data"))
    return len(sizes) > 1


RTN_WHOLE_OUTPUTS = Fix(
    name="rtn-whole-outputs",
    fault=(
        "RTN writes straight into its output files, so a failed save corrupts them and a rerun doubles the data file."
    ),
    releases=tool_seams.RTN_RELEASES,
    probe=_probe_whole_outputs,
    cure=(
        Patch(
            tool_seams.late(
                tool_seams.RTN_MODEL, "ONNXModel.save_model_to_file", "output_path use_external_data_format"
            ),
            _save_atomically,
            replaces=True,
        ),
    ),
    fallback=(),
)
