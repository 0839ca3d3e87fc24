"""Build many quantized models from one float model. Each float step, and each calibration, is done once."""

from __future__ import annotations

import filecmp
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from ortquant_fixes.errors import collecting
from ortquant_fixes.fixes.api import RangeStore, reusing, without_repair
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.samples.sources import Samples
from ortquant_fixes.search import script
from ortquant_fixes.search.int8_storage import has_storable_weights
from ortquant_fixes.search.recipes import COMPENSATE, ROW_SCALES, STORE, Recipe
from ortquant_fixes.storage.loading import load


@dataclass(frozen=True)
class Built:
    path: Path
    calls: tuple[script.Call, ...] = ()
    notes: tuple[str, ...] = ()  # The calls' warnings.


class Builder:
    def __init__(self, source: Path, weights: Weights, calibration: Samples, preprocess: bool) -> None:
        self.source, self.weights, self.calibration, self.preprocess = source, weights, calibration, preprocess
        self.seconds_in_float_steps = 0.0
        self._float_results: dict[tuple[Path, str, str], Built] = {}
        self._rounded_blocks = weights.new_path("")
        self._models: dict[Path, ModelProto] = {}
        self._ranges: dict[tuple[Path, str], RangeStore] = defaultdict(RangeStore)
        self._deadline = math.inf

    def stop_at(self, deadline: float) -> None:
        """Make a build that still reads samples after the deadline raise OutOfTime."""
        self._deadline = deadline

    def _run(self, call: script.Call, before: Built, method: str) -> Built:
        output = self.weights.new_path()
        unprinted = {"cache": self._rounded_blocks} if call.name == COMPENSATE else {}
        with collecting() as warnings, ExitStack() as stack:
            if not call.is_checked:
                stack.enter_context(reusing(self._ranges[before.path, method]))
                stack.enter_context(without_repair())
            call.run(str(before.path), str(output), self.calibration.until(self._deadline), **unprinted)
        return Built(output, (*before.calls, call), (*before.notes, *warnings))

    def _float_result(self, call: script.Call, before: Built) -> Built:
        """Run a float pass, or reuse its result. A pass that changes nothing is left out."""
        key = before.path, call.name, repr(call.keywords)
        if key not in self._float_results:
            start = time.monotonic()
            after = self._run(call, before, "")
            if (call.reads_samples or call.name == ROW_SCALES) and filecmp.cmp(before.path, after.path, shallow=False):
                after.path.unlink()
                after = before
            self._float_results[key] = after
            self.seconds_in_float_steps += time.monotonic() - start
        return self._float_results[key]

    def _has_weights_to_store(self, built: Built, call: script.Call) -> bool:
        return has_storable_weights(load(built.path, self.weights).graph, set(call.keywords["exclude"]))

    def _run_all(self, calls: Sequence[script.Call], built: Built, method: str = "") -> Built:
        for call in calls:
            before = built
            if call.name == STORE and call is not calls[0] and not self._has_weights_to_store(before, call):
                continue
            built = self._float_result(call, before) if call.is_float else self._run(call, before, method)
            if before.calls and not before.calls[-1].is_float:
                before.path.unlink()
        return built

    def _prepared(self, recipe: Recipe) -> Built:
        return self._run_all(script.float_calls(recipe, self.preprocess), Built(self.source))

    def float_model(self, recipe: Recipe) -> ModelProto:
        """Return the float model that the recipe quantizes, without its weights."""
        path = self._prepared(recipe).path
        if path not in self._models:
            self._models[path] = self.weights.set_aside(load(path, self.weights))
        return self._models[path]

    def build(self, recipe: Recipe) -> tuple[Recipe, Built]:
        """Build the recipe's model. Return the recipe without the passes that changed nothing, and the result."""
        calls = script.quantizing_calls(recipe, self.float_model(recipe))
        built = self._run_all(calls, self._prepared(recipe), recipe.method)
        done = {call.name for call in built.calls}
        return replace(recipe, passes=tuple(n for n in dict.fromkeys([*recipe.passes, STORE]) if n in done)), built
