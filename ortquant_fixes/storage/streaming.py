"""Write a one-file model a weight at a time. Protobuf would hold all of them in memory, several times over."""

from __future__ import annotations

from itertools import groupby
from typing import Any, BinaryIO

from onnx import GraphProto, ModelProto, TensorProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.weights import Weights, byte_size, is_external, make_inline, outline


def _header(message: Any, field: str, length: int) -> bytes:
    """The tag and the length that protobuf writes before a field's bytes.

    The tag is the field's number and wire type 2, which fit one byte for our fields. The length is a varint: seven bits
    per byte, lowest first, with the top bit set on all bytes but the last.
    """
    encoded = bytearray([message.DESCRIPTOR.fields_by_name[field].number << 3 | 2])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _around(message: Any, field: str) -> tuple[bytes, bytes]:
    """A message's bytes before and after one field. Protobuf writes fields in the order of their numbers."""
    number = message.DESCRIPTOR.fields_by_name[field].number
    before, after = copy_of(message), copy_of(message)
    for other in message.DESCRIPTOR.fields:
        if other.number >= number:
            before.ClearField(other.name)
        if other.number <= number:
            after.ClearField(other.name)
    return before.SerializeToString(), after.SerializeToString()


def _is_streamed(source: TensorProto, outlined: TensorProto) -> bool:
    """Whether the data is missing from the copy that `outline` made, and so must be written separately."""
    return is_external(source) or source.HasField("raw_data") != outlined.HasField("raw_data")


def _pieces(source: TensorProto, outlined: TensorProto) -> list[Any]:
    """One initializer as the bytes before its data, the tensor that holds the data, and the bytes after it."""
    if is_external(outlined):
        make_inline(outlined)
    before, after = _around(outlined, "raw_data")
    size = byte_size(source)
    before += _header(TensorProto, "raw_data", size)
    return [_header(GraphProto, "initializer", len(before) + size + len(after)) + before, source, after]


class InlineModel:
    """The bytes of `model` with all weights inline, as pieces: bytes, or a tensor that stands for its data."""

    def __init__(self, model: ModelProto, weights: Weights) -> None:
        self.weights, light = weights, outline(model)
        pieces: list[Any] = []
        pairs = zip(model.graph.initializer, light.graph.initializer, strict=True)
        for is_streamed, run in groupby(pairs, lambda pair: _is_streamed(*pair)):
            if is_streamed:
                pieces += [piece for source, tensor in run for piece in _pieces(source, tensor)]
            else:
                pieces.append(GraphProto(initializer=[source for source, _ in run]).SerializeToString())
        light.graph.ClearField("initializer")
        nested = [tensor for tensor, _ in walk.tensors(light, nested_only=True) if is_external(tensor)]
        self.size = sum(map(byte_size, nested)) + _length(pieces) + light.ByteSize()
        self._light, self._nested, self._initializers = light, nested, pieces

    def write(self, file: BinaryIO) -> None:
        for tensor in self._nested:
            self.weights.bring_in(tensor)
        graph_start, graph_end = _around(self._light.graph, "initializer")
        model_start, model_end = _around(self._light, "graph")
        graph = [graph_start, *self._initializers, graph_end]
        for piece in (model_start, _header(self._light, "graph", _length(graph)), *graph, model_end):
            file.write(piece if isinstance(piece, bytes) else self._data(piece))

    def _data(self, tensor: Any) -> bytes:
        data = self.weights.read(tensor)
        if len(data) != byte_size(tensor):
            raise OrtQuantError(f"The data of {tensor.name!r} does not fit its shape and type. Export the model again.")
        return data


def _length(pieces: list[Any]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else byte_size(piece) for piece in pieces)
