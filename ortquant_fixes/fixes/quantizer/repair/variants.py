"""Quantize the caller's model again in another way: with other arguments, fewer nodes, or some layers in float.

An argument that the caller passed is never changed. A list of operator types only says what may be quantized, so a
layer can be taken out of it; `nodes_to_quantize` says what must be.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortquant_fixes.errors import listing
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.job import Job, Retry
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import quantize_again, rewritten_for
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.graph import dataflow, qdq, walk, weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.layers import weight_of
from ortquant_fixes.graph.names import separate_scopes
from ortquant_fixes.graph.qdq import EIGHT_BITS, FLOAT_RESULTS, Pairs
from ortquant_fixes.passes.row_scales import scale_rows
from ortquant_fixes.passes.weight_only import store_in_int8
from ortquant_fixes.runtime.optimizer import fused_graph

_INTEGERS = (*EIGHT_BITS, TensorProto.INT16, TensorProto.UINT16)
_FUSED_LAYERS = ("LSTM", "Attention", "EmbedLayerNormalization")  # These have weights too, but no weight-only form.


@dataclass(frozen=True)
class WeightedNode:
    """A Conv, ConvTranspose, Gemm, MatMul or Gather with a stored weight."""

    node: NodeProto
    weight: str
    size: int  # The number of values in its weight.
    fan_in: int  # The number of multiplications for each value of its result.
    reads_weight_directly: bool  # At the usual input, and through no Transpose or Cast.
    has_integer_kernel: bool


@dataclass(frozen=True)
class Variant:
    """One way to quantize the model again."""

    model: ModelProto  # A float model with the same results as the caller's.
    ranges: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)  # Those of the quantizer that differ from the caller's.
    only_layers: bool = False  # Whether the nodes without weights stay float.
    weight_only: frozenset[str] = frozenset()  # The weights whose layers compute in float, from int8 weights.
    in_float: frozenset[str] = frozenset()  # The weights that stay float.
    sensitive: tuple[str, ...] = ()  # Those among both that were measured to need it, the most sensitive first.
    per_channel: bool = True  # Whether weight-only layers get a scale per channel.
    has_fused_layers: bool = True  # Whether LSTM and Attention nodes are quantized.
    scales_rows: bool = False
    clipped_ranges: int = 0
    equalized_tensors: int = 0


def better_arguments(request: Request) -> tuple[dict[str, Any], list[str], list[str]]:
    """Return the quantizer's arguments to change, the same in words, and in words those that the caller has fixed."""
    is_for_cpu = not request.is_for_another_runtime and request.weight_type == TensorProto.INT8
    is_signed = request.activation_type == TensorProto.INT8
    wishes = (
        (not request.per_channel, "per_channel", "per_channel", True, "True"),
        # Without VNNI, the kernels saturate on weights of 8 bits. The eighth gains little beside the activations.
        (is_for_cpu and not request.reduce_range, "reduce_range", "reduce_range", True, "True"),
        # With int8, a session leaves many layers unfused, and so slow.
        (is_for_cpu and is_signed, "activation_type", "activation_qType", TensorProto.UINT8, "QuantType.QUInt8"),
    )
    arguments, changed, withheld = {}, list[str](), list[str]()
    for is_wanted, parameter, attribute, value, spelling in wishes:
        if is_wanted:
            (withheld if parameter in request.passed else changed).append(f"{parameter}={spelling}")
            arguments.update({} if parameter in request.passed else {attribute: value})
    return arguments, changed, withheld


def may_leave_nodes_float(request: Request) -> bool:
    """Return False for a list of nodes, and for 4 bits or float8, whose user expects a large error."""
    return not request.included and request.weight_type in _INTEGERS and request.activation_type in _INTEGERS


def _share_zero_points(model: ModelProto) -> None:
    """Give a channel of zeros the zero point of a symmetric weight's other channels. QNN takes only one."""
    pairs = Pairs(model.graph)
    for name, node in pairs.dequantizers.items():
        stored, zero_point = pairs.constants.get(node.input[0]), pairs.zero_point(name)
        if stored is None or zero_point is None or len(zero_point.dims) != 1 or stored.data_type not in _INTEGERS:
            continue
        values, points = weights.to_array(stored).copy(), weights.to_array(zero_point)
        channels = np.moveaxis(values, walk.attribute(node, "axis", 1), 0)
        is_zero = (channels.reshape(len(points), -1) == points[:, None]).all(1)
        if is_zero.any() and len(usual := np.unique(points[~is_zero])) == 1:
            channels[is_zero] = usual[0]
            stored.CopyFrom(weights.from_array(values, stored.name))
            zero_point.CopyFrom(weights.from_array(np.full_like(points, usual[0]), zero_point.name))


class VariantBuilder:
    """Builds variants of the result that `first` holds. Layers are keyed by the name of their first output."""

    def __init__(self, first: Plan, job: Job) -> None:
        self.first, self.job, self.request = first, job, job.request
        self.is_dynamic, self.is_for_cpu = first.mode is Mode.DYNAMIC, not job.request.is_for_another_runtime
        arguments = better_arguments(self.request)[0]
        model = rewritten_for(arguments, first, job.model)
        if self.is_dynamic:  # The quantizer would do this anyway, and rename the layers' outputs.
            seams.upstream("quantization.onnx_model").ONNXModel(model).replace_gemm_with_matmul()
        separate_scopes(model.graph)
        per_channel = self.request.per_channel or "per_channel" in arguments
        self.start = Variant(model, first.given_ranges, arguments, per_channel=per_channel)

    def layers(self, model: ModelProto) -> dict[str, WeightedNode]:
        """Return the layers with weights that the caller lets us quantize."""
        # A dynamic Conv has an integer kernel, but that is slower than float's, and takes only one scale.
        kernels = ("MatMul",) if self.is_dynamic else ("Conv", "Gemm", "MatMul")
        wanted, found = {node.output[0] for node in self.request.wanted_nodes(model)}, {}
        for node in (node for scope in dataflow.Dataflow(model, overridable=False).scopes for node in scope.nodes):
            if (key := node.proto.output[0]) in wanted and (weight := weight_of(node)) and len(weight.axes) > 1:
                size = max(math.prod(weight.tensor.dims), 1)
                fan_in = size // max(weight.tensor.dims[weight.channel_axis], 1)
                is_direct = not weight.views and weight.slot == (0 if node.is_op("Gather") else 1)
                has_kernel = is_direct and (node.is_op(*kernels) or not self.is_for_cpu)
                found[key] = WeightedNode(node.proto, weight.stored.name, size, fan_in, is_direct, has_kernel)
        return found

    def integer_layers(self, variant: Variant) -> dict[str, WeightedNode]:
        """Return the layers that compute in integers in this variant."""
        raised, layers = variant.weight_only | variant.in_float, self.layers(variant.model).items()
        return {key: layer for key, layer in layers if layer.has_integer_kernel and layer.weight not in raised}

    def quantized_nodes(self, variant: Variant) -> list[NodeProto]:
        """Return the nodes that the quantizer is to take up in this variant."""
        wanted = list(self.request.wanted_nodes(variant.model))
        if not variant.only_layers:
            return wanted
        layers, readers = self.integer_layers(variant), dataflow.readers(walk.nodes(variant.model.graph))
        chosen = {*layers, *(n.output[0] for n in wanted if n.op_type in _FUSED_LAYERS and variant.has_fused_layers)}
        for key in (key for key, layer in layers.items() if self._rounds_result(layer.node)):
            # A Relu or Clip that alone reads a rounded result becomes a part of the layer.
            if len(readers.get(key, ())) == 1 and walk.is_op(readers[key][0].node, "Relu", "Clip"):
                chosen.add(readers[key][0].node.output[0])
        return [node for node in wanted if node.output[0] in chosen]

    def _rounds_result(self, layer: NodeProto) -> bool:
        excluded = self.request.extra.get("OpTypesToExcludeOutputQuantization", FLOAT_RESULTS)
        return self.first.mode is Mode.OPERATORS or (self.first.mode is Mode.QDQ and layer.op_type not in excluded)

    def raised(self, variant: Variant, names: Sequence[str], to_float: bool) -> Variant:
        """Return the variant with the layers of these weights computing in float, from int8 or from float weights.

        Another runtime may not fold int8 weights back into floats when it loads, so it always gets float ones.
        """
        if to_float or not self.is_for_cpu:
            return replace(variant, in_float=variant.in_float.union(names), sensitive=tuple(names))
        return replace(variant, weight_only=variant.weight_only.union(names), sensitive=tuple(names))

    def all_raised(self, variant: Variant, to_float: bool) -> Variant:
        """Return the variant with every layer computing in float."""
        names = [layer.weight for layer in self.layers(variant.model).values()]
        plain = replace(variant, only_layers=True, has_fused_layers=False, clipped_ranges=0, scales_rows=False)
        return replace(self.raised(plain, names, to_float), sensitive=())

    def with_row_scales(self, variant: Variant) -> Variant:
        """Return the variant with its row scales in its model. They come last, as only integer layers need them."""
        if not variant.scales_rows:
            return variant
        layers, model = self.integer_layers(variant), copy_of(variant.model)
        scale_rows(model, lambda node: node.output[0] in layers)
        return replace(variant, model=model, scales_rows=False)

    def _finish(self, variant: Variant, model: ModelProto) -> None:
        if variant.only_layers and self.first.mode is Mode.QDQ:
            qdq.read_before_rounding(model.graph)
            qdq.keep_weights_float(model.graph)
        if not self.is_for_cpu:
            _share_zero_points(model)

    def build(self, variant: Variant) -> Plan:
        """Run the quantizer, and return its plan, which holds the quantized model."""
        variant = self.with_row_scales(variant)
        model, arguments, left_float = variant.model, dict(variant.arguments), dict[str, str]()
        if variant.only_layers:
            nodes, layers = self.quantized_nodes(variant), self.layers(model)
            chosen = {node.output[0] for node in nodes}
            stored = {key for key, layer in layers.items() if layer.weight not in variant.in_float} - chosen
            if self.is_for_cpu:
                store_in_int8(model := copy_of(model), lambda node: node.output[0] in stored, variant.per_channel)
            left_float = {key: "" for key in map(self.first.key, walk.nodes(model.graph)) if key not in chosen}
            arguments["op_types_to_quantize"] = sorted({node.op_type for node in nodes})
            if self.first.mode is Mode.QDQ:
                arguments["extra_options"] = {"OpTypesToExcludeOutputQuantization": FLOAT_RESULTS, **self.request.extra}
        retry = Retry(arguments, left_float, is_run=True, ranges=variant.ranges, finish=partial(self._finish, variant))
        return quantize_again(self.first, replace(self.job, model=model), retry)

    def unfused_weights(self, variant: Variant, result: ModelProto) -> frozenset[str]:
        """Return the weights that a session dequantizes at each run, so that their layers are slower than in float."""
        if not self.is_for_cpu or self.first.mode is not Mode.QDQ or self.request.activation_type not in EIGHT_BITS:
            return frozenset()
        store = self.job.weights
        fused = fused_graph(store.stage(store.set_aside(result)), store)
        read = {n.input[0].removesuffix("_quantized") for n in walk.nodes(fused) if n.op_type == "DequantizeLinear"}
        layers = self.layers(variant.model).values()
        return frozenset(layer.weight for layer in layers if layer.weight in read and layer.node.op_type != "Gather")

    def describe(self, variant: Variant) -> Iterator[str]:
        """Yield, in words, what a variant changes."""
        layers, in_integers = self.layers(variant.model), self.integer_layers(variant)
        if in_integers or not variant.only_layers:
            yield from better_arguments(self.request)[1]
        if variant.only_layers and (in_integers or not layers):
            yield "only the layers with weights quantized"
        if variant.clipped_ranges:
            yield f"{variant.clipped_ranges} ranges clipped that a few samples had stretched"
        if variant.equalized_tensors:
            yield f"outlier channels equalized in {variant.equalized_tensors} tensors"
        if variant.scales_rows and in_integers:
            yield "a scale per row of each MatMul's input"
        others = [each for key, each in layers.items() if variant.only_layers and key not in in_integers]
        others.sort(key=lambda each: (*variant.sensitive, each.weight).index(each.weight))
        for words, is_float in (("computing in float from int8 weights", False), ("left in float", True)):
            nodes = [e.node for e in others if (e.weight in variant.in_float or not self.is_for_cpu) == is_float]
            if names := [repr(node.name or node.output[0]) for node in nodes]:
                yield f"{len(names)} of {len(layers)} layers {words} ({listing(names, 3)})"
