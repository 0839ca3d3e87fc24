"""A misspelt operator type, node name or option is reported."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import onnx
from onnx import ModelProto

from ortquant_fixes.errors import listing, warn
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Mode, Request, dynamic_op_types, static_op_types
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_nodes
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.patching.selection import current
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_MOST_SUGGESTIONS = 5


@functools.cache
def _known_options() -> frozenset[str]:
    """Each release has its own options and no list of them, so they are read from its source."""
    folder = Path(probing.upstream().__file__).parent
    files = [*folder.glob("*quantize*.py"), *folder.glob("operators/*.py")]
    pattern = re.compile(r'"([A-Z][a-z]*[A-Z][A-Za-z0-9]+|extra\.[\w.]+)"')
    return frozenset(name for file in files for name in pattern.findall(file.read_text("utf-8")))


def _report(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    unknown = [str(name) for name in dict.fromkeys(given) if name not in known]
    if not unknown:
        return
    by_lower = {name.lower(): name for name in known}
    entries = [repr(name) for name in unknown]
    for index, name in enumerate(unknown[:_MOST_SUGGESTIONS]):
        if nearest := difflib.get_close_matches(name.lower(), by_lower, 1):
            entries[index] += f" (did you mean {by_lower[nearest[0]]!r}?)"
    warn(f"Unknown {kind}, which has no effect: {listing(entries, _MOST_SUGGESTIONS)}.")


def _check(model: ModelProto, request: Request) -> bool:
    if request.mode is Mode.CALIBRATION:
        return False
    nodes = [*walk.nodes(model.graph), *called_nodes(model)]
    present = {*static_op_types(), *dynamic_op_types(), *(node.op_type for node in nodes)}
    if not present.issuperset(request.op_types.spelt):
        present.update(schema.name for schema in onnx.defs.get_all_schemas())
        _report("operator type", request.op_types.spelt, present)
    if listed := [*request.included.spelt, *request.excluded.spelt]:
        lowered = [node for node in nodes if node.op_type == "Gemm" and request.mode is Mode.DYNAMIC]
        derived = {f"{node.name}_{part}" for node in lowered for part in ("MatMul", "Add", "Transpose")}
        _report("node name", listed, {node.name for node in nodes} | derived)
    # Subclasses and patchers have options of their own.
    if request.extra and _known_options() and not any(map(current().foreign_in, seams.EVERYTHING)):
        ours = {option for fix in current().selection.fixes.values() for option in fix.options}
        _report("extra option", request.extra, _known_options() | ours)
    return False


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    return not probing.complains(lambda: probing.dynamic(source, op_types_to_quantize=["Matmul", "MatMul"]), "Matmul")


FIX = Fix(
    name="misspelt-options",
    kind=Kind.DIAGNOSIS,
    fault="A misspelt operator type, node name or extra option is ignored in silence.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(REWRITE, _check),),
    report="huggingface/optimum#1418",
)
