"""`bits` is obeyed or refused, whichever algorithm runs. Another argument that `algo_config` overrules is reported."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.errors import OrtQuantError, listing, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.fixes.tools.nbits.request import Request
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.runtime.release import release_is

_DEFAULTS = {"bits": 4, "block_size": 128, "is_symmetric": False, "accuracy_level": None}
_WRITABLE = {"DEFAULT": (2, 4, 8), "HQQ": (2, 4, 8), "RTN": (4, 8), "k_quant": (4, 8), "GPTQ": (4,)}


def _require_writable(request: Request, bits: int) -> None:
    writable = (4,) if request.is_qdq else _WRITABLE[request.algorithm]
    if bits not in writable:
        writer = "The QDQ format" if request.is_qdq else f"The algorithm {request.algorithm}"
        raise OrtQuantError(
            f"{writer} cannot store weights with bits={bits}. Ask for {' or '.join(map(str, writable))} bits, "
            "or use the default algorithm and the QOperator format."
        )


def _warn_of_overruled(request: Request) -> None:
    given = {name: getattr(request.quantizer, name, default) for name, default in _DEFAULTS.items()}
    overruled = [
        f"{name}={value}"
        for name, value in given.items()
        if value not in (_DEFAULTS[name], getattr(request.config, name, value))
    ]
    if overruled:
        warn(f"algo_config has settings of its own, so these have no effect: {listing(overruled)}. Set them there.")


def _process(proceed: Any, quantizer: Any) -> None:
    request = Request(quantizer)
    if not request.is_known:
        proceed(quantizer)
        return
    # Either place may have been left at its default of 4.
    bits = getattr(quantizer, "bits", 4) if request.bits == 4 else request.bits
    _require_writable(request, bits)
    if not request.has_own_blocks:
        proceed(quantizer)
        return
    request.config.bits = bits
    try:
        _warn_of_overruled(request)
        proceed(quantizer)
    finally:
        request.config.bits = request.bits


def _settings_by_node(proceed: Any, quantizer: Any) -> Any:
    settings, request = proceed(quantizer), Request(quantizer)
    for name, entry in settings.items() if request.bits != 4 else ():
        entry["bits"] = request.per_node.get(name, {}).get("bits", request.bits)
    return settings


def _probe() -> bool:
    if release_is("<1.22"):  # Only HQQ has bits.
        return False
    config = calls.config("Default", bits=8, quant_format=probing.upstream().QuantFormat.QDQ)
    try:
        result = calls.quantized(probing.model(calls.ONE_LAYER, 21, 10, w=(32, 32)), algo_config=config)
    except ValueError:
        return False
    return probing.lacks(result, "DequantizeLinear")


FIX = Fix(
    name="nbits-bits",
    kind=Kind.CORRECTNESS,
    fault="`bits` is ignored beside an `algo_config`, and 8 bits in the QDQ format leave the model in float.",
    releases=">=1.22",
    probe=_probe,
    cure=(
        Patch(seams.NBITS_PROCESS, _process),
        Patch(seams.late(seams.NBITS, f"{seams.NBITS_CLASS}._generate_q4_node_config"), _settings_by_node),
    ),
    yields_to=(seams.BLOCK_WRITERS,),
    fallback=(),
)
