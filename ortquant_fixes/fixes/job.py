"""What the steps of one `quantize_static` or `quantize_dynamic` call share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from onnx import ModelProto

from ortquant_fixes.graph.weights import Weights

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    weights: Weights
    source: Path | None  # The user's file.
    model: ModelProto  # Prepared, and without its large weights.
    path: Path  # Where upstream is told to find it.
    options: dict[str, Any]  # The extra options.
    # Whether calibration sees all samples in one call, and its histograms are never shown to anyone.
    ranges_only: bool


JOB: ContextVar[Job | None] = ContextVar("ortquant_fixes.job", default=None)


@contextmanager
def bound(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
