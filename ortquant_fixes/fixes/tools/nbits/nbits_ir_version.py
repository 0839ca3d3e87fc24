"""The IR version is raised for new initializers that are not listed as inputs, and for 4-bit types."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph.opsets import admit_new_types, fit_ir_version
from ortquant_fixes.patching.fix import Fix, Kind
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _process(proceed: Any, quantizer: Any) -> None:
    proceed(quantizer)
    model = Request(quantizer).model
    if fit_ir_version(model) | admit_new_types(model):
        log_change(FIX, ["the IR version"])


def _probe() -> bool:
    source = probing.model(calls.ONE_LAYER, 8, 3, w=(32, 32))
    source.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, (32, 32)))
    return calls.is_invalid(calls.quantized(source))


FIX = Fix(
    name="nbits-ir-version",
    kind=Kind.CORRECTNESS,
    fault="The 4-bit quantizers leave the IR version too old for their new initializers.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=seams.around_process(_process),
)
