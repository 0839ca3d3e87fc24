"""What full-range int8 weights cost on x86 processors without VNNI, which a measurement on another does not show.

Their kernels add each two neighbouring products of a uint8 activation and an int8 weight in an int16, which saturates.
Here the same sums are taken in numpy, for some rows and columns of each layer.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto

from ortquant_fixes.accuracy.check import open_runner
from ortquant_fixes.accuracy.error import decibels
from ortquant_fixes.accuracy.processors import INT16, saturates_here
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.exposing import expose
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.rules import integer_weights
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.sessions import Feed

_LARGEST_SAFE_WEIGHT = 64  # Twice 255 times this fits an int16.
_HARMFUL_DB = 20  # Whatever the target. Later layers dilute one layer's noise, so milder harm seldom shows.
_ROWS, _COLUMNS = 32, 128


def full_range_layers(graph: GraphProto) -> Iterator[tuple[NodeProto, NDArray[Any]]]:
    for node, values in integer_weights(graph):
        largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
        if values.dtype.kind == "i" and largest > _LARGEST_SAFE_WEIGHT:
            yield node, values


def _matrix(node: NodeProto, weight: NDArray[Any]) -> NDArray[Any] | None:
    """Return some of the weight's columns, with the rows in the kernel's order. Return None for other layers."""
    if "Conv" in node.op_type:
        is_plain = walk.attribute(node, "group", 1) == 1 and node.op_type != "ConvTranspose"
        matrix = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T
    else:
        is_plain = weight.ndim == 2 and not walk.attribute(node, "transA", 0)
        matrix = weight.T if walk.attribute(node, "transB", 0) else weight
    return matrix[:, :: -(-matrix.shape[1] // _COLUMNS)].astype(np.int32) if is_plain else None


def _energies(node: NodeProto, matrix: NDArray[Any], integers: NDArray[Any]) -> NDArray[np.float64]:
    """Return the energy of the layer's sums, and of their saturation error. A Conv's window gets random pixels."""
    if integers.dtype.itemsize != 1 or not integers.size:
        return np.zeros(2)
    vectors = np.moveaxis(integers, 1, -1) if "Conv" in node.op_type else integers
    vectors = vectors.reshape(-1, vectors.shape[-1])
    chosen = np.random.default_rng(0).integers(len(vectors), size=(_ROWS, len(matrix) // vectors.shape[1]))
    rows = vectors[chosen].reshape(_ROWS, -1).astype(np.int32) - np.iinfo(integers.dtype).min  # As uint8.
    even = len(matrix) // 2 * 2
    sums = sum(rows[:, start:even:2, None] * matrix[start:even:2] for start in (0, 1))
    lost = (sums - np.clip(sums, INT16.min, INT16.max)).sum(1, dtype=np.float64)
    return np.array([np.square((rows - rows.mean()) @ matrix).sum(), np.square(lost).sum()])


def _harmful_decibels(target: Target | None) -> float:
    """Return the SQNR below which a layer alone would fail the target. 1 - cosine is about half of the noise."""
    noise = {"sqnr": 1, "cosine": 2}.get(target.name, 0) * target.allowed_loss if target and not target.own else 0
    return max(_HARMFUL_DB, decibels(1, noise)) if noise else _HARMFUL_DB


def harmed_elsewhere(
    model: ModelProto, feeds: Iterable[Feed], weights: Weights, target: Target | None
) -> dict[str, float]:
    """Return the SQNR of each layer that saturation would harm. Return nothing on a processor that saturates."""
    if saturates_here():
        return {}
    pairs, outer, layers = Pairs(model.graph), {node.output[0] for node in model.graph.node}, []
    for node, weight in full_range_layers(model.graph):
        if node.output[0] in outer and (matrix := _matrix(node, weight)) is not None:
            dequantizer = pairs.dequantizers.get(node.input[0])
            layers.append((node, matrix, (dequantizer or node).input[0]))
    if not layers:
        return {}
    model, names = copy_of(model), list(dict.fromkeys(name for _, _, name in layers))
    expose(model.graph, names)
    runner, totals = open_runner(model, weights, "the quantized model", sessions.NONE), np.zeros((len(layers), 2))
    for feed in feeds:
        inputs = runner.run(feed, names)
        totals += [_energies(node, matrix, inputs[name]) for node, matrix, name in layers]
    figures = ((walk.describe(layer[0]), decibels(*total)) for layer, total in zip(layers, totals, strict=True))
    limit = _harmful_decibels(target)
    return {name: figure for name, figure in sorted(figures, key=lambda each: each[1]) if figure < limit}
