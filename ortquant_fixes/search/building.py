"""Build many quantized models from one float model. Each float step, and each calibration, is done once."""

from __future__ import annotations

import filecmp
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

import ortquant_fixes
from ortquant_fixes.errors import collecting
from ortquant_fixes.fixes.hosts.range_reuse import RangeStore, reusing
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.samples import Samples
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.search import program
from ortquant_fixes.search.recipes import EQUALIZE, Recipe
from ortquant_fixes.storage.loading import load


class _Reader:
    def __init__(self, samples: Samples) -> None:
        self.feeds = iter(progress(samples, "Calibrating"))

    def get_next(self) -> Any:
        return next(self.feeds, None)


@dataclass(frozen=True)
class Built:
    path: Path
    steps: tuple[program.Step, ...] = ()
    notes: tuple[str, ...] = ()  # The steps' warnings.


class Builder:
    def __init__(self, source: Path, weights: Weights, calibration: Samples, preprocess: bool) -> None:
        self.source, self.weights, self.calibration, self.preprocess = source, weights, calibration, preprocess
        self.seconds_in_float_steps = 0.0
        self._float_results: dict[tuple[Path, str], Built] = {}
        self._models: dict[Path, ModelProto] = {}
        self._ranges: dict[tuple[Path, str], RangeStore] = defaultdict(RangeStore)

    def _run(self, step: program.Step, before: Built, method: str) -> Built:
        output = self.weights.new_path()
        code = "\n".join([program.COMMON_IMPORT, *step.imports, step.code("source", "output")])
        names = {"source": str(before.path), "output": str(output), "feeds": self.calibration, "Reader": _Reader}
        with collecting() as warnings, reusing(self._ranges[before.path, method]):
            exec(compile(code, f"<{step.name}>", "exec"), {"ortquant_fixes": ortquant_fixes, **names})
        return Built(output, (*before.steps, step), before.notes if step.is_quiet else (*before.notes, *warnings))

    def _float_result(self, step: program.Step, before: Built) -> Built:
        """A pass that changes nothing is left out."""
        key = before.path, step.code("source", "output")
        if key not in self._float_results:
            start = time.monotonic()
            after = self._run(step, before, "")
            if step.reads_samples and filecmp.cmp(before.path, after.path, shallow=False):
                after.path.unlink()
                after = before
            self._float_results[key] = after
            self.seconds_in_float_steps += time.monotonic() - start
        return self._float_results[key]

    def _run_all(self, steps: Sequence[program.Step], built: Built, method: str = "") -> Built:
        for step in steps:
            before = built
            built = self._float_result(step, before) if step.is_float else self._run(step, before, method)
            if before.steps and not before.steps[-1].is_float:
                before.path.unlink()
        return built

    def _prepared(self, recipe: Recipe) -> Built:
        return self._run_all(program.float_steps(recipe, self.preprocess), Built(self.source))

    def float_model(self, recipe: Recipe) -> ModelProto:
        """What the recipe quantizes, without its weights. It gives the user's float results."""
        path = self._prepared(recipe).path
        if path not in self._models:
            self._models[path] = self.weights.set_aside(load(path, self.weights))
        return self._models[path]

    def has_yet_to_equalize(self, recipe: Recipe) -> bool:
        return EQUALIZE in recipe.passes and not any("equalize" in code for _, code in self._float_results)

    def build(self, recipe: Recipe) -> tuple[Recipe, Built]:
        """The recipe comes back without the passes that changed nothing."""
        steps = program.quantizing_steps(recipe, self.float_model(recipe))
        built = self._run_all(steps, self._prepared(recipe), recipe.method)
        done = {step.name for step in built.steps}
        return replace(recipe, passes=tuple(name for name in recipe.passes if name in done)), built
