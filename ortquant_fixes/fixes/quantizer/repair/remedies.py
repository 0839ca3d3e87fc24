"""Repair a ruined result with one more remedy at a time, until it is good. The cheap remedies come first."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from ortquant_fixes.accuracy.check import Check
from ortquant_fixes.accuracy.extremes import extremes
from ortquant_fixes.accuracy.ruin import GOOD, RUINED, Damage
from ortquant_fixes.accuracy.sensitivity import Rounding, most_sensitive_first, roundings, sensitivities
from ortquant_fixes.errors import OrtQuantError, collecting, one_line
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.hosts.plan import Plan, copy_of_ranges
from ortquant_fixes.fixes.quantizer.repair.variants import Variant, VariantBuilder, WeightedNode, may_leave_nodes_float
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.passes.equalization.equalize import equalized
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.samples.sources import Samples

USABLE = 0.64  # A damage score that is clear of the line: a total variation of 0.08, or 12 dB.
_WORTH_KEEPING = 0.85  # A remedy must cut the damage to this share. A smaller gain is within a few samples' noise.
# A good result is not worth the whole gain in speed. Once this share of the work is in float, `_ENOUGH` will do.
_MOST_FLOAT_WORK, _ENOUGH = 0.3, 0.5
_CLEAR_RUIN = 4  # Where made-up inputs are unreliable, a weight stays float only if it alone does this much damage.
_MOST_EQUALIZING_SAMPLES = 16
_MOST_ROUNDS, _MARGIN, _MOST_SCORE = 3, 0.85, 1e6
# The ranking gets as many runs as fit this many multiplications, which take a few seconds, within these bounds.
_RANKING_WORK, _FEWEST_RUNS, _MOST_RUNS = 2e11, 64, 320
_LOG = logging.getLogger("ortquant_fixes")


class Attempt(NamedTuple):
    variant: Variant
    plan: Plan  # It holds the quantized model.
    damage: Damage

    @property
    def score(self) -> float:
        return self.damage.score


def _better(first: Attempt, second: Attempt) -> Attempt:
    return second if second.score < first.score else first


def _runs(work: Mapping[str, float]) -> int:
    return int(np.clip(_RANKING_WORK / sum(work.values()), _FEWEST_RUNS, _MOST_RUNS))


class Repair:
    """The repair of one result, whose `damage` is too large. `measure` returns the damage of another result.

    Each remedy takes the attempt so far, and returns the one to go on from.
    """

    def __init__(
        self, builder: VariantBuilder, damage: Damage, check: Check, measure: Callable[[Plan], Damage]
    ) -> None:
        self.builder, self.check, self.measure = builder, check, measure
        self.ruined = self.best = Attempt(builder.start, builder.first, damage)
        self._weight_only: Attempt | None = None  # With every layer computing in float.
        self._floor = 0.0  # The damage that no choice of integer layers can avoid.

    def bound(self, score: float) -> float:
        """Return the damage to aim for: `score`, unless rounding the weights alone does nearly as much."""
        return max(score, self._floor * (2 if self.check.is_made_up else 1) + score / 4)

    @property
    def has_succeeded(self) -> bool:
        """Whether the best result is sound, or on made-up inputs nearly as good as int8 weights allow."""
        near_floor = min(self.bound(RUINED), self.ruined.score / 2) if self.check.is_made_up else 0
        return self.best is not self.ruined and self.best.score <= max(RUINED, near_floor)

    def _remedies(self, samples_are_blank: bool) -> list[Callable[[Attempt], Attempt]]:
        request, is_dynamic = self.builder.request, self.builder.is_dynamic
        # These keep every node quantized.
        gentle = [self._equalize, self._scale_rows] if is_dynamic else [self._clip_ranges, self._equalize]
        if not may_leave_nodes_float(request):
            return [self._change_arguments, *(gentle if request.included else ())]
        if samples_are_blank:  # Their ranges mean nothing, so no activation is quantized.
            return [self._float_sensitive_weights, self._raise_all_layers]
        first = [self._quantize_only_layers] if is_dynamic else [self._change_arguments, self._quantize_only_layers]
        return [*first, *gentle, self._float_sensitive_weights, self._raise_sensitive_layers, self._raise_all_layers]

    def run(self, samples_are_blank: bool) -> None:
        """Apply the remedies in turn. `best` then holds the result, also if an error has cut this short."""
        for remedy in progress(self._remedies(samples_are_blank), "Repairing the ruined result, at step"):
            try:
                self.best = remedy(self.best)
            except OrtQuantError as error:  # A model that only measures does not run. Later remedies may do without.
                _LOG.debug("Repair: a step failed: %s", error)
            if self.best.score <= GOOD:
                return

    def _try(self, variant: Variant) -> Attempt:
        try:
            plan = self.builder.build(variant)
            attempt = Attempt(variant, plan, self.measure(plan))
        except (ValueError, AssertionError) as error:  # How upstream refuses a model for some arguments.
            attempt = Attempt(variant, self.builder.first, Damage(math.inf, figure=one_line(error)))
        _LOG.debug("Repair: %s with %s", attempt.damage, "; ".join(self.builder.describe(variant)))
        return attempt

    def _if_better(self, current: Attempt, variant: Variant, share: float = _WORTH_KEEPING) -> Attempt:
        """Return the variant's attempt if it cuts the damage to `share` of the current one, or else the current one."""
        return attempt if (attempt := self._try(variant)).score < share * current.score else current

    def _feeds(self) -> list[Mapping[str, Any]]:
        return [sample.feed for sample in self.check.samples]

    def _change_arguments(self, current: Attempt) -> Attempt:
        """Use a scale per channel, 7-bit weights and uint8 activations."""
        if not current.variant.arguments:
            return current
        attempt = self._try(current.variant)
        if not may_leave_nodes_float(self.builder.request):
            return attempt
        is_final = attempt.score <= GOOD and not self.builder.unfused_weights(attempt.variant, attempt.plan.model)
        return attempt if is_final else current  # The next remedy has these arguments too.

    def _quantize_only_layers(self, current: Attempt) -> Attempt:
        """Leave the nodes without weights in float. Layers that no integer kernel takes become weight-only."""
        attempt = self._try(replace(current.variant, only_layers=True))
        if math.isfinite(attempt.score) and (slow := self.builder.unfused_weights(attempt.variant, attempt.plan.model)):
            return self._try(replace(attempt.variant, weight_only=slow))
        return attempt

    def _with_ranges(self, variant: Variant, clips: bool) -> Variant:
        """Return the variant with a range for each tensor that needs one, and if asked with stretched ones clipped."""
        if self.builder.is_dynamic:
            return variant
        ranges, graph = copy_of_ranges(variant.ranges), variant.model.graph
        table, types, clipped = getattr(ranges, "data", ranges), walk.element_types(graph), variant.clipped_ranges
        names = {name for node in self.builder.quantized_nodes(variant) for name in (*node.input, *node.output)}
        names -= {tensor.name for tensor in walk.initializers(graph)}
        wanted = {name for name in names if types.get(name) in FLOAT_TYPES and (clips or name not in table)}
        for name, seen in extremes(variant.model, wanted, self._feeds(), self.check.weights).items():
            if name not in table or seen.is_stretched(*(float(np.ravel(end)[0]) for end in table[name].range_value)):
                clipped += name in table
                ends = seen.usual_range() if clips else seen.whole_range()
                low, high = (np.array(end, helper.tensor_dtype_to_np_dtype(types[name])) for end in ends)
                table[name] = seams.upstream("quantization.calibrate").TensorData(lowest=low, highest=high)
        return replace(variant, ranges=ranges, clipped_ranges=clipped)

    def _clip_ranges(self, current: Attempt) -> Attempt:
        variant = self._with_ranges(current.variant, clips=True)
        return self._if_better(current, variant) if variant.clipped_ranges else current

    def _equalize(self, current: Attempt) -> Attempt:
        if self.builder.request.extra.get("TensorQuantOverrides"):  # They name tensors and scales that would change.
            return current
        variant, is_made_up = current.variant, self.check.is_made_up
        # Made-up inputs say nothing about the channels of the real ones.
        fed = [value.name for value in variant.model.graph.input if is_made_up]
        fed_directly = dataflow.downstream(list(walk.nodes(variant.model.graph)), fed, dataflow.MOVERS)
        layers = [
            key for key, each in self.builder.integer_layers(variant).items() if each.node.input[0] not in fed_directly
        ]
        with collecting():
            samples = Samples.of(self._feeds()).spread(_MOST_EQUALIZING_SAMPLES)
            model, report = equalized(variant.model, samples, self.check.weights, set(layers))
        if not report.changed:
            return current
        variant = self._with_ranges(
            replace(variant, model=model, equalized_tensors=report.changed), bool(variant.clipped_ranges)
        )
        # Each layer's gain was measured. On made-up inputs, erratic outputs can hide it.
        return self._if_better(current, variant, 1 / _WORTH_KEEPING if is_made_up else _WORTH_KEEPING)

    def _scale_rows(self, current: Attempt) -> Attempt:
        has_layers = self.builder.integer_layers(current.variant)
        return self._if_better(current, replace(current.variant, scales_rows=True)) if has_layers else current

    def _work(self, variant: Variant, layers: Mapping[str, WeightedNode]) -> dict[str, float]:
        """Return, by weight, the multiplications of its layers in one run."""
        seen, work = (
            extremes(variant.model, layers, self._feeds()[:4], self.check.weights),
            defaultdict[str, float](float),
        )
        for key, layer in layers.items():
            work[layer.weight] += max(layer.fan_in * (float(seen[key].sizes.mean()) if key in seen else 1), 1)
        return work

    def _raise_by_rank(
        self, start: Attempt, rank: Callable[[int], dict[str, float]], cost: Mapping[str, float], to_float: bool
    ) -> Attempt:
        """Give the most sensitive layers more precision: as few as make the result good, or else usable.

        `rank` measures each weight's harm on a group of samples, and `cost` is the price of raising each weight.
        """
        last, best, raised, rankings = start, start, list[str](), dict[int, dict[str, float]]()
        usable = self.bound(_ENOUGH)
        good = usable if to_float or self.check.is_made_up else self.bound(GOOD)
        for _ in range(_MOST_ROUNDS):
            if last.damage.group not in rankings:
                rankings[last.damage.group] = rank(last.damage.group)
            harms = {name: harm for name, harm in rankings[last.damage.group].items() if name not in raised}
            # The harms add up only roughly, so their sum is matched to what was measured.
            left, count = sum(harms.values()), len(raised)
            factor = min(last.score - self._floor, _MOST_SCORE) / max(left, 1e-30)
            for name in most_sensitive_first(harms, cost.__getitem__):
                is_costly = sum(map(cost.__getitem__, [*raised, name])) > _MOST_FLOAT_WORK * sum(cost.values())
                if left * factor <= _MARGIN * ((usable if is_costly else good) - self._floor):
                    break
                raised.append(name)
                left -= harms[name]
            if len(raised) == count:
                break
            before, last = last.score, self._try(self.builder.raised(start.variant, raised, to_float))
            best = _better(best, last)
            if last.score <= good or _WORTH_KEEPING * before < last.score <= usable:
                break
        return best

    def _with_float_weights(self, weight_only: Attempt, least_harm: float) -> Attempt:
        """Return a weight-only attempt in which the weights that do the most harm, over `least_harm`, stay float."""
        variant = weight_only.variant
        layers = {key: each for key, each in self.builder.layers(variant.model).items() if each.reads_weight_directly}
        if not layers or not self.builder.is_for_cpu:
            return weight_only
        rounded, runs = dict.fromkeys(layers, Rounding(127, variant.per_channel)), _runs(self._work(variant, layers))

        def rank(group: int) -> dict[str, float]:
            harms = sensitivities(variant.model, rounded, self.check, runs, group)
            return {name: harm for name, harm in harms.items() if harm > least_harm}

        return self._raise_by_rank(weight_only, rank, {each.weight: each.size for each in layers.values()}, True)

    def _least_damaged(self, variant: Variant) -> Attempt:
        """Return the attempt with every layer computing in float, and in float the weights that ruin even that."""
        attempt = self._try(self.builder.all_raised(variant, to_float=False))
        if not self.check.is_made_up:
            attempt = self._with_float_weights(attempt, 0) if attempt.score > USABLE else attempt
            return self._try(self.builder.all_raised(variant, to_float=True)) if attempt.score > USABLE else attempt
        # On made-up inputs a sound model can be erratic, which shows even with a scale per channel.
        erratic = attempt if variant.per_channel else self._try(replace(attempt.variant, per_channel=True))
        self._floor = min(erratic.score, _MOST_SCORE)
        if attempt.score > self.bound(USABLE):
            return self._with_float_weights(attempt, 0)
        self._floor = 0
        return self._with_float_weights(attempt, _CLEAR_RUIN) if attempt.score > _CLEAR_RUIN else attempt

    def _float_sensitive_weights(self, current: Attempt) -> Attempt:
        if self.check.is_made_up and current.score <= USABLE:
            return current
        self._weight_only = self._least_damaged(current.variant)
        self._floor, in_float = min(self._weight_only.score, _MOST_SCORE), self._weight_only.variant.in_float
        if in_float and current.variant.only_layers and self.builder.is_for_cpu:
            return self._try(replace(current.variant, in_float=in_float))
        return current

    def _raise_sensitive_layers(self, current: Attempt) -> Attempt:
        layers, aim = self.builder.integer_layers(current.variant), USABLE if self.check.is_made_up else GOOD
        if len(layers) < 2 or current.plan is self.builder.first or current.score <= self.bound(aim):
            return current
        as_built, work = self.builder.with_row_scales(current.variant), self._work(current.variant, layers)
        given = vars(self.builder.first.quantizer) | dict(current.variant.arguments)
        of_weights = Rounding(64 if given["reduce_range"] else 127, given["per_channel"])
        nodes = [layer.node for layer in self.builder.integer_layers(as_built).values()]
        rounded = roundings(as_built.model, current.plan.model, nodes, of_weights)
        return self._raise_by_rank(
            current, lambda group: sensitivities(as_built.model, rounded, self.check, _runs(work), group), work, False
        )

    def _raise_all_layers(self, current: Attempt) -> Attempt:
        """Fall back on computing every layer in float, which gains no speed."""
        enough = self.bound(RUINED) if self.check.is_made_up else RUINED
        is_needed = current is self.ruined or current.score > enough
        return _better(current, self._weight_only) if self._weight_only and is_needed else current
