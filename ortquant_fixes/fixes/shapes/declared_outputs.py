"""The sizes that a model declares for its outputs survive inference."""

from __future__ import annotations

import re
from typing import Any

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.shape_view import View, method
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.types import Dim, dims_of, is_ranked
from ortquant_fixes.patching.fix import Fix, Patch

_FRESH_SYMBOL = re.compile(r"\w+_\d+_o\d+__d\d+")


def _is_better(view: View, declared: Dim, inferred: Dim) -> bool:
    """Whether a declared size says more than the inferred one, which it does only where inference found nothing."""
    if declared is None or not (inferred is None or _FRESH_SYMBOL.search(str(inferred))):
        return False
    return declared >= 0 if isinstance(declared, int) else view.shared.repaired


def _keep_declarations(proceed: Any, inference: Any) -> None:
    view, outputs = View(inference), inference.out_mp_.graph.output
    originals = [copy_of(value) for value in outputs]
    proceed(inference)
    for value, original in zip(outputs, originals, strict=True):
        kind = copy_of(value.type if is_ranked(value.type) or not is_ranked(original.type) else original.type)
        inferred, declared = dims_of(kind) or [], dims_of(original.type) or []
        if len(inferred) == len(declared):
            for axis in range(len(inferred)):
                if _is_better(view, declared[axis], inferred[axis]):
                    kind.tensor_type.shape.dim[axis].CopyFrom(original.type.tensor_type.shape.dim[axis])
        if kind.WhichOneof("value"):
            value.type.CopyFrom(kind)
        if value.name in inference.known_vi_:  # Its value_info entry must not disagree.
            view.type(value.name).CopyFrom(value.type)


def _probe() -> bool:
    text = "g (float[6] x, int64[2] s) => (float[2, 3] y) { y = Reshape(x, s) }"
    return probing.inferred(probing.model(text))["y"] != [2, 3]


DECLARED_OUTPUTS = Fix(
    name="declared-outputs",
    fault="Shape inference erases the sizes that a model declares for its outputs.",
    releases=">=1.16",
    probe=_probe,
    cure=(Patch(method("_update_output_from_vi", ""), _keep_declarations),),
)
