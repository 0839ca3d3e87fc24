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
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from ortquant_fixes.accuracy.error import MOST_DECIBELS, Pair, decibels
from ortquant_fixes.accuracy.reference import Reference
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.branches import inline_branches
from ortquant_fixes.graph.dataflow import OVERRIDABLE_IR_VERSION
from ortquant_fixes.graph.edit import copy_of, set_nodes
from ortquant_fixes.graph.exposing import expose
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.qdq import HEAVY, activation_encodings
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.runtime.server import Settings
from ortquant_fixes.runtime.sessions import Feed, Runner

_TRACED_FEEDS, FEEDS_TO_CHOOSE_FROM = 4, 8
# These hand their input's scale on, or are merged into their producer: a tensor's fate is shared across them.
_TRANSPARENT = {"Relu", "Clip", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "MaxPool", "Slice", "Split"}
_FLOAT_ROUNDING = 1e-5
Arrays = dict[str, NDArray[Any]]


@dataclass
class TensorError:
    name: str
    op_type: str
    sqnr: float
    lost: float  # Decibels below the worst of its inputs.
    output_sqnr: float | None = None  # Of the outputs, with only the error that arises here.


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _differ(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether two arrays differ by more than float rounding, relative to the median, which no mask moves."""
    usual = np.median(np.abs(first.ravel()[:: first.size // 1000 + 1]))
    return not np.allclose(first, second, _FLOAT_ROUNDING, _FLOAT_ROUNDING * usual)


def _exposing(model: ModelProto, names: Iterable[str], weights: Weights, label: str) -> Runner:
    model = copy_of(model)
    expose(model.graph, names)
    for node in model.graph.node:  # Those of inlined branches may clash.
        node.name = ""
    return Runner(weights.stage(model), label, Settings(sessions.NONE))


def _usual_branches(model: ModelProto, feeds: Sequence[Feed], weights: Weights) -> tuple[dict[str, bool], list[Feed]]:
    """Return the most common conditions of the If nodes that hold layers, and some feeds that give them."""
    branching = (node for node in model.graph.node if walk.is_op(node, "If"))
    names = [node.input[0] for node in branching if any(each.op_type in HEAVY for each in with_nested(node))]
    if not names:
        count = min(_TRACED_FEEDS, len(feeds))
        return {}, [feeds[place * len(feeds) // count] for place in range(count)]
    runner = None if feeds[0].keys() >= set(names) else _exposing(model, names, weights, "the float model")
    found = [runner.run(feed, names) if runner else feed for feed in feeds]
    taken = [tuple(bool(np.all(values[name])) for name in names) for values in found]
    usual = Counter(taken).most_common(1)[0][0]
    chosen = [feed for feed, each in zip(feeds, taken, strict=True) if each == usual]
    return dict(zip(names, usual, strict=True)), chosen[:_TRACED_FEEDS]


def with_nested(node: NodeProto) -> list[NodeProto]:
    return [node, *(inner for graph in walk.subgraphs(node) for inner in walk.nodes(graph))]


@dataclass(eq=False)
class ScaleGroup:
    """Tensors that share a scale, and the nodes that write or read them. They stay float only if all of these do."""

    tensors: set[str]
    nodes: list[NodeProto]


def scale_groups(graph: GraphProto, tensors: Iterable[str]) -> dict[str, ScaleGroup]:
    """Return, for each of these tensors, the group with which it shares a scale."""
    touching, groups = defaultdict(list), dict[str, ScaleGroup]()
    for side in ("output", "input"):  # A tensor's producer comes first.
        for node in graph.node:
            for name in filter(None, getattr(node, side)):
                touching[name].append(node)
    for tensor in tensors:
        group, pending = ScaleGroup(set(), []), [tensor]
        while pending:
            if (name := pending.pop()) not in groups:
                groups[name] = group
                group.tensors.add(name)
                group.nodes += touching[name]
                passing = (node for node in touching[name] if node.op_type in _TRANSPARENT)
                pending += [each for node in passing for each in (node.input[0], *node.output)]
    return groups


class _Disturbable:
    """The float model, with each of some tensors computed as `own * keep + added`."""

    def __init__(self, model: ModelProto, dtypes: Mapping[str, Any], shown: Sequence[str], weights: Weights) -> None:
        model, self.dtypes = copy_of(model), dtypes
        graph, names = model.graph, Names.of_values(model.graph)
        self.own, self.keep, self.added = ({name: names.fresh(name) for name in dtypes} for _ in range(3))

        def disturbing(name: str) -> list[NodeProto]:
            kept, element_type = names.fresh(name), helper.np_dtype_to_tensor_dtype(dtypes[name])
            # With defaults, a run feeds only what it changes. onnxruntime checks required inputs in quadratic time.
            for new, default in ((self.keep[name], 1), (self.added[name], 0)):
                graph.initializer.append(numpy_helper.from_array(np.array(default, dtypes[name]), new))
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
        model.ir_version = max(model.ir_version, OVERRIDABLE_IR_VERSION)
        self.runner = _exposing(model, [*shown, *self.own.values()], weights, "the float model")

    def run(self, feed: Feed, names: Sequence[str], added: Arrays, replaces: bool = False) -> dict[str, Any]:
        feed = {self.own.get(name, name): value for name, value in feed.items()}
        for name, value in added.items():
            feed[self.keep[name]] = np.array(not replaces, self.dtypes[name])
            feed[self.added[name]] = np.asarray(value, self.dtypes[name])
        return self.runner.run(feed, names)


class Trace:
    """`harm` holds the outputs' share of noise, by the tensor at which the error arises."""

    def __init__(
        self, original: ModelProto, quantized: ModelProto, feeds: Sequence[Feed], reference: Reference, weights: Weights
    ) -> None:
        conditions, self._feeds = _usual_branches(original, feeds, weights)
        self._original, self._quantized = copy_of(original), copy_of(quantized)
        self._reference, self._weights = reference, weights
        self._outputs = dict.fromkeys(reference.names)
        for model in (self._original, self._quantized):
            inline_branches(model.graph, conditions)
        self.graph = self._original.graph
        self.encodings = activation_encodings(self._quantized.graph)
        self.producers = {name: node for node in self.graph.node if node.input for name in node.output if name}
        made = {name for node in self._quantized.graph.node for name in node.output}
        given = [value.name for value in self.graph.input if value.name in self._feeds[0]]
        self._shared = [name for name in (*given, *self.producers) if name in self.encodings or name in made]
        self._energies: dict[str, Any] = {}
        self._measured: dict[str, list[float]] = defaultdict(list)
        self.harm: dict[str, float] = {}

    def _may_be_rounded(self, name: str) -> bool:
        if name in self.encodings or name in self._outputs:
            return True
        node = self.producers[name]
        return node.op_type == "Gather" or any(each.op_type in HEAVY for each in with_nested(node))

    def _quantized_values(self, runner: Runner, feed: Feed, names: Sequence[str]) -> Arrays:
        found, values = runner.run(feed), {}
        for name in names:
            if encoding := self.encodings.get(name):
                steps = found[encoding.holder].astype(np.float32) - encoding.zero_point.astype(np.float32)
                values[name] = np.asarray(steps * encoding.scale, encoding.scale.dtype)
            elif _is_float(found[name]):
                values[name] = found[name]
        return values

    def run(self, deadline: float, every_tensor: bool = False) -> None:
        """Measure until the deadline. `every_tensor` also follows the error through those that are never rounded."""
        names = [name for name in self._shared if every_tensor or self._may_be_rounded(name)]
        holders = [self.encodings[name].holder if name in self.encodings else name for name in names]
        runner = _exposing(self._quantized, holders, self._weights, "the quantized model")
        model = None
        for feed in progress(self._feeds, "Tracing the error"):
            actual = self._quantized_values(runner, feed, names)
            if model is None:
                dtypes = {name: value.dtype for name, value in actual.items() if self._may_be_rounded(name)}
                model = _Disturbable(self._original, dtypes, list(actual), self._weights)
            start = time.monotonic()
            expected = model.run(feed, list(dict.fromkeys([*actual, *self._outputs])), {})
            seconds = time.monotonic() - start
            actual = {n: v for n, v in actual.items() if _is_float(expected[n]) and v.shape == expected[n].shape}
            if every_tensor:
                for name, value in actual.items():
                    self._energies[name] = np.add(self._energies.get(name, 0), Pair(expected[name], value).energies)
            errors = self._local_errors(model, feed, expected, actual)
            outputs = {name: expected[name] for name in self._outputs}
            outputs |= self._reference.run(feed, ()) if self._reference.maps else {}
            del expected, actual
            self._measure_harm(model, feed, outputs, errors, deadline, seconds)
            if time.monotonic() + 4 * seconds > deadline:
                break

    def _local_errors(self, model: _Disturbable, feed: Feed, expected: Arrays, actual: Arrays) -> Arrays:
        given = {n: v for n, v in actual.items() if n in model.dtypes and v.size and np.isfinite(expected[n]).all()}
        if not given:
            return {}
        found, errors = model.run(feed, [model.own[name] for name in given], given, replaces=True), {}
        for name, value in given.items():
            own = found[model.own[name]]
            if own.shape == value.shape:
                own = np.where(np.isfinite(own), own, np.nan_to_num(value))  # An earlier error made it so.
                if _differ(own, value):
                    with np.errstate(all="ignore"):
                        errors[name] = np.nan_to_num(value - own)
        return errors

    def _measure_harm(
        self, model: _Disturbable, feed: Feed, outputs: Arrays, errors: Arrays, deadline: float, seconds: float
    ) -> None:
        def harm_of(names: Sequence[str]) -> float:
            disturbed = model.run(feed, list(self._outputs), {name: errors[name] for name in names})
            state = self._reference.pairing.state_pairs(outputs, disturbed)
            return self._reference.noise(self._reference.pairs(feed, outputs, disturbed), state)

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
        """Return each traced tensor's error, in the network's order. Other tensors pass their inputs' error on."""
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
