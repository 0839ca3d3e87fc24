"""Keep statistics and rounded weights on disk, for later calls on the same model and samples."""

from __future__ import annotations

import hashlib
import io
import pickle
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from onnx import ModelProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.dataflow import Array
from ortquant_fixes.graph.weights import Weights, is_external
from ortquant_fixes.passes.blocks.formats import Blocks, Format
from ortquant_fixes.passes.blocks.rewriting import Matrix
from ortquant_fixes.runtime import release
from ortquant_fixes.samples.sources import Samples

_METHOD_VERSION = 2  # Raise it when the stored files, or the rounding, change.


def digest(model: ModelProto, weights: Weights, samples: Samples | None) -> str:
    """Return a hash of everything that the statistics and the rounded weights depend on."""
    total = hashlib.sha256(f"{_METHOD_VERSION} {release.version()}".encode())
    total.update(model.SerializeToString())
    for tensor, _ in walk.tensors(model):
        if is_external(tensor):
            total.update(b"%08x" % zlib.crc32(weights.read(tensor)))  # Several times as fast as SHA-256.
    for feed in samples or ():
        total.update(pickle.dumps(feed))
    return total.hexdigest()[:32]


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    """Return a checksum that covers the file's name too, so that one file cannot pass for another."""
    return b"%08x" % zlib.crc32(content, zlib.crc32(f"{path.parent.name}/{path.name}".encode()))


def write_arrays(path: Path, arrays: Iterable[Array]) -> None:
    buffer = io.BytesIO()
    for array in arrays:
        np.save(buffer, array)
    with open(path, "wb") as file:
        file.write(content := buffer.getbuffer())
        file.write(_checksum(path, content))


def read_arrays(path: Path) -> list[Array] | None:
    """Return what `write_arrays` wrote, or None if the file is missing, unfinished or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, checksum = memoryview(stored)[:-8], stored[-8:]
    if checksum != _checksum(path, content):
        return None
    buffer, arrays = io.BytesIO(stored), []
    while buffer.tell() < len(content):
        arrays.append(np.load(buffer))
    return arrays


def remembered(folder: Path, matrix: Matrix, form: Format, compute: Callable[[], Blocks]) -> Blocks:
    """Return the rounded weight from the folder. If it is not there or is damaged, compute and store it."""
    path = folder / f"weight-{matrix.number}-{form.bits}-{form.block_size}-{form.has_zero_points}"
    if stored := read_arrays(path):
        return Blocks(*stored)
    blocks = compute()
    write_arrays(path, (array for array in blocks if array is not None))
    return blocks
