"""What `compare` and `quantize_to_target` return. The fields are those of the JSON; docs/verdict.md describes them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ortquant_fixes.accuracy.tracing import TensorError


@dataclass
class Advice:
    cause: str
    cure: str
    arguments: dict[str, Any]  # The cure, for onnxruntime's quantizer.


@dataclass
class ModelSummary:
    """One model of a folder. `path` counts from that folder."""

    path: str
    float_bytes: int
    quantized_bytes: int
    recipe: str = ""


@dataclass
class ChangedAnswer:
    """An answer of an application that differs from float's. `input` is the input's number, from 0."""

    input: int
    expected: str
    actual: str


@dataclass
class Comparison:
    float_bytes: int
    quantized_bytes: int
    quantized_nodes: int
    float_nodes: int
    samples: int = 0
    agreement: dict[str, dict[str, float | None]] = field(default_factory=dict)
    speedup: float | None = None
    tensors: list[TensorError] = field(default_factory=list)  # In the order of the network.
    worst_tensors: list[TensorError] = field(default_factory=list)
    absurd_scales: dict[str, str] = field(default_factory=dict)
    unfused_nodes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    speedup_interval: list[float] | None = None
    profile: str = "cpu"
    broken_rules: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)  # How the outputs were read.
    ruined_outputs: dict[str, str] = field(default_factory=dict)  # Among those that the target's metric does not fit.
    saturating_nodes: int = 0
    saturated_elsewhere: dict[str, float] = field(default_factory=dict)  # A layer's SQNR without VNNI.
    advice: list[Advice] = field(default_factory=list)
    measured_on: str = ""  # For another device than this machine: whether the CPU or an emulator ran the samples.
    models: list[ModelSummary] = field(default_factory=list)  # Of a folder.
    changed_answers: list[ChangedAnswer] = field(default_factory=list)  # The worst first.

    @property
    def worst_cosine(self) -> float | None:
        return min(
            (cosine for each in self.agreement.values() if (cosine := each.get("cosine")) is not None), default=None
        )


@dataclass(kw_only=True)
class CompareResult:
    ok: bool
    verdict: str
    outcome: str | None = None
    target: str | None = None
    target_value: float | None = None
    score: float | None = None
    bound: float | None = None
    samples_needed: int | None = None
    comparison: Comparison


@dataclass
class CandidateSummary:
    recipe: str
    score: float | None
    speedup: float | None
    chosen: bool
    bound: float | None = None
    speedup_interval: list[float] | None = None
    bytes: int = 0


@dataclass(kw_only=True)
class QuantizeResult(CompareResult):
    recipe: str
    float_reasons: dict[str, int]
    script: str
    calibration_samples: list[int]
    candidates: list[CandidateSummary]
    objective: str = "speed"
    selection_samples: list[int] = field(default_factory=list)
