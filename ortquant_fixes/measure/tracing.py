"""Follow the error through a quantized model, and measure what each tensor's own error does to the outputs.

It works on any quantized model, by tensor names. The float model gets a pair of inputs per tensor, through which that
tensor can be replaced or disturbed. With all of them replaced by the quantized model's values, each node shows what it
would have made of them in float, and the difference is the error that arises there. Adding that error alone to a float
run shows its harm.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of, set_nodes
from ortquant_fixes.graph.inlining import inline_branches
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.conforming import Sample
from ortquant_fixes.measure.judging import Judge
from ortquant_fixes.measure.metrics import MOST_DECIBELS, Pair, decibels
from ortquant_fixes.measure.progress import progress
from ortquant_fixes.measure.quantized_tensors import HEAVY, activation_encodings
from ortquant_fixes.measure.results import TensorError
from ortquant_fixes.measure.running import Runner
from ortquant_fixes.measure.samples import Samples
from ortquant_fixes.runtime import sessions

_SAMPLES = 4
_FLOAT_ROUNDING = 1e-5
Arrays = dict[str, NDArray[Any]]


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _differ(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """By more than float's own rounding. The median is the yardstick, as a mask's huge values would hide all else."""
    usual = np.median(np.abs(first.ravel()[:: first.size // 1000 + 1]))
    return not np.allclose(first, second, _FLOAT_ROUNDING, _FLOAT_ROUNDING * usual)


def _exposing(model: ModelProto, names: Iterable[str], weights: Weights, label: str) -> Runner:
    model, outputs = copy_of(model), {value.name for value in model.graph.output}
    for name in dict.fromkeys(names):
        if name not in outputs:
            model.graph.output.add(name=name)
    for node in model.graph.node:  # Those of inlined branches may clash.
        node.name = ""
    return Runner(weights.stage(model), label, level=sessions.NONE)


def _usual_branches(model: ModelProto, samples: Samples, weights: Weights) -> tuple[dict[str, bool], list[Sample]]:
    """The most common values of the conditions of If nodes that hold layers, and samples that give them."""
    branching = (node for node in model.graph.node if walk.is_op(node, "If"))
    names = [node.input[0] for node in branching if any(each.op_type in HEAVY for each in with_nested(node))]
    loaded = [samples.load(index) for index in samples.spread(2 * _SAMPLES if names else _SAMPLES).indexes]
    if not names:
        return {}, loaded
    runner = None if loaded[0].feed.keys() >= set(names) else _exposing(model, names, weights, "the float model")
    found = [runner.run(sample, names) if runner else sample.feed for sample in loaded]
    taken = [tuple(bool(values[name].all()) for name in names) for values in found]
    usual = Counter(taken).most_common(1)[0][0]
    chosen = [sample for sample, each in zip(loaded, taken, strict=True) if each == usual]
    return dict(zip(names, usual, strict=True)), chosen[:_SAMPLES]


def with_nested(node: NodeProto) -> list[NodeProto]:
    return [node, *(inner for graph in walk.subgraphs(node) for inner in walk.nodes(graph))]


class _Disturbable:
    """The float model, with each of some tensors computed as `own * keep + added`."""

    def __init__(self, model: ModelProto, dtypes: Mapping[str, Any], shown: Sequence[str], weights: Weights) -> None:
        model, self.dtypes = copy_of(model), dtypes
        graph, names = model.graph, Names.of_values(model.graph)
        self.own, self.keep, self.added = ({name: names.fresh(name) for name in dtypes} for _ in range(3))

        def disturbing(name: str) -> list[NodeProto]:
            kept, element_type = names.fresh(name), helper.np_dtype_to_tensor_dtype(dtypes[name])
            for new in (self.keep[name], self.added[name]):
                graph.input.append(helper.make_tensor_value_info(new, element_type, None))
            scaling = helper.make_node("Mul", [self.own[name], self.keep[name]], [kept])
            return [scaling, helper.make_node("Add", [kept, self.added[name]], [name])]

        nodes = []
        for value in [value for value in graph.input if value.name in dtypes]:
            nodes += disturbing(value.name)
            value.name = self.own[value.name]
        for node in graph.node:
            nodes += [node, *(new for name in node.output if name in dtypes for new in disturbing(name))]
            node.output[:] = [self.own.get(name, name) for name in node.output]
        set_nodes(graph, nodes)
        graph.ClearField("value_info")
        self.runner = _exposing(model, [*shown, *self.own.values()], weights, "the float model")

    def run(self, sample: Sample, names: Sequence[str], added: Arrays, replaces: bool = False) -> dict[str, Any]:
        feed = {self.own.get(name, name): value for name, value in sample.feed.items()}
        for name, dtype in self.dtypes.items():
            feed[self.keep[name]] = np.array(not (replaces and name in added), dtype)
            feed[self.added[name]] = np.asarray(added.get(name, 0), dtype)
        return self.runner.run(sample._replace(feed=feed), names)


class Trace:
    """`harm` holds the outputs' share of noise, by the tensor at which the error arises."""

    def __init__(
        self, original: ModelProto, quantized: ModelProto, samples: Samples, judge: Judge, weights: Weights
    ) -> None:
        conditions, self._samples = _usual_branches(original, samples, weights)
        self._original, self._quantized = copy_of(original), copy_of(quantized)
        self._judge, self._weights = judge, weights
        for model in (self._original, self._quantized):
            inline_branches(model.graph, conditions)
        self.graph = self._original.graph
        self.encodings = activation_encodings(self._quantized.graph)
        self.producers = {name: node for node in self.graph.node if node.input for name in node.output if name}
        made = {name for node in self._quantized.graph.node for name in node.output}
        given = [value.name for value in self.graph.input if value.name in self._samples[0].feed]
        self._shared = [name for name in (*given, *self.producers) if name in self.encodings or name in made]
        self._energies: dict[str, Any] = {}
        self._measured: dict[str, list[float]] = defaultdict(list)
        self.harm: dict[str, float] = {}

    def _may_be_rounded(self, name: str) -> bool:
        if name in self.encodings or name in self._judge.pairing.names:
            return True
        node = self.producers[name]
        return node.op_type == "Gather" or any(each.op_type in HEAVY for each in with_nested(node))

    def _quantized_values(self, runner: Runner, sample: Sample, names: Sequence[str]) -> Arrays:
        found, values = runner.run(sample), {}
        for name in names:
            if encoding := self.encodings.get(name):
                steps = found[encoding.holder].astype(np.float32) - encoding.zero_point.astype(np.float32)
                values[name] = np.asarray(steps * encoding.scale, encoding.scale.dtype)
            elif _is_float(found[name]):
                values[name] = found[name]
        return values

    def run(self, deadline: float, every_tensor: bool) -> None:
        """Measure until the deadline. `every_tensor` also follows the error through those that are never rounded."""
        names = [name for name in self._shared if every_tensor or self._may_be_rounded(name)]
        holders = [self.encodings[name].holder if name in self.encodings else name for name in names]
        runner = _exposing(self._quantized, holders, self._weights, "the quantized model")
        model = None
        for sample in progress(self._samples, "Tracing the error"):
            actual = self._quantized_values(runner, sample, names)
            if model is None:
                dtypes = {name: value.dtype for name, value in actual.items() if self._may_be_rounded(name)}
                model = _Disturbable(self._original, dtypes, list(actual), self._weights)
            start = time.monotonic()
            expected = model.run(sample, list(dict.fromkeys([*actual, *self._judge.pairing.names])), {})
            seconds = time.monotonic() - start
            actual = {n: v for n, v in actual.items() if _is_float(expected[n]) and v.shape == expected[n].shape}
            if every_tensor:
                for name, value in actual.items():
                    self._energies[name] = np.add(self._energies.get(name, 0), Pair(expected[name], value).energies)
            errors = self._local_errors(model, sample, expected, actual)
            outputs = {name: expected[name] for name in self._judge.pairing.names} | self._judge.part_maps(sample)
            del expected, actual
            self._measure_harm(model, sample, outputs, errors, deadline, seconds)
            if time.monotonic() + 4 * seconds > deadline:
                break

    def _local_errors(self, model: _Disturbable, sample: Sample, expected: Arrays, actual: Arrays) -> Arrays:
        given = {n: v for n, v in actual.items() if n in model.dtypes and v.size and np.isfinite(expected[n]).all()}
        if not given:
            return {}
        found, errors = model.run(sample, [model.own[name] for name in given], given, replaces=True), {}
        for name, value in given.items():
            own = found[model.own[name]]
            if own.shape == value.shape:
                own = np.where(np.isfinite(own), own, np.nan_to_num(value))  # An earlier error made it so.
                if _differ(own, value):
                    with np.errstate(all="ignore"):
                        errors[name] = np.nan_to_num(value - own)
        return errors

    def _measure_harm(
        self, model: _Disturbable, sample: Sample, outputs: Arrays, errors: Arrays, deadline: float, seconds: float
    ) -> None:
        def harm_of(names: Sequence[str]) -> float:
            disturbed = model.run(sample, self._judge.pairing.names, {name: errors[name] for name in names})
            return self._judge.noise(self._judge.pairs(sample, outputs, disturbed))

        names, is_first = list(errors), not self.harm
        if is_first:
            self.harm = dict.fromkeys(names, 0.0)
        if is_first and names and time.monotonic() + len(names) * seconds > deadline:
            # Harms add up, so stretches of the network tell where to look first.
            length = math.ceil(math.sqrt(len(names)))
            for start in reversed(range(0, len(names), length)):
                if time.monotonic() < deadline:
                    stretch = names[start : start + length]
                    self.harm.update(dict.fromkeys(stretch, harm_of(stretch) / len(stretch)))
        names.sort(key=lambda name: -self.harm.get(name, math.inf))
        for name in names:
            if time.monotonic() > deadline:
                break
            self._measured[name].append(harm_of([name]))
            self.harm[name] = fmean(self._measured[name])

    def tensors(self) -> list[TensorError]:
        """In the order of the network. A tensor that is not traced passes the error of its inputs on."""
        level = {name: decibels(*total) for name, total in self._energies.items()}
        clean = max((value for value in level.values() if value < MOST_DECIBELS), default=0)
        errors = [TensorError(n, "input", level[n], max(clean - level[n], 0)) for n in level if n not in self.producers]
        for name, node in self.producers.items():
            before = min([clean, *(level[source] for source in node.input if source in level)])
            if name in self._energies:
                errors.append(TensorError(name, node.op_type, level[name], max(before - level[name], 0)))
            level.setdefault(name, before)
        for error in errors:
            if error.name in self._measured:
                error.output_sqnr = decibels(1, self.harm[error.name])
        return errors
