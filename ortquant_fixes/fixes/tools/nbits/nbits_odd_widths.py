"""Four-bit values are packed in pairs also when there is an odd number of them, as a width of 384 has of blocks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.patching.selection import bind


def _packed(values: NDArray[Any], filler: int) -> NDArray[np.uint8]:
    """Each row, of odd length, with two values to a byte and the first in the low bits."""
    even = np.pad(values.astype(np.uint8), ((0, 0), (0, 1)), constant_values=filler)
    return even[:, ::2] | even[:, 1::2] << 4  # type: ignore[return-value]


def _make_node(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    source, zero_points, blocks = (call.arguments[name] for name in ("node", "zero_point", "k_blocks"))
    if zero_points is None or call.arguments["num_bits"] != 4 or blocks % 2 == 0:
        return proceed(*args, **kwargs)
    call.arguments["zero_point"] = None
    node, initializers = proceed(*call.args, **call.kwargs)
    node.input.append(f"{source.input[1]}_zp")
    initializers.insert(1, numpy_helper.from_array(_packed(zero_points.reshape(-1, blocks), 8), node.input[-1]))
    log_change(FIX, [walk.describe(source)])
    return node, initializers


def _transpose(proceed: Any, packed: NDArray[np.uint8], rows: int, cols: int) -> Any:
    if rows * cols % 2 == 0:
        return proceed(packed, rows, cols)
    values = np.stack([packed & 0x0F, packed >> 4], axis=1).ravel()[:-1]
    return _packed(values.reshape(rows, cols).T.reshape(1, -1), 0)[0]


def _probe() -> bool:
    source = probing.model("g (float[4, 48] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=(48, 8))
    return calls.has_rtn() and calls.is_far(source, calls.by_rtn(source))


_NODE_PARAMETERS = "node weight_shape num_bits group_size k_blocks q_weight scale zero_point"
FIX = Fix(
    name="nbits-odd-widths",
    kind=Kind.CORRECTNESS,
    fault="RTN crashes on an odd number of blocks, as at a width of 384, and per-channel QDQ on odd sizes.",
    releases=seams.RTN_RELEASES,
    probe=_probe,
    cure=(
        Patch(seams.late(seams.RTN, "make_matmul_weight_only_node", _NODE_PARAMETERS), _make_node),
        Patch(seams.late(seams.NBITS, "transpose_packed_int4_matrix", "packed rows cols"), _transpose),
    ),
)
