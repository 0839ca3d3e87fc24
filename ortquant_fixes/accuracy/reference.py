"""The float model, as what the outputs of a changed model are held against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto

from ortquant_fixes.accuracy.error import RUINOUS_NOISE, Pair
from ortquant_fixes.accuracy.outputs import with_part_maps
from ortquant_fixes.accuracy.pairing import Pairing
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.runtime.running import Feed, Runner, settings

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
        threads: int = 1,
    ) -> None:
        self.pairing = Pairing(model.graph, outputs)
        self.names = [*self.pairing.names, *self.pairing.state]
        self.ignores_shifts = False  # Whether adding one number to all of an answer's logits is no noise.
        self.maps: dict[str, str] = {}  # For each joined output, the added one that tells its parts apart.
        if self.pairing.parts and (walk.default_opset(model) or 0) >= _OPSET_OF_PART_MAPS:
            model, self.maps = with_part_maps(model, self.pairing.parts)
            fit_ir_version(model)
        self.runner = Runner(weights.stage(model), label, settings(threads=threads))

    def run(self, feed: Feed, names: Sequence[str] | None = None, source: str = "A sample") -> dict[str, Any]:
        """The outputs that count, or those in `names`, with what `pairs` needs to tell their parts apart."""
        return self.runner.run(feed, [*(self.names if names is None else names), *self.maps.values()], source)

    def pairs(self, feed: Feed, expected: Outputs, actual: Outputs, label: Any = None) -> dict[str, Pair | None]:
        """By output, and by part as `output[part]`. None stands for an output whose shape is not float's."""
        maps = {name: expected[numbers] for name, numbers in self.maps.items()}
        return dict(self.pairing.pairs(feed, expected, actual, maps, label))

    def noise(self, pairs: Mapping[str, Pair | None], state: Mapping[str, Pair] = {}) -> float:
        """The sum of their shares of noise. The worst state adds its own; a cache only what brings it near ruin."""
        in_state = max((pair.noise_share(False) for pair in state.values()), default=0)
        shares = (1.0 if pair is None else pair.noise_share(self.ignores_shifts) for pair in pairs.values())
        return sum(shares) + max(in_state - (RUINOUS_NOISE / 10 if self.pairing.has_cache else 0), 0)
