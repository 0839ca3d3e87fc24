"""A model may be given as any kind of path, and each algorithm works on the model that the constructor loaded.

RTN, k_quant and GPTQ load the file again, without its external data, and import `transformers` when a config.json lies
beside it. That would also undo the repairs of the other fixes.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import load_with_data


def _construct(proceed: Any, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    source = os.fspath(model) if isinstance(model, os.PathLike) else model
    try:
        proceed(quantizer, source, *args, **kwargs)
    except onnx.checker.ValidationError:  # Newer releases of onnx refuse every link to external data.
        if not isinstance(source, str):
            raise
        proceed(quantizer, load_with_data(source), *args, **kwargs)


def _needs_a_file(request: Request) -> bool:
    """GPTQ runs the model, and a session takes a large one only from a file."""
    sizes = (weights.byte_size(tensor) for tensor, _ in walk.tensors(request.model))
    return request.algorithm == "GPTQ" and sum(sizes) > saving.MOST_FILE_BYTES


def _process(proceed: Any, quantizer: Any) -> None:
    request, path = Request(quantizer), getattr(quantizer, "model_path", None)
    if not request.is_like_rtn or path is None:
        proceed(quantizer)
        return
    with weights.scratch() as store:
        quantizer.model_path = str(store.stage(store.set_aside(request.model))) if _needs_a_file(request) else None
        try:
            proceed(quantizer)
        finally:
            quantizer.model_path = path


def _probe() -> bool:
    with probing.saved(probing.model(calls.ONE_LAYER, w=(32, 32))) as (path, _):
        return probing.lacks(calls.quantized(Path(path)), "MatMulNBits")


FIX = Fix(
    name="nbits-model-files",
    kind=Kind.CORRECTNESS,
    fault="The 4-bit quantizer fails on a `Path`, and RTN loads the file again without its external data.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        Patch(seams.late(seams.NBITS, f"{seams.NBITS_CLASS}.__init__", "model"), _construct),
        Patch(seams.NBITS_PROCESS, _process),
    ),
)
