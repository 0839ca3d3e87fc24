"""A misspelt operator type, node name or option is reported."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import onnx
from onnx import ModelProto

from ortquant_fixes.errors import warn_of_unknown
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Mode, Request, dynamic_op_types, static_op_types
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_nodes
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.patching.selection import current

# Optimum and Olive pass these whether or not the release reads them, so they are no slip of the user's.
_CLIENT_OPTIONS = frozenset({"ForceSymmetric", "MinimumRealRange", "TensorQuantOverrides", "extra.Sigmoid.nnapi"})


@functools.cache
def _known_options() -> frozenset[str]:
    """Each release has its own options and no list of them, so they are read from its source."""
    folder = Path(seams.upstream().__file__).parent
    files = [*folder.glob("*quantize*.py"), *folder.glob("operators/*.py")]
    pattern = re.compile(r'"([A-Z][a-z]*[A-Z][A-Za-z0-9]+|extra\.[\w.]+)"')
    return frozenset(name for file in files for name in pattern.findall(file.read_text("utf-8")))


def _check(model: ModelProto, request: Request) -> bool:
    if request.mode is Mode.CALIBRATION:
        return False
    nodes = [*walk.nodes(model.graph), *called_nodes(model)]
    present = {*static_op_types(), *dynamic_op_types(), *(node.op_type for node in nodes)}
    if not present.issuperset(request.op_types.spelt):
        present.update(schema.name for schema in onnx.defs.get_all_schemas())
        warn_of_unknown("operator type", request.op_types.spelt, present)
    if listed := [*request.included.spelt, *request.excluded.spelt]:
        lowered = [node for node in nodes if node.op_type == "Gemm" and request.mode is Mode.DYNAMIC]
        derived = {f"{node.name}_{part}" for node in lowered for part in ("MatMul", "Add", "Transpose")}
        warn_of_unknown("node name", listed, {node.name for node in nodes} | derived)
    # Subclasses and patchers have options of their own.
    if request.extra and _known_options() and not any(map(current().foreign_in, seams.EVERYTHING)):
        ours = {option for fix in current().selection.fixes.values() for option in fix.options}
        warn_of_unknown("extra option", request.extra, _known_options() | _CLIENT_OPTIONS | ours)
    return False


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    return not probing.complains(lambda: probing.dynamic(source, op_types_to_quantize=["Matmul", "MatMul"]), "Matmul")


MISSPELT_OPTIONS = Fix(
    name="misspelt-options",
    kind=Kind.DIAGNOSIS,
    fault="A misspelt operator type, node name or extra option is ignored in silence.",
    probe=_probe,
    cure=(Step(REWRITE, _check),),
    report="huggingface/optimum#1418",
)
