"""Turn off the memory pattern in calibration sessions of onnxruntime 1.18.

A session plans one block of memory for all tensors, and uses that plan from its second run on. If some node has an
output that nothing reads, 1.18 can put two tensors that are needed at the same time in the same place.
"""

from __future__ import annotations

from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import SESSION_OPTIONS
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime import sessions


def _without_pattern(settings: Any) -> bool:
    settings.enable_mem_pattern = False
    return True


def _probe() -> bool:
    text = "g (float[N, 6] x) => (float[N, 6] y) { a = Tanh(x)  unread = Neg(x)  b = Neg(a)  y = Sub(a, b) }"
    with probing.saved(source := probing.model(text)) as (path, augmented):
        calibrator = seams.upstream().create_calibrator(path, augmented_model_path=augmented)
        # Not the calibrator's own graph: the order of its nodes follows Python's hashes.
        session = sessions.open_in_process(path, calibrator.infer_session.get_session_options())
    first, second = (session.run(None, probing.samples(source)[0])[0] for _ in range(2))
    return bool((first != second).any())


MEMORY_PATTERN = Fix(
    name="memory-pattern",
    fault="Where a node has an output that nothing reads, calibration can overwrite others and record wrong ranges.",
    releases=">=1.18,<1.19",
    probe=_probe,
    cure=(Step(SESSION_OPTIONS, _without_pattern),),
)
