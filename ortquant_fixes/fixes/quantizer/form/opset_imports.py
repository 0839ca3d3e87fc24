"""The quantizer needs the default domain imported exactly once."""

from __future__ import annotations

from onnx import ModelProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where
from ortquant_fixes.patching.fix import Fix, Step

_ANY_OPSET = 13


def _import_once(model: ModelProto, _request: Request) -> bool:
    imports = [entry for entry in model.opset_import if entry.domain in walk.DEFAULT_DOMAINS]
    versions = {entry.version for entry in imports}
    if len(imports) == 1 or len(versions) > 1:
        return False
    remove_where(model.opset_import, lambda entry: entry.domain in walk.DEFAULT_DOMAINS)
    model.opset_import.append(helper.make_opsetid("", max(versions, default=_ANY_OPSET)))
    return False


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    source.opset_import.append(source.opset_import[0])
    return probing.differs(source, probing.dynamic(source))


OPSET_IMPORTS = Fix(
    name="opset-imports",
    fault="A model that imports the default domain twice, or not at all, is refused.",
    probe=_probe,
    cure=(Step(REWRITE, _import_once),),
    report="microsoft/onnxruntime#15563",
)
