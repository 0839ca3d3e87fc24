"""An input that is also an output is not quantized as an output, which would define it a second time."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change


def _hide_passed_inputs(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    graph = quantizer.model.graph()
    inputs = quantizer.model.get_non_initializer_inputs()
    hidden = [(index, copy_of(value)) for index, value in enumerate(graph.output) if value.name in inputs]
    log_change(PASSED_INPUTS, (f"output {value.name!r}" for _, value in hidden))
    for index, _ in reversed(hidden):
        del graph.output[index]
    try:
        return proceed(quantizer, *args, **kwargs)
    finally:
        for index, value in hidden:
            graph.output.insert(index, value)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y, float[2, 4] x) { y = MatMul(x, w) }", w=(4, 4))
    return probing.differs(source, probing.static(source))


PASSED_INPUTS = Fix(
    name="passed-inputs",
    fault="An input that is also an output makes the QDQ model invalid.",
    probe=_probe,
    cure=(Patch(seams.qdq("quantize_model"), _hide_passed_inputs),),
)
