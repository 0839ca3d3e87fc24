"""The float model, as what the outputs of a changed model are held against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from onnx import ModelProto

from ortquant_fixes.accuracy.error import RUINOUS_NOISE, Pair
from ortquant_fixes.accuracy.outputs import with_part_maps
from ortquant_fixes.accuracy.pairing import Pairing
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.exposing import expose
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.runtime.server import Limits, Settings
from ortquant_fixes.runtime.sessions import Feed, Runner

_OPSET_OF_PART_MAPS = 9
Outputs = Mapping[str, Any]


class Reference:
    """`model` has its weights in `weights`. Without `outputs` all count, also the state that is fed back."""

    def __init__(
        self,
        model: ModelProto,
        weights: Weights,
        outputs: Sequence[str] | None = None,
        label: str = "the float model",
        settings: Settings | None = None,
        limits: Limits | None = None,
        also_exposed: Sequence[str] = (),
    ) -> None:
        self.pairing = Pairing(model.graph, outputs)
        self.names = [*self.pairing.names, *self.pairing.state]
        self.ignores_shifts = False  # Whether adding one number to all of an answer's logits is no noise.
        self.maps: dict[str, str] = {}  # For each joined output, the added one that tells its parts apart.
        if self.pairing.parts and (walk.default_opset(model) or 0) >= _OPSET_OF_PART_MAPS:
            model, self.maps = with_part_maps(model, self.pairing.parts)
            fit_ir_version(model)
        if not set(also_exposed) <= {value.name for value in model.graph.output}:
            expose((model := copy_of(model)).graph, also_exposed)
        self._model, self._weights, self._label, self._settings, self._limits = model, weights, label, settings, limits

    @cached_property
    def runner(self) -> Runner:
        """The session, which is opened on first use, as the outputs are often known from calibration."""
        return Runner(self._weights.stage(self._model), self._label, self._settings)

    def run(self, feed: Feed, names: Sequence[str] | None = None, source: str = "A sample") -> dict[str, Any]:
        """Return the outputs that count, or those in `names`, with what `pairs` needs to tell their parts apart."""
        wanted = [*(self.names if names is None else names), *self.maps.values()]
        return self.runner.run(feed, wanted, source, self._limits)

    def pairs(self, feed: Feed, expected: Outputs, actual: Outputs, label: Any = None) -> dict[str, Pair | None]:
        """Return a pair for each output, and for each part as `output[part]`. It is None where the shapes differ."""
        maps = {name: expected[numbers] for name, numbers in self.maps.items()}
        return dict(self.pairing.pairs(feed, expected, actual, maps, label))

    def noise(self, pairs: Mapping[str, Pair | None], state: Mapping[str, Pair] = {}) -> float:
        """Return the sum of the outputs' shares of noise, plus the worst state's. A cache counts only near ruin."""
        in_state = max((pair.noise_share(False) for pair in state.values()), default=0)
        shares = (1.0 if pair is None else pair.noise_share(self.ignores_shifts) for pair in pairs.values())
        return sum(shares) + max(in_state - (RUINOUS_NOISE / 10 if self.pairing.has_cache else 0), 0)
