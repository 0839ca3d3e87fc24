"""Find the forms of operators that Qualcomm's HTP refuses or miscomputes, as seen on its emulator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, shape_inference

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.graph.weights import to_array

_MIDDLES: dict[int, int] = {TensorProto.UINT4: 8, TensorProto.UINT8: 128, TensorProto.UINT16: 32768}
_SIXTEEN_BITS = (TensorProto.INT16, TensorProto.UINT16)
# How the HTP rounds in a nearest-neighbour Resize for each coordinate mode, whatever `nearest_mode` says.
_HTP_ROUNDING = {
    "half_pixel": "round_prefer_ceil",
    "pytorch_half_pixel": "round_prefer_floor",
    "align_corners": "round_prefer_ceil",
    "asymmetric": "floor",
}
_RESIZES_ON_THE_CPU = (("asymmetric", "round_prefer_floor"), ("asymmetric", "ceil"))


def _text(node: NodeProto, name: str, default: str) -> str:
    return str(walk.attribute(node, name, default.encode()).decode())


def _with_sizes(model: ModelProto, nodes: list[NodeProto]) -> Iterator[tuple[NodeProto, list[tuple[int, int] | None]]]:
    """Yield each node with the size of each axis in its input and its output, or None for what is not known."""
    if not nodes:
        return
    try:
        graph = shape_inference.infer_shapes(model).graph
    except shape_inference.InferenceError:
        graph = model.graph
    dims = {name: dims_of(info.type) for scope in walk.graphs(graph) for name, info in walk.value_infos(scope).items()}
    for node in nodes:
        before, after = dims.get(node.input[0]), dims.get(node.output[0])
        sizes = zip(before, after, strict=False) if before and after else [(None, None)]
        yield node, [(a, b) if isinstance(a, int) and isinstance(b, int) and min(a, b) > 0 else None for a, b in sizes]


def has_one_input(node: NodeProto) -> bool:
    return walk.is_op(node, "Max", "Min", "Sum", "Mean") and len(node.input) == 1


def does_not_compile(node: NodeProto) -> bool:
    takes_last = walk.is_op(node, "ArgMax", "ArgMin") and walk.attribute(node, "select_last_index", 0)
    return bool(takes_last) or walk.is_op(node, "Selu")


def asymmetric_channels(model: ModelProto) -> Iterator[str]:
    """Yield the weights with a scale per channel whose zero points are not all in the middle of their type."""
    pairs = Pairs(model.graph)
    for name, node in pairs.dequantizers.items():
        scale, zero_point = pairs.scale(name), pairs.zero_point(name)
        if scale is None or zero_point is None or scale.size == 1 or walk.attribute(node, "block_size", 0):
            continue
        if (to_array(zero_point).astype(int) != _MIDDLES.get(zero_point.data_type, 0)).any():
            yield repr(pairs.source(name))


def _pad_constant(node: NodeProto, pairs: Pairs) -> float | None:
    """Return the value that a node pads with. Return None if it is not known, or the node is no constant Pad."""
    if not walk.is_op(node, "Pad") or _text(node, "mode", "constant") != "constant":
        return None
    if not (name := walk.operand(node, 2)):
        return float(walk.attribute(node, "value", 0))
    if (tensor := pairs.constants.get(name, pairs.weight(name))) is None:
        return None
    value, scale, zero_point = to_array(tensor), pairs.scale(name), pairs.zero_point(name)
    if value.dtype.kind != "f" and scale is not None:
        value = (value.astype(float) - (0 if zero_point is None else to_array(zero_point))) * scale
    return float(value.flat[0]) if value.size else None


def pads_out_of_range(model: ModelProto) -> Iterator[tuple[NodeProto, float, float, float]]:
    """Yield each Pad whose constant lies outside its quantized input's range, with the constant and that range."""
    pairs = Pairs(model.graph)
    for node in walk.nodes(model.graph):
        if (value := _pad_constant(node, pairs)) is None:
            continue
        scale, zero_point = pairs.scale(node.input[0]), pairs.zero_point(node.input[0])
        if scale is None or scale.size > 1:
            continue
        zero = np.zeros((), np.uint8) if zero_point is None else to_array(zero_point)
        if zero.dtype.kind in "iu":
            limits, step = np.iinfo(zero.dtype.name), float(scale.flat[0])
            low, high = ((end - int(zero.flat[0])) * step for end in (limits.min, limits.max))
            if not low - step <= value <= high + step:
                yield node, value, low, high


def clipped_pads(model: ModelProto) -> Iterator[str]:
    for node, value, low, high in pads_out_of_range(model):
        yield f"{walk.describe(node)} ({value:.3g}, outside {low:.3g} to {high:.3g})"


def _resize_modes(node: NodeProto) -> tuple[str, str] | None:
    """Return the coordinate mode and the rounding of a nearest-neighbour Resize, or None for any other node."""
    if not walk.is_op(node, "Resize") or _text(node, "mode", "nearest") != "nearest" or len(node.input) < 3:
        return None
    coordinates = _text(node, "coordinate_transformation_mode", "half_pixel")
    return coordinates, _text(node, "nearest_mode", "round_prefer_floor")


def _source_pixels(coordinates: str, rounding: str, before: int, after: int) -> NDArray[Any]:
    places = np.arange(after, dtype=float)
    if coordinates == "align_corners":
        places = places * (before - 1) / max(after - 1, 1)
    else:
        shift = 0 if coordinates == "asymmetric" else 0.5
        places = (places + shift) * before / after - shift
    if rounding.startswith("round"):
        places = np.floor(places + 0.5) if rounding.endswith("ceil") else np.ceil(places - 0.5)
    return np.clip(np.ceil(places) if rounding == "ceil" else np.floor(places), 0, before - 1)


def shifted_resizes(model: ModelProto) -> Iterator[str]:
    """Yield the Resize nodes that take other pixels on the HTP. Without sizes, only a sure difference counts."""
    modes = {node.output[0]: found for node in walk.nodes(model.graph) if (found := _resize_modes(node))}
    suspects = {
        name
        for name, (coordinates, rounding) in modes.items()
        if _HTP_ROUNDING.get(coordinates, rounding) != rounding and (coordinates, rounding) not in _RESIZES_ON_THE_CPU
    }
    for node, sizes in _with_sizes(model, [n for n in walk.nodes(model.graph) if suspects.intersection(n.output)]):
        coordinates, rounding = modes[node.output[0]]
        for size in (each or (8, 16) for each in sizes[-2:]):  # Doubling is the usual case.
            ours, theirs = (_source_pixels(coordinates, way, *size) for way in (rounding, _HTP_ROUNDING[coordinates]))
            if not np.array_equal(ours, theirs):
                yield walk.describe(node)
                break


def short_windows(model: ModelProto) -> Iterator[str]:
    """Yield the AveragePool nodes whose last window reaches beyond the padded input."""
    pools = [n for n in walk.nodes(model.graph) if walk.is_op(n, "AveragePool") and walk.attribute(n, "ceil_mode", 0)]
    for node, sizes in _with_sizes(model, [n for n in pools if _text(n, "auto_pad", "NOTSET") == "NOTSET"]):
        kernel = walk.attribute(node, "kernel_shape", [])
        strides = walk.attribute(node, "strides", [1] * len(kernel))
        pads = walk.attribute(node, "pads", [0] * 2 * len(kernel))
        if any(
            size and (size[1] - 1) * strides[axis] + kernel[axis] > size[0] + sum(pads[axis :: len(kernel)])
            for axis, size in enumerate(sizes[2:])
        ):
            yield walk.describe(node)


def _form_for_the_cpu(node: NodeProto, pairs: Pairs) -> str:
    """Return, in words, what keeps this node off the HTP, or an empty text."""
    if walk.is_op(node, "MaxPool", "AveragePool", "ConvTranspose") and set(walk.attribute(node, "dilations", [])) - {1}:
        return "dilations"
    if walk.is_op(node, "Conv", "MatMul"):
        data, weight = (getattr(pairs.zero_point(walk.operand(node, slot)), "data_type", 0) for slot in (0, 1))
        return "16-bit weights on 8-bit inputs" * (weight in _SIXTEEN_BITS and data not in (0, *_SIXTEEN_BITS))
    forms = {
        "indices": walk.is_op(node, "MaxPool") and any(node.output[1:]),
        "mode wrap": walk.is_op(node, "Pad") and _text(node, "mode", "") == "wrap",
        "antialias": walk.is_op(node, "Resize") and walk.attribute(node, "antialias", 0),
        "its nearest_mode": _resize_modes(node) in _RESIZES_ON_THE_CPU,
        "alpha": walk.is_op(node, "Gemm") and walk.attribute(node, "alpha", 1) != 1,
        "any form": walk.is_op(node, "ReduceProd"),
    }
    return next((form for form, applies in forms.items() if applies), "")


def left_to_the_cpu(model: ModelProto) -> Iterator[str]:
    pairs = Pairs(model.graph)
    for node in walk.nodes(model.graph):
        if form := _form_for_the_cpu(node, pairs):
            yield f"{walk.describe(node)} ({form})"
