"""The names of the tools' modules, and the functions in them that several fixes patch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ortquant_fixes.patching.fix import Code, Patch, Seam
from ortquant_fixes.runtime.release import release_is

_PACKAGE = "onnxruntime.quantization"
_IS_RENAMED = release_is(">=1.22")
NBITS = f"{_PACKAGE}.matmul_nbits_quantizer" if _IS_RENAMED else f"{_PACKAGE}.matmul_4bits_quantizer"
NBITS_CLASS = "MatMulNBitsQuantizer" if _IS_RENAMED else "MatMul4BitsQuantizer"
BNB4 = f"{_PACKAGE}.matmul_bnb4_quantizer"
# Earlier releases import RTN and GPTQ from the neural_compressor package.
RTN_RELEASES = ">=1.23"
RTN = f"{_PACKAGE}.neural_compressor.weight_only"
RTN_MODEL = f"{_PACKAGE}.neural_compressor.onnx_model"
QNN = f"{_PACKAGE}.execution_providers.qnn.preprocess"
FUSION = f"{_PACKAGE}.fusions.fusion"
GELU = f"{_PACKAGE}.fusions.fusion_gelu"
LAYER_NORM = f"{_PACKAGE}.fusions.fusion_layernorm"
LP_NORM = f"{_PACKAGE}.execution_providers.qnn.fusion_lpnorm"
SPACE_TO_DEPTH = f"{_PACKAGE}.execution_providers.qnn.fusion_spacetodepth"
CONFIG_RELEASES = ">=1.20.1"
QDQ_CONFIG = Seam(f"{_PACKAGE}.quantize", "get_qdq_config", "model_input")
RUNNER_RELEASES = ">=1.22"
RUNNER = f"{_PACKAGE}.static_quantize_runner"
DEBUGGER = f"{_PACKAGE}.qdq_loss_debug"
FLOAT16 = "onnxruntime.transformers.float16"

MODULES = (
    *(NBITS, BNB4, RTN, RTN_MODEL),
    *(QNN, FUSION, GELU, LAYER_NORM, LP_NORM, SPACE_TO_DEPTH),
    *(RUNNER, DEBUGGER, FLOAT16),
)
# A subclass or a patch that overrides these may quantize nodes and tensors that upstream cannot.
BLOCK_WRITERS = Code((NBITS, BNB4)).only(
    *("_process_subgraph", "int4_quant_algo", "quantize", "quantize_matmul", "quantize_gather"),
    *("qbits_block_quant", "int4_block_quant", "bnb4_block_quant", "_bnb4_matmul_node_weight"),
)


def late(module: str, path: str, parameters: str = "") -> Seam:
    """Return the seam of a function that is patched only once the user's program imports its module."""
    return Seam(module, path, parameters, is_late=True)


NBITS_PROCESS = late(NBITS, f"{NBITS_CLASS}.process")
FUSE_LAYER_NORM = late(LAYER_NORM, "FusionLayerNormalization.fuse")


def around_process(around: Callable[[Any, Any], None]) -> tuple[Patch, Patch]:
    """Return patches that run `around` around the `process` method of both weight-only quantizers."""
    return Patch(NBITS_PROCESS, around), Patch(late(BNB4, "MatMulBnb4Quantizer.process"), around)
