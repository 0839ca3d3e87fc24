"""Each tensor override is checked. Upstream stops after the first, and knows no list of keys."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.errors import listing, warn, warn_of_unknown
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_KEYS = ("quant_type", "axis", "scale", "zero_point", "symmetric", "reduce_range", "rmin", "rmax", "convert")


def _complaint(table: Any, name: str, quantizer: Any) -> str | None:
    alone = type(table)({name: table.overrides[name]})
    activation_type = next(
        (kind for kind in probing.upstream().QuantType if kind.tensor_type == quantizer.activation_qType), None
    )
    is_valid, complaint = alone.is_valid(quantizer.initializers, {name}, activation_type)
    return None if is_valid else f"{name!r} ({complaint})"


def _construct(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> None:
    proceed(quantizer, *args, **kwargs)
    table, model = quantizer.tensor_quant_overrides, quantizer.model.model
    if not table.overrides or model.producer_name == "onnx-quantizer":  # That wraps a subgraph.
        return
    known = Names.of_values(model.graph).taken
    warn_of_unknown("tensor in the overrides", table.overrides, known)
    entries = [entry for each in table.overrides.values() for entry in each if isinstance(entry, dict)]
    warn_of_unknown("key in the overrides", (key for entry in entries for key in entry), _KEYS)
    in_main_graph = (
        name for name in table.overrides if name in quantizer.initializers or name in quantizer.value_infos
    )
    if complaints := list(filter(None, (_complaint(table, name, quantizer) for name in in_main_graph))):
        warn(f"These overrides are not valid, and may have no effect: {listing(complaints)}.")


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    options = {"TensorQuantOverrides": {"x": [{"symmetric": True}], "logitz": [{"symmetric": True}]}}
    return not probing.complains(lambda: probing.static(source, extra_options=options), "logitz")


FIX = Fix(
    name="misspelt-overrides",
    kind=Kind.DIAGNOSIS,
    fault="Only the first tensor override is checked, so a misspelt tensor or key is ignored in silence.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.base("__init__"), _construct),),
    relies_on=(seams.QUANTIZER.only("is_valid", "_is_valid_per_tensor", "_is_valid_per_channel"),),
    yields_to=seams.NODE_WRITERS,
    fallback=(),
)
