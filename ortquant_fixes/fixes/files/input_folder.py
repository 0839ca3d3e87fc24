"""Upstream's loader writes `<name>-inferred.onnx` beside the input, and deletes it. Ours only reads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnx import ModelProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.opening import annotated
from ortquant_fixes.graph import weights
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.storage.loading import read


def _load(_proceed: Any, model_path: Path) -> ModelProto:
    with weights.scratch() as store:
        model = annotated(store.set_aside(read(Path(model_path), store)))
        store.bring_all_in(model)
    return model


def _load_a_copy(proceed: Any, model_path: Path, *args: Any, **kwargs: Any) -> Any:
    with weights.scratch() as store:
        return proceed(store.stage(read(Path(model_path), store)), *args, **kwargs)


def _probe() -> bool:
    with probing.saved(probing.model("g (float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=(4, 4))) as paths:
        neighbour = Path(paths[0]).with_name("in-inferred.onnx")
        neighbour.touch()
        seams.upstream().quantize_dynamic(*paths)
        return not neighbour.exists()


INPUT_FOLDER = Fix(
    name="input-folder",
    fault="Quantization writes and deletes a file beside its input.",
    probe=_probe,
    cure=(Patch(seams.LOAD, _load, replaces=True),),
    relies_on=(seams.QUANTIZER.only("generate_identified_filename"),),
    fallback=(Patch(seams.LOAD, _load_a_copy),),
)
