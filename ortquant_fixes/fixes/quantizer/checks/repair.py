"""Quantize a ruined model again, with one more remedy at a time, until the result is good. Cheap remedies come first.

An argument that the caller passed is never changed. A list of operator types only says what may be quantized, so a
layer can be taken out of it; `nodes_to_quantize` says what must be.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.accuracy.check import Check
from ortquant_fixes.accuracy.extremes import Extremes, extremes
from ortquant_fixes.accuracy.ruin import GOOD, RUINED, Damage
from ortquant_fixes.accuracy.sensitivity import Rounding, most_sensitive_first, roundings, sensitivities
from ortquant_fixes.errors import OrtQuantError, collecting, listing, one_line
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.job import Job, Retry
from ortquant_fixes.fixes.hosts.plan import Plan, copy_of_ranges
from ortquant_fixes.fixes.hosts.planner import quantize_again, rewritten_for
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.graph import dataflow, qdq, walk, weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.layers import weight_of
from ortquant_fixes.graph.names import separate_scopes
from ortquant_fixes.graph.qdq import EIGHT_BITS, FLOAT_RESULTS, Pairs
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.passes.equalization.equalize import equalized
from ortquant_fixes.passes.row_scales import scale_rows
from ortquant_fixes.passes.weight_only import store_in_int8
from ortquant_fixes.runtime.optimizer import fused_graph
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.samples.sources import Samples

_LOG = logging.getLogger("ortquant_fixes")
_INTEGERS = (*EIGHT_BITS, TensorProto.INT16, TensorProto.UINT16)
_FUSED_LAYERS = ("LSTM", "Attention", "EmbedLayerNormalization")  # These have weights, and are not ranked.
_WORTH_KEEPING = 0.85  # A remedy must cut the damage to this share. Less is within the noise of a few samples.
USABLE = 0.64  # A damage that is clear of the line: a total variation of 0.08, or 12 dB.
# A good result is not worth the whole gain in speed. Past this share of the work in float, this damage will do.
_MOST_FLOAT_WORK, _ENOUGH = 0.3, 0.5
_CLEAR_RUIN = 4  # Made-up inputs keep a weight in float only if rounding it alone does this much damage.
_MOST_EQUALIZING_SAMPLES = 16
_MOST_ROUNDS, _MARGIN = 3, 0.85
# The ranking gets as many runs as fit this many multiplications, which is a few seconds, within these bounds.
_RANKING_WORK, _FEWEST_RUNS, _MOST_RUNS = 2e11, 64, 320


@dataclass(frozen=True)
class Layer:
    """A Conv, ConvTranspose, Gemm, MatMul or Gather with a stored weight."""

    node: NodeProto
    weight: str
    size: int  # The number of its weight's values.
    fan_in: int  # The multiplications for each value of its result.
    has_integer_kernel: bool
    is_plain: bool  # Whether the node reads the weight directly, at the usual input.


@dataclass(frozen=True)
class Recipe:
    """One way to quantize the model again. A layer is known by its first output."""

    model: ModelProto  # Float, with the same results as the caller's.
    ranges: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)
    only_layers: bool = False
    weight_only: frozenset[str] = frozenset()  # The weights whose layers compute in float, from int8 weights.
    in_float: frozenset[str] = frozenset()  # The weights that stay float.
    sensitive: tuple[str, ...] = ()  # Those of both that were measured to need it, the most sensitive first.
    per_channel: bool = True  # Of the weights that are stored for computing in float.
    clipped: int = 0  # Ranges.
    equalized: int = 0  # Tensors.
    scales_rows: bool = False


@dataclass(frozen=True)
class Result:
    recipe: Recipe
    plan: Plan
    damage: Damage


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


def _runs(work: Mapping[str, float]) -> int:
    return int(np.clip(_RANKING_WORK / sum(work.values()), _FEWEST_RUNS, _MOST_RUNS))


class Repair:
    """`first` is the ruined result. `measure` returns the damage of another one."""

    def __init__(self, first: Plan, damage: Damage, job: Job, check: Check, measure: Callable[[Plan], Damage]) -> None:
        self.first, self.job, self.request, self.check, self.measure = first, job, job.request, check, measure
        self.is_dynamic, self.is_for_cpu = first.mode is Mode.DYNAMIC, not job.request.is_for_another_runtime
        arguments = better_arguments(self.request)[0]
        model = rewritten_for(arguments, first, job.model)
        if self.is_dynamic:  # The quantizer would do this anyway, and rename the layers' outputs.
            seams.upstream("quantization.onnx_model").ONNXModel(model).replace_gemm_with_matmul()
        separate_scopes(model.graph)
        self.recipe = Recipe(
            model, first.given_ranges, arguments, per_channel=self.request.per_channel or "per_channel" in arguments
        )
        self.best = self.last = self.ruined = Result(self.recipe, first, damage)
        self.weight_only: Result | None = None  # With every layer computing in float.
        self.floor = 0.0  # The damage that no choice of integer layers can avoid.

    def bound(self, score: float) -> float:
        """Return the damage to aim for: `score`, unless rounding the weights alone does nearly as much."""
        return max(score, self.floor * (2 if self.check.is_made_up else 1) + score / 4)

    @property
    def has_succeeded(self) -> bool:
        """Whether the best result is sound, or on made-up inputs nearly as good as int8 weights allow."""
        score = self.best.damage.score
        is_near_the_floor = self.check.is_made_up and score <= min(self.bound(RUINED), self.ruined.damage.score / 2)
        return self.best is not self.ruined and (score <= RUINED or is_near_the_floor)

    def run(self, samples_are_blank: bool) -> Result:
        """Return the least damaged result. Ranges from blank samples mean nothing, so none is used then."""
        widen = [self._sensitive_weights, self._sensitive_layers, self._all_layers]
        steps = [self._equalize, self._scale_rows] if self.is_dynamic else [self._clip_ranges, self._equalize]
        if not may_leave_nodes_float(self.request):
            steps = [self._better_scales, *(steps if self.request.included else ())]
        elif samples_are_blank:
            steps = [self._sensitive_weights, self._all_layers]
        else:
            steps = [*([] if self.is_dynamic else [self._better_scales]), self._only_layers, *steps, *widen]
        for step in progress(steps, "Repairing the ruined result, at step"):
            try:
                step()
            except OrtQuantError:  # A helper model does not load or run. The later steps may do without it.
                continue
            if self.best.damage.score <= GOOD:
                break
        return self.best

    def _layers(self, model: ModelProto) -> dict[str, Layer]:
        wanted, found = {node.output[0] for node in self.request.wanted_nodes(model)}, {}
        for node in (node for scope in dataflow.Dataflow(model, overridable=False).scopes for node in scope.nodes):
            if node.proto.output[0] in wanted and (weight := weight_of(node)) and len(weight.axes) > 1:
                # A dynamic Conv has a kernel, but that is slower than float's, and has only one scale.
                kernels = ("MatMul",) if self.is_dynamic else ("Conv", "Gemm", "MatMul")
                size = max(math.prod(weight.tensor.dims), 1)
                fan_in = size // max(weight.tensor.dims[weight.channel_axis], 1)
                is_plain = not weight.views and weight.slot == (0 if node.is_op("Gather") else 1)
                has_kernel = is_plain and (node.is_op(*kernels) or not self.is_for_cpu)
                layer = Layer(node.proto, weight.stored.name, size, fan_in, has_kernel, is_plain)
                found[node.proto.output[0]] = layer
        return found

    def _integer_layers(self, recipe: Recipe) -> dict[str, Layer]:
        raised = recipe.weight_only | recipe.in_float
        layers = self._layers(recipe.model).items()
        return {key: layer for key, layer in layers if layer.has_integer_kernel and layer.weight not in raised}

    def _quantized_nodes(self, recipe: Recipe) -> list[NodeProto]:
        """Return the nodes that the quantizer is to take up."""
        wanted = list(self.request.wanted_nodes(recipe.model))
        if not recipe.only_layers:
            return wanted
        layers, readers = self._integer_layers(recipe), dataflow.readers(walk.nodes(recipe.model.graph))
        excluded = self.request.extra.get("OpTypesToExcludeOutputQuantization", FLOAT_RESULTS)
        chosen = set(layers)
        for key, layer in layers.items():  # A Relu or Clip that alone reads a rounded result becomes part of its layer.
            rounds_result = not self.is_dynamic and (
                self.first.mode is not Mode.QDQ or layer.node.op_type not in excluded
            )
            if rounds_result and len(readers.get(key, ())) == 1 and walk.is_op(readers[key][0].node, "Relu", "Clip"):
                chosen.add(readers[key][0].node.output[0])
        fused = [node for node in wanted if node.op_type in _FUSED_LAYERS]
        chosen.update(node.output[0] for node in fused if node.output[0] not in recipe.in_float)
        return [node for node in wanted if node.output[0] in chosen]

    def _finish(self, recipe: Recipe, model: ModelProto) -> None:
        if recipe.only_layers and self.first.mode is Mode.QDQ:
            qdq.read_before_rounding(model.graph)
            if self.is_for_cpu:
                qdq.keep_weights_float(model.graph)
        if not self.is_for_cpu:
            _share_zero_points(model)

    def _with_row_scales(self, recipe: Recipe) -> Recipe:
        """Return the recipe with its row scales in its model. They come last, as only integer layers need them."""
        if not recipe.scales_rows:
            return recipe
        layers, model = self._integer_layers(recipe), copy_of(recipe.model)
        scale_rows(model, lambda node: node.output[0] in layers)
        return replace(recipe, model=model, scales_rows=False)

    def _build(self, recipe: Recipe) -> Plan:
        recipe = self._with_row_scales(recipe)
        model, arguments, left_float = recipe.model, dict(recipe.arguments), dict[str, str]()
        if recipe.only_layers:
            nodes, layers = self._quantized_nodes(recipe), self._layers(model)
            chosen = {node.output[0] for node in nodes}
            others = {key for key, layer in layers.items() if layer.weight not in recipe.in_float} - chosen
            stored = others if self.is_for_cpu else set()
            store_in_int8(model := copy_of(model), lambda node: node.output[0] in stored, recipe.per_channel)
            left_float = {key: "" for key in map(self.first.key, walk.nodes(model.graph)) if key not in chosen}
            arguments["op_types_to_quantize"] = sorted({node.op_type for node in nodes})
            if self.first.mode is Mode.QDQ:
                arguments["extra_options"] = {"OpTypesToExcludeOutputQuantization": FLOAT_RESULTS, **self.request.extra}
        retry = Retry(arguments, left_float, True, recipe.ranges, partial(self._finish, recipe))
        return quantize_again(self.first, replace(self.job, model=model), retry)

    def _try(self, recipe: Recipe) -> Result:
        """Quantize and measure, and keep the result if it is the best so far."""
        try:
            plan = self._build(recipe)
            self.last = Result(recipe, plan, self.measure(plan))
        except (ValueError, AssertionError) as error:  # How upstream refuses a model for some arguments.
            self.last = Result(recipe, self.first, Damage(math.inf, figure=one_line(error)))
        _LOG.debug("Repair: %s with %s", self.last.damage, "; ".join(self.describe(recipe)))
        self.best = min(self.best, self.last, key=lambda each: each.damage.score)
        return self.last

    def _keep_if_better(self, recipe: Recipe, share: float = _WORTH_KEEPING) -> None:
        """Go on from this recipe if it cuts the damage to `share` of the last result's."""
        before, best = self.last, self.best
        if self._try(recipe).damage.score < share * before.damage.score:
            self.recipe, self.best = recipe, self.last if best is before else self.best
        else:
            self.last, self.best = before, best

    def _dequantized_at_each_run(self, result: Result) -> frozenset[str]:
        """Return the weights that no integer kernel takes, so that their layers are slower than in float."""
        if not self.is_for_cpu or self.first.mode is not Mode.QDQ or self.request.activation_type not in EIGHT_BITS:
            return frozenset()
        store = self.job.weights
        fused = fused_graph(store.stage(store.set_aside(result.plan.model)), store)
        read = {n.input[0].removesuffix("_quantized") for n in walk.nodes(fused) if n.op_type == "DequantizeLinear"}
        layers = self._layers(result.recipe.model).values()
        return frozenset(layer.weight for layer in layers if layer.weight in read and layer.node.op_type != "Gather")

    def _better_scales(self) -> None:
        if self.recipe.arguments:
            ruined, result = self.best, self._try(self.recipe)
            is_final = not may_leave_nodes_float(self.request)
            if not is_final and (result.damage.score > GOOD or self._dequantized_at_each_run(result)):
                self.best = ruined  # The next step gives a result that is better or faster.

    def _only_layers(self) -> None:
        self.recipe = replace(self.recipe, only_layers=True)
        before, result = self.best, self._try(self.recipe)
        if math.isfinite(result.damage.score) and (unfused := self._dequantized_at_each_run(result)):
            self.recipe, self.best = replace(self.recipe, weight_only=unfused), before
            self._try(self.recipe)

    def _feeds(self) -> list[Mapping[str, Any]]:
        return [sample.feed for sample in self.check.samples]

    def _with_ranges(self, recipe: Recipe, clips: bool) -> tuple[Any, int]:
        """Return the ranges with those added that are missing, and how many of the others were clipped."""
        if self.is_dynamic:
            return None, 0
        ranges, types = copy_of_ranges(recipe.ranges), walk.element_types(recipe.model.graph)
        table, clipped = getattr(ranges, "data", ranges), 0
        names = {name for node in self._quantized_nodes(recipe) for name in (*node.input, *node.output)}
        names -= {tensor.name for tensor in walk.initializers(recipe.model.graph)}
        wanted = {name for name in names if types.get(name) in FLOAT_TYPES and (clips or name not in table)}
        for name, seen in extremes(recipe.model, wanted, self._feeds(), self.job.weights).items():
            is_stretched = name in table and seen.is_stretched(
                *(float(np.ravel(v)[0]) for v in table[name].range_value)
            )
            if is_stretched or name not in table:
                clipped += is_stretched
                ends = seen.usual_range() if clips else seen.whole_range()
                low, high = (np.array(end, helper.tensor_dtype_to_np_dtype(types[name])) for end in ends)
                table[name] = seams.upstream("quantization.calibrate").TensorData(lowest=low, highest=high)
        return ranges, clipped

    def _clip_ranges(self) -> None:
        ranges, count = self._with_ranges(self.recipe, clips=True)
        if count:
            self._keep_if_better(replace(self.recipe, ranges=ranges, clipped=count))

    def _equalize(self) -> None:
        if self.request.extra.get("TensorQuantOverrides"):  # They name tensors, and fix scales, that would change.
            return
        layers = self._integer_layers(self.recipe)
        with collecting():
            samples = Samples.of(self._feeds()).spread(_MOST_EQUALIZING_SAMPLES)
            model, report = equalized(self.recipe.model, samples, self.job.weights, layers)
        if report.changed:
            recipe = replace(self.recipe, model=model, equalized=report.changed)
            recipe = replace(recipe, ranges=self._with_ranges(recipe, bool(recipe.clipped))[0])
            # Each layer's gain was measured. On made-up inputs, erratic outputs can hide it.
            self._keep_if_better(recipe, 1 / _WORTH_KEEPING if self.check.is_made_up else _WORTH_KEEPING)

    def _scale_rows(self) -> None:
        if self._integer_layers(self.recipe):
            self._keep_if_better(replace(self.recipe, scales_rows=True))

    def _work(self, layers: Mapping[str, Layer]) -> dict[str, float]:
        """Return, by weight, the multiplications of its layers in one run."""
        seen = extremes(self.recipe.model, layers, self._feeds()[:4], self.job.weights)
        work, unreached = defaultdict[str, float](lambda: 1.0), Extremes(*np.ones((3, 1)))
        for key, layer in layers.items():
            work[layer.weight] += layer.fan_in * float(seen.get(key, unreached).sizes.mean())
        return work

    def _raise_sensitive(
        self, rounded: Mapping[str, Rounding], cost: Mapping[str, float], runs: int, to_float: bool, least: float = 0
    ) -> None:
        """Give the most sensitive layers more precision: as few as make the result good, or else usable.

        `cost` is what that costs for each weight. A weight whose own harm is below `least` is left as it is.
        """
        start, raised, rankings = self.recipe, list[str](), dict[int, dict[str, float]]()
        usable = self.bound(_ENOUGH)
        good = usable if to_float or self.check.is_made_up else self.bound(GOOD)
        for _ in range(_MOST_ROUNDS):
            if (damage := self.last.damage).group not in rankings:
                model = self._with_row_scales(start).model
                rankings[damage.group] = sensitivities(model, rounded, self.check, runs, damage.group)
            harms = {name: harm for name, harm in rankings[damage.group].items() if name not in raised and harm > least}
            # The harms add up only roughly, so their sum is matched to what was measured.
            left, count = sum(harms.values()), len(raised)
            factor = min(damage.score - self.floor, 1e6) / max(left, 1e-30)
            for name in most_sensitive_first(harms, cost.__getitem__):
                is_costly = sum(map(cost.__getitem__, [*raised, name])) > _MOST_FLOAT_WORK * sum(cost.values())
                if left * factor <= _MARGIN * ((usable if is_costly else good) - self.floor):
                    break
                raised.append(name)
                left -= harms[name]
            if len(raised) == count:
                return
            self.recipe = self._raised(start, raised, to_float)
            score = self._try(self.recipe).damage.score
            if score <= good or _WORTH_KEEPING * damage.score < score <= usable:
                return

    def _raised(self, recipe: Recipe, names: Sequence[str], to_float: bool) -> Recipe:
        if to_float or not self.is_for_cpu:
            return replace(recipe, in_float=recipe.in_float.union(names), sensitive=tuple(names))
        return replace(recipe, weight_only=recipe.weight_only.union(names), sensitive=tuple(names))

    def _rounding_of_weights(self) -> Rounding:
        given = vars(self.first.quantizer) | dict(self.recipe.arguments)
        return Rounding(64 if given["reduce_range"] else 127, given["per_channel"])

    def _without_integer_layers(self, to_float: bool) -> Recipe:
        names = [layer.weight for layer in self._layers(self.recipe.model).values()]
        fused = frozenset(n.output[0] for n in walk.nodes(self.recipe.model.graph) if n.op_type in _FUSED_LAYERS)
        recipe = replace(self.recipe, only_layers=True, in_float=fused, clipped=0, scales_rows=False)
        return replace(self._raised(recipe, names, to_float), sensitive=())

    def _sensitive_weights(self) -> None:
        """Measure the model with every layer computing in float, and keep in float the weights that ruin even that."""
        if self.check.is_made_up and self.best.damage.score <= USABLE:
            return
        recipe, before = self.recipe, (self.last, self.best)
        self.recipe, is_made_up = self._without_integer_layers(to_float=False), self.check.is_made_up
        try:
            # On made-up inputs a sound model can be as sensitive as this. Only a clear culprit counts then.
            is_one_scale = is_made_up and not recipe.per_channel
            reference = self._try(replace(self.recipe, per_channel=True)).damage.score if is_one_scale else None
            self.best = self._try(self.recipe)
            score = self.best.damage.score
            self.floor = min(score if reference is None else reference, 1e6) if is_made_up else 0
            is_beyond_the_floor = score > self.bound(USABLE)
            layers = {key: each for key, each in self._layers(recipe.model).items() if each.is_plain}
            if layers and self.is_for_cpu and (is_beyond_the_floor or score > _CLEAR_RUIN):
                self.floor *= is_beyond_the_floor
                rounded = dict.fromkeys(layers, Rounding(127, recipe.per_channel))
                sizes, least = (
                    {each.weight: each.size for each in layers.values()},
                    0 if is_beyond_the_floor else _CLEAR_RUIN,
                )
                self._raise_sensitive(rounded, sizes, _runs(self._work(layers)), to_float=True, least=least)
            if self.best.damage.score > USABLE and not is_made_up:
                self._try(self._without_integer_layers(to_float=True))
            self.weight_only, self.floor = self.best, min(self.best.damage.score, 1e6)
        finally:
            self.recipe, (self.last, self.best) = (
                recipe,
                before,
            )  # That result gains no speed, so it is the last resort.
        in_float = self.weight_only.recipe.in_float & {each.weight for each in layers.values()}
        if in_float and recipe.only_layers and self.is_for_cpu:
            self.recipe = replace(recipe, in_float=in_float)
            self._try(self.recipe)

    def _sensitive_layers(self) -> None:
        quantized, layers = self._with_row_scales(self.recipe), self._integer_layers(self.recipe)
        aim = self.bound(USABLE if self.check.is_made_up else GOOD)
        if len(layers) > 1 and self.last.plan is not self.first and self.best.damage.score > aim:
            nodes = [layer.node for layer in self._integer_layers(quantized).values()]
            rounded = roundings(quantized.model, self.last.plan.model, nodes, self._rounding_of_weights())
            work = self._work(layers)
            self._raise_sensitive(rounded, work, _runs(work), to_float=False)

    def _all_layers(self) -> None:
        enough = self.bound(RUINED) if self.check.is_made_up else RUINED
        if self.weight_only and (self.best is self.ruined or self.best.damage.score > enough):
            self.best = min(self.best, self.weight_only, key=lambda each: each.damage.score)

    def describe(self, recipe: Recipe) -> Iterator[str]:
        """Yield, in words, what a recipe changes."""
        layers, in_integers = self._layers(recipe.model), self._integer_layers(recipe)
        if in_integers or not recipe.only_layers:
            yield from better_arguments(self.request)[1]
        if in_integers and recipe.only_layers:
            yield "only the layers with weights quantized"
        if recipe.clipped:
            yield f"{recipe.clipped} ranges clipped that a few samples had stretched"
        if recipe.equalized:
            yield f"outlier channels equalized in {recipe.equalized} tensors"
        if recipe.scales_rows and in_integers:
            yield "a scale per row of each MatMul's input"
        others = [each for key, each in layers.items() if recipe.only_layers and key not in in_integers]
        others.sort(key=lambda each: (*recipe.sensitive, each.weight).index(each.weight))
        for words, is_float in (("computing in float from int8 weights", False), ("left in float", True)):
            nodes = [each.node for each in others if (each.weight in recipe.in_float) == is_float]
            if names := [repr(node.name or node.output[0]) for node in nodes]:
                yield f"{len(names)} of {len(layers)} layers {words} ({listing(names, 3)})"
        if recipe.only_layers and not layers:
            yield "the nodes without weights left in float"
