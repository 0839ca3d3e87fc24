"""Fixes for onnxruntime's quantization tools. `import ortquant_fixes.apply` turns them on; docs/api.md has the rest."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ortquant_fixes.errors import OrtQuantError, OrtQuantWarning

if TYPE_CHECKING:
    from ortquant_fixes.fixes.quantizer.biases import set_name_generator
    from ortquant_fixes.fixes.subclasses import QDQQuantizer, SymbolicShapeInference
    from ortquant_fixes.measure.comparison import compare
    from ortquant_fixes.measure.results import CompareResult, QuantizeResult
    from ortquant_fixes.passes.bias_correction import correct_bias
    from ortquant_fixes.passes.blocks.quantization import quantize_blocks
    from ortquant_fixes.passes.equalization.equalize import Equalization, equalize
    from ortquant_fixes.patching.gate import FixStatus
    from ortquant_fixes.patching.installer import Installer
    from ortquant_fixes.runtime.sessions import register_custom_ops_library
    from ortquant_fixes.samples.recording import record
    from ortquant_fixes.search.entry_point import quantize_to_target
    from ortquant_fixes.search.int8_storage import quantize_embeddings

__version__ = "0.4.0"
__all__ = [
    "CompareResult",
    "Equalization",
    "FixStatus",
    "OrtQuantError",
    "OrtQuantWarning",
    "QDQQuantizer",
    "QuantizeResult",
    "SymbolicShapeInference",
    "compare",
    "correct_bias",
    "equalize",
    "install",
    "quantize_blocks",
    "quantize_embeddings",
    "quantize_to_target",
    "record",
    "register_custom_ops_library",
    "set_name_generator",
    "status",
    "uninstall",
]
# These load onnx and onnxruntime, so they are imported on first use.
_LAZY = {
    "CompareResult": "measure.results",
    "Equalization": "passes.equalization.equalize",
    "FixStatus": "patching.gate",
    "QDQQuantizer": "fixes.subclasses",
    "QuantizeResult": "measure.results",
    "SymbolicShapeInference": "fixes.subclasses",
    "compare": "measure.comparison",
    "correct_bias": "passes.bias_correction",
    "equalize": "passes.equalization.equalize",
    "quantize_blocks": "passes.blocks.quantization",
    "quantize_embeddings": "search.int8_storage",
    "quantize_to_target": "search.entry_point",
    "record": "samples.recording",
    "register_custom_ops_library": "runtime.sessions",
    "set_name_generator": "fixes.quantizer.biases",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def _installer() -> Installer:
    from ortquant_fixes.fixes.catalogue import INSTALLER

    return INSTALLER


def install(only: Iterable[str] | None = None, skip: Iterable[str] | None = None) -> None:
    """Turn on the fixes that the installed onnxruntime needs. Each call replaces the earlier choice."""
    _installer().install(only, skip)


def uninstall() -> None:
    """Put onnxruntime back as it was."""
    _installer().uninstall()


def status() -> list[FixStatus]:
    """Return each fix, with whether it is on and why."""
    return _installer().status()
