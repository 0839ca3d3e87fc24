"""A tensor that blocks cannot hold is left alone: a list of sizes, a table of integers, a mask with infinities."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Nicknames
from ortquant_fixes.patching.fix import Fix, Kind
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _process(proceed: Any, quantizer: Any) -> None:
    request, excluded = Request(quantizer), quantizer.nodes_to_exclude
    unfit = [layer.node for layer in request.reached_layers() if request.flaw(layer)]
    log_change(FIX, map(walk.describe, unfit))
    nicknames = Nicknames(request.model.graph)
    quantizer.nodes_to_exclude = {*excluded, *map(nicknames.give, unfit)} if unfit else excluded
    try:
        proceed(quantizer)
    finally:
        quantizer.nodes_to_exclude = excluded
        nicknames.take_back(request.model.graph)


def _probe() -> bool:
    source = probing.model(calls.ONE_LAYER.replace("float", "double"), w=np.eye(32))
    return probing.differs(source, calls.quantized(source))


FIX = Fix(
    name="nbits-unfit-tensors",
    kind=Kind.CORRECTNESS,
    fault="The 4-bit quantizers crash on, or spoil, tensors of integers or doubles, vectors and infinite values.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=seams.around_process(_process),
    yields_to=(seams.BLOCK_WRITERS,),
    fallback=(),
)
