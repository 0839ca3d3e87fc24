"""A model of IR version 3 stays valid, though the new initializers are not listed as inputs."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Kind
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _process(proceed: Any, quantizer: Any) -> None:
    proceed(quantizer)
    if fit_ir_version(Request(quantizer).model):
        log_change(FIX, ["the IR version"])


def _probe() -> bool:
    source = probing.model(calls.ONE_LAYER, 8, 3, w=(32, 32))
    source.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, (32, 32)))
    return calls.is_invalid(calls.quantized(source))


FIX = Fix(
    name="nbits-ir-version",
    kind=Kind.CORRECTNESS,
    fault="The 4-bit quantizers make an invalid model of one with IR version 3.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=seams.around_process(_process),
)
