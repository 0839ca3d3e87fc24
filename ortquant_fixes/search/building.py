"""Build many quantized models from one float model, calibrating once for each method."""

from __future__ import annotations

import contextlib
import io
from pathlib import Path
from typing import Any

from onnx import ModelProto
from onnxruntime import quantization

from ortquant_fixes.fixes.hosts.range_reuse import RangeStore, reusing
from ortquant_fixes.graph import saving
from ortquant_fixes.graph.loading import load
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.progress import progress
from ortquant_fixes.measure.samples import Samples
from ortquant_fixes.search.recipes import Recipe


class _Reader:
    def __init__(self, samples: Samples) -> None:
        self.feeds = iter(progress(samples, "Calibrating"))

    def get_next(self) -> Any:
        return next(self.feeds, None)


class Builder:
    """`model` is the float model that all candidates come from, without its weights; `path` is its file."""

    def __init__(self, source: Path, weights: Weights, calibration: Samples | None, preprocess: bool) -> None:
        self.weights, self.calibration, self.path = weights, calibration, source
        if preprocess:
            self.path = weights.new_path()
            quantization.shape_inference.quant_pre_process(str(source), str(self.path))
        self.model: ModelProto = weights.set_aside(load(self.path, weights))
        self._named_path: Path | None = None
        self._ranges: dict[str, RangeStore] = {}
        # A node can only be excluded by name.
        self.invented_names = set()
        for index, node in enumerate(self.model.graph.node):
            if not node.name:
                node.name = f"{node.op_type}#{index}"
                self.invented_names.add(node.name)

    def needs_names(self, recipe: Recipe) -> bool:
        return not self.invented_names.isdisjoint(recipe.kept_float)

    def build(self, recipe: Recipe) -> Path:
        if self.needs_names(recipe) and self._named_path is None:
            self._named_path = self.weights.new_path()
            saving.save(self.model, self._named_path, self.weights)
        source, output = self._named_path if self.needs_names(recipe) else self.path, self.weights.new_path()
        arguments = recipe.arguments()
        if recipe.dynamic or self.calibration is None:
            quantization.quantize_dynamic(source, output, **arguments)
            return output
        # Upstream's histogram methods print.
        with reusing(self._ranges.setdefault(recipe.method, RangeStore())), contextlib.redirect_stdout(io.StringIO()):
            quantization.quantize_static(source, output, _Reader(self.calibration), **arguments)
        return output
