"""Tell whether a rewritten model still gives the results of the original, on every sample."""

from __future__ import annotations

import functools
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.dataflow import Array

# The relative error of an output that counts as rounding.
_FLOAT32_TOLERANCE, _FLOAT16_TOLERANCE = 2e-4, 1e-2
_MOST_VALUES = 4096
# Rounding can tip a near tie, as in an ArgMax.
_MOST_CHANGED_INTEGERS = 0.01


def tolerance_for(model: ModelProto) -> float:
    """Float16 anywhere in a model rounds all that follows it."""
    types = {tensor.data_type for tensor, _ in walk.tensors(model)}
    types.update(walk.attribute(node, "to") for node in walk.nodes(model.graph) if walk.is_op(node, "Cast"))
    return _FLOAT16_TOLERANCE if TensorProto.FLOAT16 in types else _FLOAT32_TOLERANCE


@functools.lru_cache(maxsize=16)
def _positions(size: int) -> Array:
    return np.random.default_rng(0).integers(size, size=_MOST_VALUES)


def _excerpt(output: Any) -> Array:
    """A bounded choice of an output's values, as numbers. An output may be a sequence, a map, text or absent."""
    if output is None:
        return np.zeros(0)
    if isinstance(output, Mapping):
        output = np.array(list(output.values()))
    elif isinstance(output, list):
        output = np.concatenate([_excerpt(item) for item in output]) if output else np.zeros(0)
    values: Array = output.ravel()
    if values.size > _MOST_VALUES:
        values = values[_positions(values.size)]
    if values.dtype.kind in "OU":
        return np.array([zlib.crc32(str(text).encode()) for text in values], np.int64)
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64)


def _energy(values: Array) -> float:
    return float(np.square(values[np.isfinite(values)], dtype=np.float64).sum())


class Reference:
    """Excerpts of the original's outputs, in a file so that memory does not grow with the samples.

    The file has no name, so nothing of the user's data is left if the process is killed.
    """

    def __init__(self, tolerance: float) -> None:
        self._file, self.tolerance = tempfile.TemporaryFile(), tolerance  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = 0
        self._energies: dict[int, float] = {}

    def add(self, outputs: Sequence[Any]) -> None:
        self._count += 1
        for index, excerpt in enumerate(map(_excerpt, outputs)):
            np.save(self._file, excerpt)
            self._energies[index] = self._energies.get(index, 0) + _energy(excerpt)

    def matches(self, results: Iterable[Sequence[Any]]) -> bool:
        """`results` holds the outputs for the same samples, in the same order."""
        self._file.seek(0)
        return all(
            self._is_close(index, np.load(self._file), _excerpt(output))
            for outputs in results
            for index, output in enumerate(outputs)
        )

    def _is_close(self, index: int, expected: Array, actual: Array) -> bool:
        if expected.shape != actual.shape:
            return False
        if expected.dtype.kind != "f":
            return bool(np.count_nonzero(expected != actual) <= _MOST_CHANGED_INTEGERS * expected.size)
        finite = np.isfinite(expected)
        if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
            return False
        # An output that happens to be near 0 on one sample is judged by its usual size.
        energy = max(_energy(expected), self._energies[index] / self._count)
        return bool(np.square(expected[finite] - actual[finite]).sum() <= self.tolerance**2 * energy)


def sound_subset(rewrites: list[int], is_sound: Callable[[list[int]], bool], kept: Sequence[int] = ()) -> list[int]:
    """Of `rewrites`, which are not sound on top of `kept`, those that are. Each culprit is found by halving."""
    if len(rewrites) == 1:
        return []
    found: list[int] = []
    for half in (rewrites[: len(rewrites) // 2], rewrites[len(rewrites) // 2 :]):
        base = [*kept, *found]
        found += half if is_sound([*base, *half]) else sound_subset(half, is_sound, base)
    return found
