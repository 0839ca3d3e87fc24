"""Cut both models' outputs down to what the user cares about: the positions that count, and each joined part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.runtime import outputs
from ortquant_fixes.runtime.output_error import Pair
from ortquant_fixes.runtime.running import Feed

_IGNORED = -1


def _text_input(feed: Feed, name: str) -> NDArray[Any] | None:
    """Where one model is an encoder and a decoder, the outputs follow the decoder's inputs."""
    wanted = f"decoder_{name}" if "decoder_input_ids" in feed else name
    found = (array for key, array in feed.items() if key.lower().partition(":")[0] == wanted)
    return next((array for array in found if array.ndim == 2), None)


def _visible(feed: Feed, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    """For an output with a row per token, which tokens the attention mask shows."""
    mask, tokens = _text_input(feed, "attention_mask"), _text_input(feed, "input_ids")
    if mask is None or len(shape) < 2:
        return None
    if tokens is not None and 0 < tokens.shape[1] < mask.shape[1]:  # The mask covers a cache too.
        mask = mask[:, -tokens.shape[1] :]
    is_plain = mask.shape == shape[:2] and np.isin(mask, (0, 1)).all()
    return mask.astype(bool) if is_plain else None


def _next_tokens(feed: Feed, shape: tuple[int, ...], visible: NDArray[np.bool_] | None) -> NDArray[Any] | None:
    tokens = _text_input(feed, "input_ids")
    if tokens is None or len(shape) != 3 or tokens.shape != shape[:2]:
        return None
    following = np.full(tokens.shape, _IGNORED, np.int64)
    following[:, :-1] = tokens[:, 1:] if visible is None else np.where(visible[:, 1:], tokens[:, 1:], _IGNORED)
    return following


def _labels(label: Any, expected: NDArray[Any]) -> NDArray[Any] | None:
    """Class indexes. Labels of any other kind are for the user's own metric."""
    is_flat_list = isinstance(label, (list, tuple)) and all(map(np.isscalar, label))
    if not (is_flat_list or np.isscalar(label) or isinstance(label, np.ndarray)):
        return None
    labels = np.asarray(label)
    if expected.dtype.kind == "f" and labels.size == expected.size > 1:  # One-hot.
        return np.asarray(labels.reshape(expected.shape).argmax(-1))
    return None if labels.dtype.kind == "f" and (labels % 1).any() else labels


def _of_visible(per_token: NDArray[Any] | None, visible: NDArray[np.bool_] | None) -> NDArray[Any] | None:
    if per_token is None or visible is None or per_token.size != visible.size:
        return per_token
    return np.asarray(per_token.reshape(visible.shape)[visible])


def _part(array: NDArray[Any], where: NDArray[np.bool_]) -> NDArray[Any]:
    """It keeps its rows, if they are equally long."""
    lengths = where.sum(-1)
    longest = lengths.max()
    return np.asarray(array[where].reshape(-1, longest if np.isin(lengths, (0, longest)).all() else lengths.sum()))


class Pairing:
    """`names` are the outputs to judge. `parts` holds, for each joined one, the tensors that it joins."""

    def __init__(self, graph: GraphProto, wanted: Sequence[str] | None) -> None:
        self.names, self.notes = outputs.choose_outputs(graph, wanted)
        self.parts = outputs.joined_parts(graph, self.names)
        self._numbers = outputs.part_numbers(self.parts)
        self.embeddings = outputs.embedding_outputs(graph)
        self._dims = {value.name: dims_of(value.type) for value in graph.output}
        self._one_number: dict[str, bool] = {}
        self.hid_padding = False

    def _hide_padding(self, name: str, feed: Feed, array: NDArray[Any]) -> tuple[NDArray[Any], Any]:
        """The array without what the mask hides, and which tokens are left, if rows were taken out."""
        visible, dims = _visible(feed, array.shape), self._dims[name]
        if visible is None or visible.all() or (array.ndim == 2 and dims and isinstance(dims[1], int)):
            return array, None
        self.hid_padding = True
        if array.ndim == 2 and array.dtype.kind == "f":  # A score per token, as for the start of an answer.
            return np.where(visible, array, -np.inf).astype(array.dtype), None
        return array[visible], visible

    def require_finite(self, feed: Feed, expected: Mapping[str, Any], source: str) -> None:
        """-inf among finite values is how models mask logits."""
        for name in self.names:
            if isinstance(value := expected[name], np.ndarray) and value.dtype.kind == "f":
                shown = self._hide_padding(name, feed, value)[0]
                if shown.size and not np.isfinite(shown.max()):
                    raise OrtQuantError(
                        f"{source} makes the float model's output {name!r} NaN or infinite, so nothing can be "
                        "measured against it. Check the data, or remove that sample."
                    )

    def pairs(
        self, feed: Feed, expected: Mapping[str, Any], actual: Mapping[str, Any], maps: Mapping[str, Any], label: Any
    ) -> Iterator[tuple[str, Pair | None]]:
        """By output or part. None stands for an output whose shape is not float's. `maps` holds the part maps."""
        for name in self.names:
            whole = expected[name]
            if not isinstance(whole, np.ndarray):
                continue
            if whole.shape != np.shape(actual[name]):
                yield name, None
                continue
            before, visible = self._hide_padding(name, feed, whole)
            after = self._hide_padding(name, feed, actual[name])[0]
            if not before.size:
                continue
            labels = _labels(label, whole)
            following = _next_tokens(feed, whole.shape, _visible(feed, whole.shape))
            labels, following = _of_visible(labels, visible), _of_visible(following, visible)
            is_float = whole.dtype.kind == "f"
            has_choice = whole.ndim > 0 and math.prod(before.shape[before.ndim > 1 :]) > 1
            has_classes = not is_float or (has_choice and name not in self.embeddings)
            yield name, Pair(before, after, has_classes, self._is_one_number(name, before), labels, following)
            if name in maps:
                numbers = maps[name] if visible is None else maps[name][visible]
                for part in self.parts[name]:
                    if (where := numbers == self._numbers[part]).any():
                        key, first, second = f"{name}[{part}]", _part(before, where), _part(after, where)
                        has_choice = has_classes and first.shape[1] > 1
                        yield key, Pair(first, second, has_choice, self._is_one_number(key, first))

    def _is_one_number(self, key: str, array: NDArray[Any]) -> bool:
        """The first sample decides, so that all are weighted alike."""
        return self._one_number.setdefault(key, array.size == 1)
