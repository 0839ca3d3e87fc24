"""Make up inputs for a model from its graph alone, for the calls that are given no samples.

Outlier channels and saturation come from the weights, so any plausible input shows them. One kind of noise does not
show all: a speech encoder that is sound on white noise can be ruined on a signal that ends in silence. So there are
several kinds. They are seeded, and the float model itself tells which sizes it accepts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.graph.types import Dim, dims_of
from ortquant_fixes.samples.kept import CheckSample

NOISE, UNIT_RANGE, PADDED = KINDS = ("noise", "from 0 to 1", "ending in a constant")
_MOST_OF_A_KIND, _MOST_BYTES = 8, 2**25  # The bytes are those of one kind. A single larger input is not made.
_MOST_OUTPUT_BYTES = 2**28
_LONG_AXIS = 256  # A fixed axis this long is likely time, and may end in padding.
_FEW_SETTINGS = 4  # A float vector this short holds settings, such as a temperature.
_SAMPLE_RATE = 16000
# Beside tokens, a float input is the result of another model. Noise larger than the real one makes attention erratic.
_HIDDEN_SIZE = 0.25
_TO_INDEXES = {*dataflow.MOVERS, "Add", "Sub", "Clip", "Min", "Max", "Where", "Concat", "Pad", "Abs"}
Outputs = dict[str, Any]


@dataclass(frozen=True)
class _Sizes:
    """What the axes that a model leaves open become."""

    tokens: int
    side: int  # Of a picture.
    wave: int
    rows: int = 1  # Of a table. Every other input has a batch of one.
    past: int = 0  # The length of a cache.
    integers: int = 256  # Integers that index no known table stay below this.


# In the order in which they are tried. The later ones suit streaming models, and decoders that need a cache.
_SIZES = (
    _Sizes(32, 224, _SAMPLE_RATE, rows=16),
    _Sizes(32, 64, 512, integers=2),
    _Sizes(1, 48, 1280, past=8),
    _Sizes(128, 320, 128, integers=16),
)


class _Input(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    dims: list[Dim]
    table_rows: int | None  # Of the smallest table that it indexes.

    def is_named(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.name, re.IGNORECASE))

    @property
    def is_cache(self) -> bool:
        return self.dtype.kind == "f" and self.is_named("past|cache")

    @property
    def is_switch(self) -> bool:
        return self.dtype.kind == "b" and all(dim == 1 for dim in self.dims)


def _is_fixed(dim: Dim) -> bool:
    return isinstance(dim, int) and dim > 0


def _table_rows(nodes: list[NodeProto], stored: Mapping[str, TensorProto]) -> dict[str, int]:
    """Return, for each tensor that becomes the indexes of a lookup, the number of rows of the smallest such table."""
    found: dict[str, int] = {}
    for node in reversed(nodes):
        if walk.is_op(node, "Gather") and node.input[0] in stored:
            sources, rows = node.input[1:], stored[node.input[0]].dims[walk.attribute(node, "axis", 0)]
        elif node.op_type == "EmbedLayerNormalization" and node.input[2] in stored:
            sources, rows = node.input[:1], stored[node.input[2]].dims[0]
        elif node.op_type in _TO_INDEXES and node.output[0] in found:
            # The other inputs of a Reshape or a Slice are sizes.
            sources, rows = node.input[: 1 if node.op_type in dataflow.MOVERS else None], found[node.output[0]]
        else:
            continue
        found.update({name: min(rows, found.get(name, rows)) for name in sources})
    return found


def _inputs(graph: GraphProto) -> list[_Input] | None:
    """Return the inputs that must be fed, or None if one is not a tensor of numbers."""
    nodes, stored, found = list(walk.nodes(graph)), Pairs(graph).constants, []
    rows = _table_rows(nodes, stored)
    for value in (each for each in graph.input if each.name not in stored and not each.type.HasField("optional_type")):
        if value.type.tensor_type.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING, TensorProto.BFLOAT16):
            return None
        dtype, dims = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), dims_of(value.type)
        found.append(_Input(value.name, np.dtype(dtype), [None, None] if dims is None else dims, rows.get(value.name)))
    return found


def _picture(random: np.random.Generator, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return noise whose spectrum falls as 1/f, like a photo's, along the two longest axes."""
    axes = sorted(np.argsort(shape, kind="stable")[-2:].tolist())
    frequencies = [np.fft.fftfreq(size) if axis in axes else np.zeros(1) for axis, size in enumerate(shape)]
    radius = np.sqrt(sum(np.square(each) for each in np.meshgrid(*frequencies, indexing="ij", sparse=True)))
    spectrum = np.fft.fft2(random.standard_normal(shape), axes=axes) / np.maximum(radius, 1 / max(shape))
    values = np.fft.ifft2(spectrum, axes=axes).real
    return np.asarray(values / (values.std() or 1))


class _Maker:
    def __init__(self, inputs: list[_Input]) -> None:
        self.inputs, self.random = inputs, np.random.default_rng(0)
        ids = [each for each in inputs if each.table_rows and not each.is_named("mask|type|segment|pos")]
        decoded = next((each for each in ids if each.is_named("decoder")), ids[0] if ids else None)
        self.takes_tokens = any(each.table_rows for each in inputs)
        self.has_cache = any(each.is_cache for each in inputs)
        # The name of the axis that shrinks to one token in a decoder's later steps.
        self.step_axis = decoded.dims[-1] if decoded and decoded.dims and self.has_cache else None
        self.plain_axes = {dim for each in inputs if not (each.is_cache or each.is_named("mask")) for dim in each.dims}

    def _size(self, each: _Input, axis: int, sizes: _Sizes, step: int | None) -> int:
        dim, rank, is_signal = each.dims[axis], len(each.dims), each.dtype.kind == "f" and not each.table_rows
        name = dim.lower() if isinstance(dim, str) else ""
        others = [other for place, other in enumerate(each.dims) if place not in (0, axis) and other != 1]
        if "batch" in name or (axis == 0 and rank > 1 and not re.search("seq|len|time", name)):
            is_table = rank == 2 and _is_fixed(each.dims[1]) and len(self.inputs) == 1
            return sizes.rows if is_table else 1
        if dim == self.step_axis and step:
            return step
        if dim not in self.plain_axes and "encoder" not in name:
            if each.is_cache:
                return sizes.past
            if self.has_cache:  # A mask that covers the cache too.
                return sizes.past + (step or sizes.tokens)
        if not is_signal or each.is_cache or each.is_named("mask"):
            return sizes.tokens
        if rank >= 4:
            return sizes.side if axis > 1 or _is_fixed(each.dims[-1]) else 3
        return sizes.tokens if others or ("seq" in name and rank > 2) else sizes.wave

    def shapes(self, sizes: _Sizes, step: int | None = None) -> dict[str, tuple[int, ...]]:
        """Return each input's shape. `step` is the number of tokens in a decoder's later step."""
        named: dict[Dim, int] = {}

        def size(each: _Input, axis: int, dim: Dim) -> int:
            found = dim if isinstance(dim, int) and dim > 0 else self._size(each, axis, sizes, step)
            return named.setdefault(dim, found) if isinstance(dim, str) and dim not in ("", "?") else found

        return {each.name: tuple(size(each, *pair) for pair in enumerate(each.dims)) for each in self.inputs}

    def _floats(self, shape: tuple[int, ...], kind: str) -> NDArray[Any]:
        if kind == UNIT_RANGE and len(shape) < 4:
            return self.random.random(shape)
        values = _picture(self.random, shape) if len(shape) >= 4 else self.random.standard_normal(shape)
        return np.clip(0.5 + values / 4, 0, 1) if kind == UNIT_RANGE else values

    def _values(self, each: _Input, shape: tuple[int, ...], sizes: _Sizes, kind: str, longest: int) -> NDArray[Any]:
        if each.is_named("mask") or (each.dtype.kind == "b" and not each.is_switch):
            return np.full(shape, not each.is_named("pad"))
        if each.dtype.kind == "f" and not each.table_rows and len(shape) < 2 and math.prod(shape) <= _FEW_SETTINGS:
            return self.random.uniform(0.7, 1, shape)
        if each.dtype.kind == "f" and not each.table_rows and (each.is_cache or (self.takes_tokens and len(shape) < 4)):
            values: NDArray[Any] = self.random.standard_normal(shape) * _HIDDEN_SIZE
        elif each.dtype.kind == "f" and not each.table_rows:
            values = self._floats(shape, kind)
        elif each.is_named("position|^pos"):
            return np.broadcast_to(np.arange(shape[-1] if shape else 1).reshape(shape[-1:]) + sizes.past, shape)
        elif each.is_named("type|segment") and each.dtype.kind != "f":
            return np.zeros(shape)
        elif not each.table_rows and math.prod(shape) <= _FEW_SETTINGS:
            return np.full(
                shape, _SAMPLE_RATE if each.is_named("^sr$|rate") else longest if each.is_named("len") else 1
            )
        else:
            values = self.random.integers(each.table_rows or sizes.integers, size=shape)
        if kind == PADDED and (axis := self.time_axis(each, shape)) is not None:
            along_time = np.moveaxis(values, axis, 0)
            start = int(len(along_time) * self.random.uniform(0.2, 0.5))
            along_time[start:] = -0.5 if len(shape) > 2 and values.dtype.kind == "f" else 0
        return values

    def time_axis(self, each: _Input, shape: tuple[int, ...]) -> int | None:
        is_signal = each.dtype.kind == "f" and not each.table_rows and not each.is_cache
        return int(np.argmax(shape)) if is_signal and 0 < len(shape) < 4 and max(shape) >= _LONG_AXIS else None

    def kinds(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[str, ...]:
        """Return the kinds that differ for this model."""
        if self.takes_tokens or all(each.dtype.kind != "f" for each in self.inputs):
            return (NOISE,)
        return KINDS if any(self.time_axis(each, shapes[each.name]) for each in self.inputs) else KINDS[:2]

    def feed(self, sizes: _Sizes, kind: str, switch: bool, step: int | None = None) -> dict[str, NDArray[Any]]:
        shapes, feed = self.shapes(sizes, step), {}
        open_sizes = (
            n for e in self.inputs for n, dim in zip(shapes[e.name], e.dims, strict=True) if not _is_fixed(dim)
        )
        longest = max(open_sizes, default=1)
        for each in self.inputs:
            if each.is_switch:
                values = np.full(shapes[each.name], bool(step or sizes.past) if each.is_named("cache|past") else switch)
            else:
                values = self._values(each, shapes[each.name], sizes, kind, longest)
            feed[each.name] = np.array(values, each.dtype, order="C")
        return feed

    def later_step(
        self, first: Mapping[str, Any], state: Mapping[str, Any], sizes: _Sizes, kind: str, switch: bool
    ) -> dict[str, Any]:
        """Return the feed that follows `first`, with the state that the float model has left."""
        feed = self.feed(replace(sizes, past=sizes.past + sizes.tokens), kind, switch, step=1)
        if self.has_cache:  # An encoder's result stays the same from step to step.
            unchanged = (e.name for e in self.inputs if not e.is_switch and first[e.name].shape == feed[e.name].shape)
            feed.update({name: first[name] for name in unchanged})
        return {**feed, **state}


def made_up_samples(
    graph: GraphProto, state_inputs: Mapping[str, str], run: Callable[[Mapping[str, Any]], Outputs | None]
) -> Iterator[CheckSample]:
    """Yield samples of several kinds. There are none if the model accepts no size that is tried.

    `run` returns the float model's outputs, or None where it fails. `state_inputs` names, for each output that an
    application feeds back, the input that takes it. Such a model also gets later steps, from its own state.
    """
    if not (inputs := _inputs(graph)):
        return
    maker, fed_back = _Maker(inputs), set(state_inputs.values())
    switches = (False, True) if any(each.is_switch and not each.is_named("cache|past") for each in inputs) else (False,)

    def first_step(sizes: _Sizes, kind: str, switch: bool) -> dict[str, Any]:
        feed = maker.feed(sizes, kind, switch)
        return {name: value * 0 if name in fed_back and not sizes.past else value for name, value in feed.items()}

    for sizes in _SIZES:
        shapes, is_accepted, held = maker.shapes(sizes), False, 0
        size = sum(math.prod(shapes[each.name]) * each.dtype.itemsize for each in inputs)
        for kind, switch in product(maker.kinds(shapes), switches) if size <= _MOST_BYTES else ():
            for number in range(min(_MOST_OF_A_KIND, max(_MOST_BYTES // max(size, 1), 2))):
                feed = first_step(sizes, kind, switch)
                outputs = run(feed) if state_inputs or not number else {}
                if outputs is None:
                    break
                is_accepted = True
                held += sum(getattr(value, "nbytes", 0) for value in outputs.values())
                if number > 1 and held > _MOST_OUTPUT_BYTES:
                    break
                yield CheckSample(feed, (kind, switch, "first step"), outputs)
                if state_inputs:
                    state = {taker: outputs[name] for name, taker in state_inputs.items()}
                    yield CheckSample(maker.later_step(feed, state, sizes, kind, switch), (kind, switch, "later step"))
        if is_accepted:
            return
