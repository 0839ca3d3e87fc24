"""Lets the QNN profile keep a model's opset. Its 16-bit nodes are com.microsoft's, which need no upgrade to opset 21.

Other calls get upstream's upgrade even then, as its result is right.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import bound
from ortquant_fixes.patching.fix import Host, Patch

_IS_KEPT = ContextVar("ortquant_fixes.kept_opset", default=False)


def keeping_opset(is_kept: bool) -> AbstractContextManager[None]:
    """Inside this block, `quantize_static` upgrades a model only as far as 8 bits need."""
    return bound(_IS_KEPT, is_kept)


def _update_opset(proceed: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    return proceed(model, probing.upstream().QuantType.QInt8) if _IS_KEPT.get() else proceed(model, *args, **kwargs)


_UPDATE = seams.seam("quant_utils", "update_opset_version", "model weight_type")
KEPT_OPSET = Host("kept opset", (Patch(_UPDATE, _update_opset, ">=1.23"),))
