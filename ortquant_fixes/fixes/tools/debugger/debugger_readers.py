"""`collect_activations` takes the reader that `quantize_static` takes, which needs only `get_next`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.debugger import calls
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _collect(proceed: Any, augmented_model: Any, input_reader: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input_reader, Iterable) and hasattr(input_reader, "get_next"):
        input_reader = iter(input_reader.get_next, None)
    return proceed(augmented_model, input_reader, *args, **kwargs)


def _probe() -> bool:
    return not calls.activations(calls.one_layer(), probing.Reader(probing.samples(calls.one_layer())))


FIX = Fix(
    name="debugger-readers",
    kind=Kind.CORRECTNESS,
    fault="`collect_activations` crashes on a reader that has only `get_next`.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.late(seams.DEBUGGER, "collect_activations", "augmented_model input_reader"), _collect),),
)
