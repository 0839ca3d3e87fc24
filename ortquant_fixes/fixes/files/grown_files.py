"""Preprocessing that makes a model much larger says so, and names the tensors that it has added."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto

from ortquant_fixes.errors import listing
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.pipeline import AFTER, Run
from ortquant_fixes.graph.layers import file_size, stored_sizes
from ortquant_fixes.patching.fix import Fix, Kind, Step

_MOST_GROWTH = 0.5
_LEAST_BYTES = 2**16  # A smaller gain matters to no one.


def _report(model: ModelProto, run: Run) -> ModelProto:
    before, after = stored_sizes(run.source.graph), stored_sizes(model.graph)
    gain = after.total() - before.total()
    if gain > _LEAST_BYTES and gain > _MOST_GROWTH * (size := file_size(run.source)):
        added = listing([repr(name) for name, _ in (after - before).most_common()], 3)
        run.notes.append(
            f"The result is larger, at {file_size(model) / size:.1f} times the size, as it stores tensors that the "
            f"model used to compute: {added}. With skip_optimization=True they stay computed."
        )
    return model


def _probe() -> bool:
    text = "g (float[1, 256] x) => (float[1, 256] y) { table = Mul(rows, columns)  y = MatMul(x, table) }"
    steps = np.arange(256, dtype=np.float32)
    source = probing.model(text, rows=steps[:, None], columns=steps[None])
    return not probing.complains(lambda: probing.preprocessed(source), "larger")


GROWN_FILES = Fix(
    name="grown-files",
    kind=Kind.DIAGNOSIS,
    fault="Preprocessing stores a table that the model computed, and the file grows severalfold without a word.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(AFTER, _report),),
)
