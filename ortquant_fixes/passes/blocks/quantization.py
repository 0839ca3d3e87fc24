"""Store the weights of MatMul and Gemm in blocks of 4 or 8 bits, check the result, and repair a ruined one."""

from __future__ import annotations

import functools
import math
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper

from ortquant_fixes.accuracy.check import GLANCE, IS_CHECKED, THOROUGH, ChangedModel, Check
from ortquant_fixes.accuracy.ruin import RUINED, Damage
from ortquant_fixes.accuracy.sensitivity import Rounding, most_sensitive_first, sensitivities
from ortquant_fixes.errors import OrtQuantError, collecting, listing, warn
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import densify_initializers
from ortquant_fixes.graph.dataflow import Dataflow, Node
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.functions import called_nodes, inline_functions
from ortquant_fixes.graph.layers import weight_at
from ortquant_fixes.graph.names import Names, separate_scopes
from ortquant_fixes.graph.weights import from_array, total_bytes
from ortquant_fixes.passes.blocks.cache import digest, remembered
from ortquant_fixes.passes.blocks.formats import BITS, BLOCK_SIZES, Blocks, Format
from ortquant_fixes.passes.blocks.hessians import LayerInputs
from ortquant_fixes.passes.blocks.rewriting import Matrix, Rewriter, find_matrices
from ortquant_fixes.passes.blocks.rounding import rounded
from ortquant_fixes.passes.equalization.equalize import equalized
from ortquant_fixes.passes.layer_groups import WEIGHT
from ortquant_fixes.passes.model_and_samples import PassFiles, opened
from ortquant_fixes.runtime import release
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.runtime.worker import WorkerError
from ortquant_fixes.samples.kept import KeptSamples
from ortquant_fixes.storage.loading import ModelSource

_ACCURACY_LEVELS = (0, 1, 2, 3, 4)
# Rounding a small language model to the nearest 4-bit level changes about one token in four, and a good result one in
# seven. Whoever asks for 4 bits expects that, so the line is twice the usual error: a total variation of 0.2.
_RUINED_LANGUAGE_MODEL = 4 * RUINED
_SMALL_VOCABULARY, _LARGE_VOCABULARY = 1024, 2**15  # A smaller output may match a table by chance.
_MARGIN = 0.64  # A repair aims at this share of the line, as the rounding was fitted to the samples that judge it.
_WORTH_KEEPING = 0.85  # Equalization adds nodes, so it must cut the damage to this share.
_MOST_EQUALIZING_SAMPLES, _RANKING_RUNS = 16, 64


def _is_among(node: Node, names: Collection[str]) -> bool:
    return any(name and name in names for name in (node.proto.name, node.proto.output[0]))


class _Task(NamedTuple):
    """A weight to quantize, with its format and those of its readers that are not excluded."""

    matrix: Matrix
    layers: list[Node]
    lookups: list[Node]
    form: Format

    @property
    def saves_space(self) -> bool:
        stored_as = helper.tensor_dtype_to_np_dtype(self.matrix.weight.tensor.data_type)
        return self.form.saves_space(self.matrix.weight.shape[0], stored_as.itemsize)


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
            task = _Task(matrix, layers, lookups, form)
            if not layers or not task.saves_space:
                continue
            if np.isfinite(matrix.weight.read()).all():
                yield task
            else:
                warn(f"The weight {matrix.weight.stored.name!r} stays float, as it has NaN or infinite values.")


def _round(task: _Task, inputs: LayerInputs) -> Blocks:
    matrix = task.matrix
    dtype = helper.tensor_dtype_to_np_dtype(matrix.weight.data_type)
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


def _replaceable_nodes(flow: Dataflow) -> list[Node]:
    """Return the nodes that may read blocks. A copy of the model, also an equalized one, has them in the same order."""
    return [node for scope in flow.scopes for node in scope.nodes if node.is_op("MatMul", "Gemm", "Gather")]


class _Builder:
    """Builds quantized versions of one float model. Statistics and rounded weights are computed once for all."""

    def __init__(self, model: ModelProto, files: PassFiles, options: _Options, cache: Path | None) -> None:
        self.model, self.files, self.options, self._flow = model, files, options, Dataflow(model)
        samples, weights = files.samples, files.weights
        self._folder = cache / digest(model, weights, samples) if cache else weights.new_path("")
        self._folder.mkdir(parents=True, exist_ok=True)
        self.tasks = list(options.tasks(self._flow))
        self._inputs = LayerInputs(self._flow, self._folder, samples, weights)
        if samples and self.tasks:
            self._inputs.collect()
            _warn_of_unseen(self.tasks, self._inputs)

    def build(self, tasks: Sequence[_Task]) -> ModelProto:
        """Return a copy of the model in which the weights of these tasks are in blocks."""
        flow = Dataflow(copy_of(self.model))
        in_copy = dict(zip(_replaceable_nodes(self._flow), _replaceable_nodes(flow), strict=True))
        rewriter = Rewriter(flow, self.options.accuracy_level)
        for task in progress(tasks, "Rounding weights"):
            blocks = remembered(self._folder, task.matrix, task.form, functools.partial(_round, task, self._inputs))
            layers, lookups = ([in_copy[node] for node in nodes] for nodes in (task.layers, task.lookups))
            rewriter.replace(task.matrix, layers, lookups, task.form, blocks)
        rewriter.finish()
        return flow.model

    def after_equalization(self) -> _Builder | None:
        """Return a builder for the equalized model, or None if no tensor gains from that. A tied head stays tied."""
        outputs = {node.proto.output[0] for task in self.tasks if not task.lookups for node in task.layers}
        samples = self.files.samples.spread(_MOST_EQUALIZING_SAMPLES)
        model, report = equalized(self.model, samples, self.files.weights, outputs)
        if not report.changed:
            return None
        pairs = list(zip(_replaceable_nodes(self._flow), _replaceable_nodes(Dataflow(model)), strict=True))
        exclude, in_8_bits = (  # Equalization gives some outputs new names.
            [new.proto.output[0] for old, new in pairs if _is_among(old, names)]
            for names in (self.options.exclude, self.options.in_8_bits)
        )
        return _Builder(model, self.files, replace(self.options, exclude=exclude, in_8_bits=in_8_bits), None)

    def most_sensitive_first(self, check: Check, bits: int) -> list[_Task]:
        """Order the tasks by the damage per value that rounding their weight alone to so many bits does."""
        separate_scopes((model := copy_of(self.model)).graph)
        in_copy = dict(zip(_replaceable_nodes(self._flow), _replaceable_nodes(Dataflow(model)), strict=True))
        names, roundings, stored = Names.of_values(model.graph), dict[str, Rounding](), dict[int, set[str]]()
        for number, node in ((task.matrix.number, in_copy[each]) for task in self.tasks for each in task.layers):
            weight = weight_at(node, WEIGHT)
            assert weight
            if weight.views or weight.stored.producer:  # The ranking takes only initializers that are read directly.
                values = weight.read().astype(helper.tensor_dtype_to_np_dtype(weight.data_type))
                node.proto.input[WEIGHT] = names.fresh(weight.stored.name)
                model.graph.initializer.append(from_array(values, node.proto.input[WEIGHT]))
            # With 8-bit weights, most of the error comes from the kernel's rounding of the input.
            rounds_input = bits == 8 and self.options.accuracy_level == 4 and weight.data_type == TensorProto.FLOAT
            roundings[node.proto.output[0]] = Rounding(2 ** (bits - 1) - 1, per_channel=True, is_dynamic=rounds_input)
            stored.setdefault(number, set()).add(node.proto.input[WEIGHT])
        scores, groups = defaultdict[str, float](float), len(check.look(THOROUGH))
        with suppress(OrtQuantError):  # Without scores, the weights stay in the order of the model.
            for group in range(groups):  # Each group of samples may take other branches.
                for name, score in sensitivities(model, roundings, check, _RANKING_RUNS, group).items():
                    scores[name] += score
        harms = {
            index: sum(scores[name] for name in stored[task.matrix.number]) for index, task in enumerate(self.tasks)
        }
        order = most_sensitive_first(harms, lambda index: math.prod(self.tasks[index].matrix.weight.shape))
        return [self.tasks[index] for index in order]


class _Outcome(NamedTuple):
    model: ModelProto
    tasks: Sequence[_Task]
    damage: Damage


class _BlockRepair:
    """Checks a result on the samples, and repairs a ruined one: by equalization first, and then by mixed precision."""

    def __init__(self, builder: _Builder) -> None:
        kept, weights = KeptSamples(builder.model.graph), builder.files.weights
        for feed in builder.files.samples:
            kept.offer(feed)
        self._builder, self._check = builder, Check(builder.model, weights, kept.samples)
        self._line, self._changes = RUINED, list[str]()

    def _predicts_tokens(self) -> bool:
        """Return whether an output has a score for each row of an embedding table, or for a large vocabulary."""
        lookups = (node for node in _replaceable_nodes(Dataflow(self._builder.model)) if node.is_op("Gather"))
        sizes = {table.shape[0] for node in lookups if (table := weight_at(node, 0)) and len(table.shape) == 2}
        outputs = (value for sample in self._check.samples for value in sample.outputs.values())
        widths = {value.shape[-1] for value in outputs if isinstance(value, np.ndarray) and value.ndim > 1}
        return any(width >= _LARGE_VOCABULARY or (width in sizes and width >= _SMALL_VOCABULARY) for width in widths)

    def _measure(self, builder: _Builder, tasks: Sequence[_Task]) -> _Outcome:
        model = builder.build(tasks)
        return _Outcome(model, tasks, ChangedModel(self._check, model).damage())

    def _fewest_raised(self, tasks_for: Callable[[int], list[_Task]], most: int, aim: float) -> _Outcome:
        """Bisect for the fewest weights, from 1 to `most`, that need more precision for a damage within `aim`."""
        measure = functools.cache(lambda count: self._measure(self._builder, tasks_for(count)))
        return measure(bisect_left(range(most), True, 1, key=lambda count: measure(count).damage.score <= aim))

    def _in_8_bits(self, tasks: Sequence[_Task]) -> list[_Task]:
        form = Format.of(8, self._builder.options.block_size, is_table=False)
        widened = (task if task.form.bits == 8 else task._replace(form=form) for task in tasks)
        return [task for task in widened if task.saves_space]

    def _with_mixed_precision(self, aim: float) -> _Outcome:
        """Leave in float the weights that ruin even 8 bits, and give 8 bits to as few of the others as will do."""
        builder = self._builder
        best = self._measure(builder, self._in_8_bits(builder.tasks))
        if best.damage.score > self._line:
            fragile = builder.most_sensitive_first(self._check, 8)
            best = self._fewest_raised(lambda count: self._in_8_bits(fragile[count:]), len(fragile), aim)
        if builder.options.bits == 4 and best.tasks and best.damage.score <= aim:
            wanted = {task.matrix for task in best.tasks}
            ranked = [task for task in builder.most_sensitive_first(self._check, 4) if task.matrix in wanted]
            if len(wanted) < len(builder.tasks) and (rest := self._measure(builder, ranked)).damage.score <= aim:
                return rest
            return self._fewest_raised(lambda n: [*self._in_8_bits(ranked[:n]), *ranked[n:]], len(ranked), aim)
        return best

    def _repaired(self, best: _Outcome) -> _Outcome:
        aim = _MARGIN * self._line
        if builder := self._builder.after_equalization():
            outcome = self._measure(builder, builder.tasks)
            if outcome.damage.score < _WORTH_KEEPING * best.damage.score:
                self._builder, best = builder, outcome
                self._changes.append("outlier channels equalized")
        if best.damage.score > aim:
            best = min(best, self._with_mixed_precision(aim), key=lambda outcome: outcome.damage.score)
        bits, tasks = {task.matrix: task.form.bits for task in best.tasks}, self._builder.tasks
        for words, now in (("in 8 bits", 8), ("left in float", None)):
            if raised := [task for task in tasks if task.form.bits != now == bits.get(task.matrix)]:
                names = [repr(task.layers[0].proto.name or task.layers[0].proto.output[0]) for task in raised]
                self._changes.append(f"{len(raised)} of {len(tasks)} weights {words} ({listing(names, 3)})")
        return best

    def checked(self, model: ModelProto) -> tuple[ModelProto, Sequence[_Task]]:
        """Return `model` if it is sound, and otherwise a repaired one, with the tasks that it has in blocks."""
        first = best = _Outcome(model, self._builder.tasks, Damage(0))
        with suppress(OrtQuantError, WorkerError), collecting():  # A model that cannot be checked is still written.
            if self._check.is_possible and self._check.look(GLANCE):
                if self._builder.options.bits == 4 and self._predicts_tokens():
                    self._line = _RUINED_LANGUAGE_MODEL
                changed = ChangedModel(self._check, model)
                if changed.damage(GLANCE).score > _MARGIN * self._line:
                    first = best = first._replace(damage=changed.damage())
                del changed
            if first.damage.score > self._line:
                best = self._repaired(first)
        if first.damage.score <= self._line:
            return model, first.tasks
        cause = f"On the samples the result was ruined ({first.damage})"
        if best.damage.score > self._line:
            warn(f"{cause}, and is written as it is, as no repair was found. `ortquant-fixes compare` shows the cause.")
            return model, first.tasks
        size = total_bytes(best.model) / total_bytes(self._builder.files.model)
        warn(
            f"{cause}, and is repaired to {best.damage.figure} on them: {', '.join(self._changes)}. "
            f"It has {size:.0%} of the float model's size."
        )
        return best.model, best.tasks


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
    With `data`, the result is checked on it, and a ruined one is repaired with a warning.
    """
    options = _Options(bits, block_size, accuracy_level, exclude, in_8_bits)
    with opened(source, output, data, needs_samples=False) as files:
        model = files.model
        if any(walk.is_op(node, "MatMul", "Gemm") for node in called_nodes(model)):
            inline_functions(model)
        densify_initializers(model.graph)
        options.warn_of_unknown_names(model)
        builder = _Builder(model, files, options, None if cache is None else Path(cache))
        tasks: Sequence[_Task] = builder.tasks
        result = builder.build(tasks)
        if files.samples and tasks and IS_CHECKED.get():
            result, tasks = _BlockRepair(builder).checked(result)
        files.save(result, external_data, attributes=True)
    if not builder.tasks:
        warn(
            "Nothing was quantized: no MatMul or Gemm that is not excluded has a constant float matrix that blocks "
            "would shrink. A weight that is also an input of the model is not constant."
        )
    return sum(len(task.layers) for task in tasks)
