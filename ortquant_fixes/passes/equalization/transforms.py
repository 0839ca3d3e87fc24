"""Rewrite X W as ((X - shift) / scale) (scale W) + shift W.

The nodes that are added to activations are Sub and Div, never Add or Mul: the static quantizer rounds the inputs of
those two, which would be before the scale has acted.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from ortquant_fixes.graph.dataflow import Array, Dataflow, Value
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.passes.editing import Editor, Elementwise
from ortquant_fixes.passes.equalization.folding import Fold, find_fold
from ortquant_fixes.passes.layers import (
    WEIGHT,
    Activation,
    Layer,
    Operand,
    computing_type,
    find_groups,
    largest_magnitudes,
)

_USUAL_SHARE = 0.9


@dataclass(frozen=True, eq=False)
class Transform:
    """`shift` and `scale` have a value per channel. None stands for 0 and for 1.

    A scale can make a few weights huge, which hurts a quantizer that has one range for the whole weight. With
    `levels_outputs`, the output channels that hold them are shrunk in the weight, and a node grows them again.
    """

    shift: Array | None = None
    scale: Array | None = None
    levels_outputs: bool = False


def usual_peak(peaks: Array, counts: Array) -> Array:
    """What the largest weight of most output channels stays below. Each of `peaks` stands for `counts` channels."""
    order = np.argsort(peaks, kind="stable")
    return peaks[order[np.searchsorted(np.cumsum(counts[order]), _USUAL_SHARE * counts.sum())]]  # type: ignore[no-any-return]


def nodes_needed(fold: Fold | None) -> tuple[int, int]:
    """How many nodes it takes to shift, and to scale, an activation with this fold."""
    if fold is None or fold.restored:
        return 1, 1
    return int(fold.shifted is None), 0


def _compensate(editor: Editor, layer: Layer, transform: Transform) -> None:
    if transform.shift is not None:
        bias, result = layer.bias, layer.node.outputs[0]
        editor.edit(bias, "Add", bias.along_axis(layer.response(layer.filters(), transform.shift)))
        if bias.node is not layer.node:
            editor.rename(result, result.uses)
    if transform.scale is not None:
        editor.edit(Operand(layer.node, WEIGHT), "Mul", layer.along_inputs(transform.scale))


def _fold(editor: Editor, fold: Fold, transform: Transform, data_type: int) -> Transform:
    """Return what is left for nodes to do."""
    shift, scale, undoing = transform.shift, transform.scale, []
    if scale is not None:
        undoing.append(Elementwise("Div", 1 / scale))
    if shift is not None and fold.shifted:
        editor.edit(fold.shifted, "Sub", fold.shifted.along_axis(shift))
        undoing.append(Elementwise("Sub", -shift))
        shift = None
    if scale is not None:
        for op_type, operands in (("Div", fold.divided), ("Mul", fold.multiplied)):
            for operand in operands:
                editor.edit(operand, op_type, operand.along_axis(scale))
        shift = None if shift is None else shift / scale
    if undoing:
        # Changed tensors get new names, so that nobody compares them with the old ones.
        for value, uses in fold.changed.items():
            editor.rename(value, uses)
        if fold.restored:
            value, axis = fold.restored
            steps = [Elementwise(op_type, vector.reshape(-1, *[1] * (-1 - axis))) for op_type, vector in undoing]
            editor.restore(value, steps, data_type)
    return Transform(shift)


def _level_outputs(editor: Editor, layer: Layer, scale: Array | None) -> None:
    filters = layer.filters() if scale is None else layer.filters() * scale[:, None]
    peaks = largest_magnitudes(filters, (2, 3))
    usual = usual_peak(peaks, np.ones_like(peaks))
    if usual > 0:
        shrink, bias = usual / np.maximum(peaks, usual), layer.bias
        for operand in dict.fromkeys([*layer.output_operands, bias]):
            editor.edit(operand, "Mul", operand.along_axis(shrink))
        if bias.node is not layer.node:
            editor.rename(layer.node.outputs[0], layer.node.outputs[0].uses)
        editor.append(bias.node, Elementwise("Div", shrink), computing_type(layer.node))


def _add_nodes(editor: Editor, activation: Activation, transform: Transform) -> None:
    pairs = (("Sub", transform.shift), ("Div", transform.scale))
    for layers in activation.readers_by_graph():
        readers = [layer.node for layer in layers]
        place = Operand(readers[0], 0, activation.axis)
        if steps := [Elementwise(op_type, place.along_axis(vector)) for op_type, vector in pairs if vector is not None]:
            editor.insert(readers, steps, computing_type(readers[0]))


def rewritten(model: ModelProto, transforms: Mapping[int, Transform], weights: Weights) -> tuple[ModelProto, int]:
    """A new model, and the number of nodes that were added. `transforms` is keyed by position in `find_groups`."""
    flow = Dataflow(copy_of(model))
    editor, groups = Editor(flow, weights, "equalized"), find_groups(flow)
    pending = {each: transforms[index] for index in sorted(transforms) for each in groups[index].activations}
    # A layer makes up for its input before a fold changes its output, as the fold must scale the new bias too.
    for activation, transform in pending.items():
        for layer in activation.layers:
            _compensate(editor, layer, transform)
    taken: set[Value] = set()
    left = dict(pending)
    for activation, transform in pending.items():
        if fold := find_fold(activation, taken):
            taken.update(fold.changed)
            left[activation] = _fold(editor, fold, transform, computing_type(activation.layers[0].node))
    for activation, transform in pending.items():
        _add_nodes(editor, activation, left[activation])
        if transform.levels_outputs:
            for layer in activation.layers:
                _level_outputs(editor, layer, transform.scale)
    editor.finish()
    return flow.model, editor.added_nodes
