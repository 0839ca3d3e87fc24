"""Cut both models' outputs down to what the user cares about: the positions that count, and each joined part."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto

from ortquant_fixes.accuracy import outputs
from ortquant_fixes.accuracy.error import Pair
from ortquant_fixes.accuracy.outputs import Channels, class_axis, output_channels
from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.runtime.sessions import Feed

_IGNORED = -1


@dataclass(frozen=True)
class DecoderPair(Pair):
    """A pair with a row for each token, of which generation reads only each sequence's last."""

    is_last: NDArray[np.bool_] | None = None  # One for each token that the attention mask shows.


def _text_input(feed: Feed, name: str) -> NDArray[Any] | None:
    """Return the named input of a text model. A model with an encoder and a decoder gives the decoder's."""
    wanted = f"decoder_{name}" if "decoder_input_ids" in feed else name
    found = (array for key, array in feed.items() if key.lower().partition(":")[0] == wanted)
    return next((array for array in found if array.ndim == 2), None)


def _visible(feed: Feed, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    """Return which tokens the attention mask shows, or None unless the output has a row for each token."""
    mask, tokens = _text_input(feed, "attention_mask"), _text_input(feed, "input_ids")
    if mask is None or len(shape) < 2:
        return None
    if tokens is not None and 0 < tokens.shape[1] < mask.shape[1]:  # The mask covers a cache too.
        mask = mask[:, -tokens.shape[1] :]
    is_plain = mask.shape == shape[:2] and np.isin(mask, (0, 1)).all()
    return mask.astype(bool) if is_plain else None


def _last_tokens(feed: Feed, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    """Mark the last visible token of each sequence. Return None unless the output has a row for each input token."""
    inputs = (
        array
        for name, array in feed.items()
        if isinstance(array, np.ndarray) and "mask" not in name.lower()
        if (array.ndim == 2 and array.dtype.kind in "iu") or "embed" in name.lower()
    )
    if len(shape) < 2 or not any(array.shape[:2] == shape[:2] for array in inputs):
        return None
    visible = np.ones(shape[:2], bool) if (mask := _visible(feed, shape)) is None else mask
    return np.asarray(visible & (visible.cumsum(1) == visible.sum(1, keepdims=True)))


def _next_tokens(feed: Feed, shape: tuple[int, ...], visible: NDArray[np.bool_] | None) -> NDArray[Any] | None:
    tokens = _text_input(feed, "input_ids")
    if tokens is None or len(shape) != 3 or tokens.shape != shape[:2]:
        return None
    following = np.full(tokens.shape, _IGNORED, np.int64)
    following[:, :-1] = tokens[:, 1:] if visible is None else np.where(visible[:, 1:], tokens[:, 1:], _IGNORED)
    return following


def _labels(label: Any, shape: tuple[int, ...], axis: int | None) -> NDArray[Any] | None:
    """Return the label as class indexes, or None if it is of another kind, which only the user's metric reads."""
    is_flat_list = isinstance(label, (list, tuple)) and all(map(np.isscalar, label))
    if not (is_flat_list or np.isscalar(label) or isinstance(label, np.ndarray)):
        return None
    labels = np.asarray(label)
    if axis is not None and labels.size == np.prod(shape):  # One-hot.
        return np.asarray(labels.reshape(shape).argmax(axis))
    return None if labels.dtype.kind == "f" and (labels % 1).any() else labels


def as_array(value: Any) -> NDArray[Any]:
    """Return any output as an array. A sequence gives its rows in order, a map its values, and None no values."""
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)])
    if not isinstance(value, list):
        return np.empty(0) if value is None else np.asarray(value)
    items = [as_array(item) for item in value] or [np.empty(0)]
    widths = {item.shape[-1] if item.size and item.ndim else 0 for item in items}
    shape = (-1,) if len(widths) > 1 or 0 in widths else (-1, *widths)
    return np.concatenate([item.reshape(shape) for item in items])


def _shape(value: Any) -> object:
    return [_shape(item) for item in value] if isinstance(value, list) else as_array(value).shape


def _alike(array: NDArray[Any], other: Any) -> bool:
    return isinstance(other, np.ndarray) and (array.shape, array.dtype) == (other.shape, other.dtype)


def batch_sizes(feed: Feed) -> set[int]:
    return {len(array) for array in feed.values() if np.ndim(array) > 1}


def _rows(sizes: NDArray[Any] | None, where: NDArray[np.bool_] | None = None) -> NDArray[Any] | None:
    """Return the sizes of a batch's rows, or of what `where` takes from each. Empty rows are dropped."""
    if sizes is not None and where is not None:
        sizes = np.add.reduceat(where.ravel(), np.cumsum(sizes) - sizes, dtype=np.int64)
    return None if sizes is None else sizes[sizes > 0]


def _renewed(expected: NDArray[Any], actual: NDArray[Any]) -> Pair:
    """Pair only the slices of a state that differ, as the unchanged past in a cache would hide its new entries."""
    differs = expected != actual
    if differs.ndim and differs.any():
        axes = range(differs.ndim)
        kept = np.ix_(*(differs.any(tuple(other for other in axes if other != axis)) for axis in axes))
        expected, actual = expected[kept], actual[kept]
    return Pair(expected, actual, has_classes=expected.dtype.kind != "f")


def _of_visible(per_token: NDArray[Any] | None, visible: NDArray[np.bool_] | None) -> NDArray[Any] | None:
    if per_token is None or visible is None or per_token.size != visible.size:
        return per_token
    return np.asarray(per_token.reshape(visible.shape)[visible])


def _part(array: NDArray[Any], where: NDArray[np.bool_]) -> NDArray[Any]:
    """Return the chosen values, in rows if each row has equally many."""
    lengths = where.sum(-1)
    longest = lengths.max()
    return np.asarray(array[where].reshape(-1, longest if np.isin(lengths, (0, longest)).all() else lengths.sum()))


def _of_decoder(pair: Pair, is_last: NDArray[np.bool_] | None) -> Pair:
    if is_last is None:
        return pair
    return DecoderPair(**{each.name: getattr(pair, each.name) for each in fields(pair)}, is_last=is_last.ravel())


class Pairing:
    """`names` are the outputs to judge, and `state` those that are fed back as input.

    `parts` holds, for each joined output, the tensors that it joins.
    """

    def __init__(self, graph: GraphProto, wanted: Sequence[str] | None) -> None:
        self.names, self.state = outputs.choose_outputs(graph, wanted)
        self.state_inputs = outputs.state_inputs(graph, self.state)
        self.channels = output_channels(graph)
        self.thresholds: dict[str, float] = {}  # For outputs and parts whose numbers may each be a yes or a no.
        self.parts = outputs.joined_parts(graph, self.names)
        self._numbers = outputs.part_numbers(self.parts)
        self.embeddings = outputs.embedding_outputs(graph)
        self._dims = {value.name: dims_of(value.type) for value in graph.output}
        self._one_number: dict[str, bool] = {}
        self.hid_padding = False
        self.has_cache = any(map(outputs.CACHE_NAMES.match, self.state))
        # Whether only each sequence's last token is an answer, as in a decoder that is run step by step.
        self.reads_last_token = bool(outputs.state_outputs(graph) if wanted else self.state)

    def _hide_padding(self, name: str, feed: Feed, array: NDArray[Any]) -> tuple[NDArray[Any], Any]:
        """Return the array without its padding, and which tokens are left, if rows were taken out."""
        visible, dims = _visible(feed, array.shape), self._dims[name]
        if visible is None or visible.all() or (array.ndim == 2 and dims and isinstance(dims[1], int)):
            return array, None
        self.hid_padding = True
        if array.ndim == 2 and array.dtype.kind == "f":  # A score per token, as for the start of an answer.
            return np.where(visible, array, -np.inf).astype(array.dtype), None
        return array[visible], visible

    def require_finite(self, feed: Feed, expected: Mapping[str, Any], source: str) -> None:
        """Raise an error if a float output is NaN or infinite. Logits that are masked with -inf are allowed."""
        for name in self.names:
            if (value := as_array(expected[name])).dtype.kind == "f":
                shown = self._hide_padding(name, feed, value)[0]
                if shown.size and not np.isfinite(shown.max()):
                    raise OrtQuantError(
                        f"{source} makes the float model's output {name!r} NaN or infinite, so nothing can be "
                        "measured against it. Check the data, or remove that sample."
                    )

    def pairs(
        self, feed: Feed, expected: Mapping[str, Any], actual: Mapping[str, Any], maps: Mapping[str, Any], label: Any
    ) -> Iterator[tuple[str, Pair | None]]:
        """Yield a pair for each output and part, or None for one whose shape differs. `maps` holds the part maps."""
        for name in self.names:
            if _shape(expected[name]) != _shape(actual[name]):
                yield name, None
            elif (whole := as_array(expected[name])).size:
                yield from self._pairs_of(name, feed, whole, as_array(actual[name]), maps.get(name), label)

    def state_pairs(self, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> dict[str, Pair]:
        sides = {name: (as_array(expected[name]), as_array(actual[name])) for name in self.state}
        return {name: _renewed(a, b) for name, (a, b) in sides.items() if a.size and a.shape == b.shape}

    def fed_back(self, feed: Feed, results: Mapping[str, Any]) -> Feed | None:
        """Return the feed with the state that it led to, or None for a growing state, as other inputs must grow too."""
        state = {taker: results[name] for name, taker in self.state_inputs.items()}
        fits = all(isinstance(new, np.ndarray) and _alike(new, feed.get(name)) for name, new in state.items())
        return {**feed, **state} if state and fits else None

    def keys_of(self, names: Iterable[str]) -> set[str]:
        """Return the keys under which `pairs` yields these outputs and their parts."""
        return {key for name in names for key in (name, *(f"{name}[{part}]" for part in self.parts.get(name, ())))}

    def class_axis(self, name: str, feed: Feed, array: NDArray[Any]) -> int | None:
        """Return the axis that holds this output's classes, or None where each position has only one number."""
        channels = self.channels[name]
        is_one_a_row = array.ndim == 1 and channels.axis is None and len(array) in batch_sizes(feed)
        if array.dtype.kind != "f" or is_one_a_row or (channels.size == 1 and name in self.thresholds):
            return None
        return class_axis(array.shape, channels)

    def set_class_axis(self, axis: int) -> None:
        self.channels = dict.fromkeys(self.channels, Channels(axis))

    def _pairs_of(
        self, name: str, feed: Feed, whole: NDArray[Any], other: NDArray[Any], numbers: Any, label: Any
    ) -> Iterator[tuple[str, Pair]]:
        axis = self.class_axis(name, feed, whole)
        labels = _labels(label, whole.shape, axis)
        sizes = np.full(len(whole), whole.size // len(whole)) if whole.ndim and axis != 0 else None
        if sizes is not None and (len(sizes) == 1 or len(sizes) not in batch_sizes(feed)):
            sizes = None
        if axis is not None:
            whole, other = np.moveaxis(whole, axis, -1), np.moveaxis(other, axis, -1)
            numbers = None if numbers is None else np.moveaxis(numbers, axis, -1)
        before, visible = self._hide_padding(name, feed, whole)
        after = self._hide_padding(name, feed, other)[0]
        if not before.size:
            return
        if sizes is not None and visible is not None:
            sizes = _rows(visible.sum(1) * (whole.size // visible.size))
        following = _next_tokens(feed, whole.shape, _visible(feed, whole.shape))
        labels, following = _of_visible(labels, visible), _of_visible(following, visible)
        pair = self._pair(name, before, after, axis is not None, sizes, name in self.embeddings)
        is_per_token = self.reads_last_token and whole.ndim > 1 + (axis is not None)
        is_last = _of_visible(_last_tokens(feed, whole.shape), visible) if is_per_token else None
        yield name, _of_decoder(replace(pair, labels=labels, next_tokens=following), is_last)
        if numbers is not None:
            numbers = numbers if visible is None else numbers[visible]
            for part in self.parts[name]:
                if (where := numbers == self._numbers[part]).any():
                    key, first, second = f"{name}[{part}]", _part(before, where), _part(after, where)
                    has_choice = axis is not None and first.shape[1] > 1
                    pair = self._pair(key, first, second, has_choice, _rows(sizes, where), name in self.embeddings)
                    yield key, _of_decoder(pair, is_last)

    def _pair(
        self, key: str, first: NDArray[Any], second: NDArray[Any], has_choice: bool, sizes: Any, is_embedding: bool
    ) -> Pair:
        threshold = None if has_choice else self.thresholds.get(key)
        has_classes = first.dtype.kind != "f" or ((has_choice or threshold is not None) and not is_embedding)
        # The first sample decides, so that all are weighted alike.
        is_one_number = self._one_number.setdefault(key, first.size == (1 if sizes is None else len(sizes)))
        return Pair(first, second, has_classes, is_one_number, row_sizes=sizes, threshold=threshold)
