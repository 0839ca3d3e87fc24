"""A misspelt operator type, node name or option is reported, and so is a run that quantized nothing."""

from __future__ import annotations

import difflib
import functools
import re
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

import onnx
from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantWarning, listing, warn
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.range_reuse import own_options
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.planning import FINISH, PLAN
from ortquant_fixes.fixes.quantizer.preparation import PREPARE, Mode, Request, static_op_types
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_nodes
from ortquant_fixes.patching.fix import Fix, Step

_QUANTIZED_OP = re.compile(r"[qQ]uantize|Integer|^Q[A-Z]")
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
    by_lower = {name.lower(): name for name in known} if unknown else {}
    for index, name in enumerate(unknown):
        nearest = difflib.get_close_matches(name.lower(), by_lower, 1) if index < _MOST_SUGGESTIONS else []
        unknown[index] = repr(name) + "".join(f" (did you mean {by_lower[match]!r}?)" for match in nearest)
    if unknown:
        warn(f"Unknown {kind}, which has no effect: {listing(unknown, _MOST_SUGGESTIONS)}.")


def _check(model: ModelProto, request: Request) -> bool:
    if request.mode is Mode.CALIBRATION:
        return False
    nodes = [*walk.nodes(model.graph), *called_nodes(model)]
    present = {*static_op_types(), *Request(Mode.DYNAMIC, ()).op_types, *(node.op_type for node in nodes)}
    if not present.issuperset(request.named_op_types):
        present.update(schema.name for schema in onnx.defs.get_all_schemas())
        _report("operator type", request.named_op_types, present)
    if listed := [*request.included, *request.excluded]:
        lowered = [node for node in nodes if node.op_type == "Gemm" and request.mode is Mode.DYNAMIC]
        derived = {f"{node.name}_{part}" for node in lowered for part in ("MatMul", "Add", "Transpose")}
        _report("node name", listed, {node.name for node in nodes} | derived)
    if request.extra and _known_options():
        _report("extra option", request.extra, _known_options() | own_options())
    return False


def _quantized_nodes(plan: Plan) -> int:
    return sum(bool(_QUANTIZED_OP.search(node.op_type)) for node in walk.nodes(plan.graph))


def _count_before(plan: Plan) -> None:
    plan.state[FIX.name] = _quantized_nodes(plan)


def _notice_nothing(plan: Plan) -> None:
    if _quantized_nodes(plan) == plan.state[FIX.name]:
        asked = listing(sorted(map(repr, plan.quantizer.op_types_to_quantize)))
        present = listing(sorted({repr(node.op_type) for node in plan.graph.node}))
        plan.note("Nothing was quantized", f"the operator types asked for are {asked}, and the model has {present}")


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        probing.dynamic(source, op_types_to_quantize=["Matmul"])
    return not any(each.category is OrtQuantWarning for each in caught)


FIX = Fix(
    name="unknown-options",
    fault="A misspelt operator type, node name or extra option is ignored, and the float model comes back in silence.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    steps=(Step(PREPARE, _check), Step(PLAN, _count_before), Step(FINISH, _notice_nothing)),
)
