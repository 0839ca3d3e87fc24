"""A preprocessed model and its data appear whole or not at all."""

from __future__ import annotations

from pathlib import Path

from onnx import ModelProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.pipeline import WRITE, Run
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.storage import saving


def _write(model: ModelProto, path: Path, external: saving.External | None, run: Run) -> None:
    saving.save(model, path, run.weights, external, run.path)


def _probe() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=(32, 32))
    with probing.saved(source) as paths:
        for _ in range(2):
            seams.upstream("quantization.shape_inference").quant_pre_process(*paths, save_as_external_data=True)
        return Path(paths[1]).with_name("w").stat().st_size > 32 * 32 * 4


PREPROCESS_OUTPUTS = Fix(
    name="preprocess-outputs",
    fault="Preprocessing writes straight into its output files, so a failure spoils them and a rerun doubles the data.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(WRITE, _write),),
)
