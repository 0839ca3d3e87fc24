"""A key of `calibrate_args` that `get_qdq_config` does not pass on is reported."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.errors import warn_of_unknown
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.tools.seams import CONFIG_RELEASES, QDQ_CONFIG
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.runtime.release import release_is

_PASSED_ON = ("symmetric", "moving_average", "averaging_constant", "max_intermediate_outputs", "percentile")


def _configure(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    warn_of_unknown(
        "key in calibrate_args", bind(proceed, *args, **kwargs).arguments["calibrate_args"] or (), _PASSED_ON
    )
    return proceed(*args, **kwargs)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    return release_is(CONFIG_RELEASES) and not probing.complains(
        lambda: probing.upstream().get_qdq_config(source, None, calibrate_args={"symetric": True}), "symetric"
    )


FIX = Fix(
    name="config-misspelt-arguments",
    kind=Kind.DIAGNOSIS,
    fault="`get_qdq_config` drops an unknown key of `calibrate_args` in silence.",
    releases=CONFIG_RELEASES,
    probe=_probe,
    cure=(Patch(QDQ_CONFIG, _configure),),
    relies_on=(seams.QUANTIZER.only("get_qdq_config"),),
    fallback=(),
)
