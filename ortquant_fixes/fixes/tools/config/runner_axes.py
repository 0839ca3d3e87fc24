"""The axis of `--op_per_channel_axis` is read as a number."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.config import calls
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _parse(proceed: Any) -> Any:
    arguments = proceed()
    try:
        arguments.op_per_channel_axis = [[op_type, int(axis)] for op_type, axis in arguments.op_per_channel_axis]
    except ValueError:
        raise OrtQuantError("--op_per_channel_axis takes an operator type and a number, such as `MatMul 1`.") from None
    return arguments


def _probe() -> bool:
    flags = "--per_channel", "--op_per_channel_axis", "MatMul", "1"
    return calls.has_runner() and probing.differs(calls.one_layer(), calls.run(calls.one_layer(), *flags))


FIX = Fix(
    name="runner-axes",
    kind=Kind.CORRECTNESS,
    fault="`static_quantize_runner` crashes on `--op_per_channel_axis`.",
    releases=seams.RUNNER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.late(seams.RUNNER, "parse_arguments"), _parse),),
)
