"""Keep what one call has computed for the next that has the same model and samples."""

from __future__ import annotations

import hashlib
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnx import ModelProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import Weights, is_external
from ortquant_fixes.passes.blocks.formats import Blocks, Format
from ortquant_fixes.passes.blocks.matrices import Matrix
from ortquant_fixes.runtime import release
from ortquant_fixes.samples.sources import Samples

_METHOD_VERSION = 1  # Raise it when the stored files, or the rounding, change.


def digest(model: ModelProto, weights: Weights, samples: Samples | None) -> str:
    """Of all that the statistics and the rounded weights depend on."""
    total = hashlib.sha256(f"{_METHOD_VERSION} {release.version()}".encode())
    total.update(model.SerializeToString())
    for tensor, _ in walk.tensors(model):
        if is_external(tensor):
            total.update(b"%08x" % zlib.crc32(weights.read(tensor)))  # Several times as fast as SHA-256.
    for feed in samples or ():
        total.update(pickle.dumps(feed))
    return total.hexdigest()[:32]


def remembered(folder: Path, matrix: Matrix, form: Format, compute: Callable[[], Blocks]) -> Blocks:
    path = folder / f"weight-{matrix.number}-{form.bits}-{form.block_size}-{form.has_zero_points}.npz"
    if path.exists():
        with np.load(path) as stored:
            return Blocks(*stored.values())
    blocks, unfinished = compute(), path.with_suffix(".unfinished.npz")
    np.savez(unfinished, *(array for array in blocks if array is not None))
    unfinished.replace(path)
    return blocks
