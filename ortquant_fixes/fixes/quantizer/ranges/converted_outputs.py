"""A `convert` override works on a tensor that no quantized node reads, such as an output."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.patching.fix import Fix, Patch


def _with_no_readers(proceed: Any, quantizer: Any, tensor_name: str, *args: Any, **kwargs: Any) -> Any:
    quantizer.tensor_to_its_receiving_nodes.setdefault(tensor_name, [])
    return proceed(quantizer, tensor_name, *args, **kwargs)


def _probe() -> bool:
    source, types = (
        probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4)),
        seams.upstream().QuantType,
    )
    overrides = {"y": [{"quant_type": types.QUInt8, "convert": {"quant_type": types.QInt8}}]}
    return probing.differs(source, probing.static(source, extra_options={"TensorQuantOverrides": overrides}))


CONVERTED_OUTPUTS = Fix(
    name="converted-outputs",
    fault="A `convert` override on an output raises KeyError.",
    releases=">=1.18,<1.19",
    probe=_probe,
    cure=(Patch(seams.qdq("_add_qdq_ops_for_converted_activation", "tensor_name"), _with_no_readers),),
)
