"""Store the weights of MatMul and Gemm in blocks of 4 or 8 bits, rounded so that the layers' results change least."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, helper

from ortquant_fixes.errors import OrtQuantError, listing, warn
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import densify_initializers
from ortquant_fixes.graph.dataflow import Dataflow, Node
from ortquant_fixes.graph.functions import called_nodes, inline_functions
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.passes.blocks.cache import digest, remembered
from ortquant_fixes.passes.blocks.formats import BITS, BLOCK_SIZES, Blocks, Format
from ortquant_fixes.passes.blocks.matrices import Matrix, find_matrices
from ortquant_fixes.passes.blocks.products import LayerInputs
from ortquant_fixes.passes.blocks.rewriting import Rewriter
from ortquant_fixes.passes.blocks.rounding import rounded
from ortquant_fixes.runtime import release
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.samples.inputs import Inputs
from ortquant_fixes.samples.sources import read_samples
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import ModelSource, load
from ortquant_fixes.storage.overwrites import refuse_overwrites

_ACCURACY_LEVELS = (0, 1, 2, 3, 4)


def _is_among(node: Node, names: Collection[str]) -> bool:
    return any(name and name in names for name in (node.proto.name, node.proto.output[0]))


class _Task(NamedTuple):
    """A matrix, with those of its readers that are not excluded."""

    matrix: Matrix
    layers: list[Node]
    lookups: list[Node]
    form: Format


@dataclass(frozen=True)
class _Options:
    bits: int
    block_size: int
    accuracy_level: int
    exclude: Collection[str]
    in_8_bits: Collection[str]

    def __post_init__(self) -> None:
        if not release.release_is(release.QUANTIZER_RELEASES):
            raise OrtQuantError(f"Weights in blocks need onnxruntime 1.18 or later. Upgrade from {release.version()}.")
        for name, allowed in (("bits", BITS), ("block_size", BLOCK_SIZES), ("accuracy_level", _ACCURACY_LEVELS)):
            if type(value := getattr(self, name)) is not int or value not in allowed:
                raise OrtQuantError(f"{name} cannot be {value!r}. Choose one of {', '.join(map(str, allowed))}.")
        for name in ("exclude", "in_8_bits"):
            if isinstance(value := getattr(self, name), str):
                raise OrtQuantError(f"{name} takes a list of node names. Write [{value!r}].")

    def warn_of_unknown_names(self, model: ModelProto) -> None:
        known = {name for node in walk.nodes(model.graph) for name in (node.name, *node.output[:1])}
        if unknown := sorted({*self.exclude, *self.in_8_bits} - known):
            warn(f"The model has no node named {listing([*map(repr, unknown)])}. Check `exclude` and `in_8_bits`.")

    def tasks(self, flow: Dataflow) -> Iterator[_Task]:
        for matrix in find_matrices(flow):
            layers = [node for node in matrix.layers if not _is_among(node, self.exclude)]
            lookups = [node for node in matrix.lookups if not _is_among(node, self.exclude)]
            # A table of 4 bits ruins some models.
            needs_8_bits = lookups or any(_is_among(node, self.in_8_bits) for node in layers)
            form = Format.of(8 if needs_8_bits else self.bits, self.block_size, is_table=bool(lookups))
            stored_as = helper.tensor_dtype_to_np_dtype(matrix.weight.tensor.data_type)
            if not layers or not form.saves_space(matrix.weight.shape[0], stored_as.itemsize):
                continue
            if np.isfinite(matrix.weight.read()).all():
                yield _Task(matrix, layers, lookups, form)
            else:
                warn(f"The weight {matrix.weight.stored.name!r} stays float, as it has NaN or infinite values.")


def _round(task: _Task, inputs: LayerInputs) -> Blocks:
    matrix = task.matrix
    dtype = helper.tensor_dtype_to_np_dtype(matrix.data_type)
    weight = matrix.weight.read()
    parts = [
        rounded(weight[section], task.form, dtype, inputs.products(matrix.layers, section))
        for section in inputs.sections(len(weight))
    ]
    return Blocks.joined(parts, axis=1)


def _warn_of_unseen(tasks: list[_Task], inputs: LayerInputs) -> None:
    if unseen := [walk.describe(task.layers[0].proto) for task in tasks if not inputs.has_seen(task.matrix.layers)]:
        warn(
            f"Rounded to the nearest level, which is less accurate: {listing(unseen)}. The samples do not reach them, "
            "or give them only zeros, NaN or infinities; or they are in a loop or have transA. Check the data."
        )


def quantize_blocks(
    source: ModelSource,
    output: str | os.PathLike[str],
    data: Any = None,
    *,
    bits: int = 4,
    block_size: int = 32,
    accuracy_level: int = 4,
    exclude: Collection[str] = (),
    in_8_bits: Collection[str] = (),
    external_data: bool = False,
    cache: str | os.PathLike[str] | None = None,
) -> int:
    """Write the model with MatMulNBits in place of its MatMul and Gemm layers. Return how many those were.

    `data` is what `quantize_to_target` takes; without it, each weight goes to its nearest level. `exclude` and
    `in_8_bits` name nodes, or their outputs. With a `cache` folder, later calls on this model and data reuse the work.
    """
    options = _Options(bits, block_size, accuracy_level, exclude, in_8_bits)
    path = None if isinstance(source, ModelProto) else Path(source)
    refuse_overwrites([path] if path else [], [data], output=Path(output))
    with scratch() as weights:
        model = weights.set_aside(load(source, weights))
        if any(walk.is_op(node, "MatMul", "Gemm") for node in called_nodes(model)):
            inline_functions(model)
        densify_initializers(model.graph)
        options.warn_of_unknown_names(model)
        model_inputs = Inputs(model)
        samples = None if data is None else read_samples(data, model_inputs, weights.folder)
        folder = weights.new_path("") if cache is None else Path(cache, digest(model, weights, samples))
        folder.mkdir(parents=True, exist_ok=True)

        flow = Dataflow(model)
        tasks, inputs = list(options.tasks(flow)), LayerInputs(flow, folder, samples, weights)
        if samples and tasks:
            inputs.collect()
            _warn_of_unseen(tasks, inputs)
        rewriter = Rewriter(flow, accuracy_level)
        for task in progress(tasks, "Rounding weights"):
            blocks = remembered(folder, task.matrix, task.form, partial(_round, task, inputs))
            rewriter.replace(task.matrix, task.layers, task.lookups, task.form, blocks)
        rewriter.finish()
        saving.save(model, Path(output), weights, saving.External(attributes=True) if external_data else None, path)
    for notice in model_inputs.notices:
        warn(notice)
    if not tasks:
        warn(
            "Nothing was quantized: no MatMul or Gemm that is not excluded has a constant float matrix that blocks "
            "would shrink. A weight that is also an input of the model is not constant."
        )
    return sum(len(task.layers) for task in tasks)
