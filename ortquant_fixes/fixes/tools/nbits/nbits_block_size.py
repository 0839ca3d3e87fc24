"""A block size is refused when this release cannot write it or run it.

Which sizes work depends on the release, the algorithm and the format. So an unusual one is tried on a small layer.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from ortquant_fixes.errors import OrtQuantError, explained, one_line
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.runtime import release

_USUAL = {16, 32, 64, 128, 256}
_PER_CHANNEL = -1  # For RTN, one block with all the rows.


def _sizes(request: Request) -> set[int]:
    sizes = set()
    for layer in request.wanted_layers():
        if layer.node.op_type == "Gather" or len(layer.weight.tensor.dims) < 2:
            continue
        size = request.block_size
        if request.is_like_rtn:
            size = request.per_node.get(layer.node.name, {}).get("group_size", size)
            size = layer.weight.read().shape[walk.attribute(layer.node, "transB", 0)] if size == _PER_CHANNEL else size
        sizes.add(size)
    return sizes


def _gives_nonsense(proceed: Any, request: Request, size: int) -> bool:
    rows = max(2 * size, 2)
    source = probing.model(f"g (float[4, {rows}] x) => (float[4, 8] y) {{ y = MatMul(x, w) }}", 21, 10, w=(rows, 8))
    config = calls.config("RTN") if request.is_like_rtn else copy.copy(request.config)
    config.block_size, config.op_types_to_quantize = size, {"MatMul"}
    trial = calls.quantizer(source, block_size=size, algo_config=config)
    proceed(trial)
    feed = probing.samples(source, 1)[0]
    wanted, got = probing.run(source, feed)[0], probing.run(trial.model.model, feed, optimize=True)[0]
    return not np.linalg.norm(wanted - got) < 0.8 * np.linalg.norm(wanted)  # Two bits lose about half.


def _process(proceed: Any, quantizer: Any) -> None:
    request = Request(quantizer)
    has_blocks = not getattr(request.config, "channel_wised_quantize", False)
    for size in sorted(_sizes(request) - _USUAL) if has_blocks else ():
        problem = f"onnxruntime {release.version()} cannot use block_size={size} with these settings"
        advice = "Choose 16, 32, 64, 128 or 256."
        try:
            is_nonsense = _gives_nonsense(proceed, request, size)
        except ImportError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class.
            raise explained(error, f"{problem} ({one_line(error, 200)}). {advice}") from error
        if is_nonsense:
            raise OrtQuantError(f"{problem}: the model would give wrong results. {advice}")
    proceed(quantizer)


def _probe() -> bool:
    source = probing.model(calls.ONE_LAYER, w=(32, 32))
    try:
        result = (calls.by_rtn if calls.has_rtn() else calls.quantized)(source, block_size=8)
    except ValueError:
        return False
    return calls.is_far(source, result)


FIX = Fix(
    name="nbits-block-size",
    kind=Kind.CORRECTNESS,
    fault="The 4-bit quantizer writes block sizes with which the model does not run, or gives nonsense.",
    releases=release.QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.NBITS_PROCESS, _process),),
    yields_to=(seams.BLOCK_WRITERS,),
    fallback=(),
)
