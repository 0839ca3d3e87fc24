"""Open the model and the samples of a pass that goes from file to file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import ModelProto

from ortquant_fixes.errors import warn
from ortquant_fixes.graph.weights import Weights, scratch
from ortquant_fixes.samples.inputs import Inputs
from ortquant_fixes.samples.sources import Samples, read_samples
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import ModelSource, load
from ortquant_fixes.storage.overwrites import refuse_overwrites


@dataclass(frozen=True)
class Opened:
    """`model` has its large weights on disk."""

    model: ModelProto
    samples: Samples
    weights: Weights
    source: Path | None
    output: Path

    def save(self, result: ModelProto, external_data: bool, attributes: bool = False) -> None:
        """Write the result. With `attributes`, the tensors in attributes go to the external data file too."""
        external = saving.External(attributes=attributes) if external_data else None
        saving.save(result, self.output, self.weights, external, self.source)


@contextmanager
def opened(
    source: ModelSource, output: str | os.PathLike[str], data: Any, needs_samples: bool = True
) -> Iterator[Opened]:
    path = None if isinstance(source, ModelProto) else Path(source)
    refuse_overwrites([path] if path else [], [data], output=Path(output))
    with scratch() as weights:
        model = weights.set_aside(load(source, weights))
        inputs = Inputs(model)
        samples = read_samples(data, inputs, weights.folder) if needs_samples or data is not None else Samples({})
        yield Opened(model, samples, weights, path, Path(output))
    for notice in inputs.notices:
        warn(notice)
