"""Subclasses of onnxruntime's classes with the fixes built in, for programs that want nothing else patched."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import seams
from ortquant_fixes.fixes.catalogue import INSTALLER
from ortquant_fixes.fixes.hosts.shape_loop import infer
from ortquant_fixes.fixes.quantizer.biases import NameGenerator
from ortquant_fixes.patching.installer import fixed_subclass
from ortquant_fixes.runtime import release

_Inference: Any = fixed_subclass(seams.upstream("tools.symbolic_shape_infer").SymbolicShapeInference, INSTALLER)
_Quantizer: Any = fixed_subclass(seams.upstream().QDQQuantizer, INSTALLER)
_Model: Any = fixed_subclass(
    seams.upstream("quantization.onnx_model").ONNXModel, INSTALLER, "save_model_to_file", "topological_sort"
)


class SymbolicShapeInference(_Inference):  # type: ignore[misc]
    """Works like onnxruntime's SymbolicShapeInference, with the shape fixes."""

    @classmethod
    def infer_shapes(cls, in_mp: ModelProto, *args: Any, **kwargs: Any) -> ModelProto:
        """Return an annotated copy. The other arguments are upstream's."""
        return INSTALLER.call_with_fixes(infer, cls, in_mp, *args, **kwargs)


class QDQQuantizer(_Quantizer):  # type: ignore[misc]
    """Works like onnxruntime's QDQQuantizer, with the fixes. For `name_generator`, see `set_name_generator`."""

    def __init__(self, *args: Any, name_generator: NameGenerator | None = None, **kwargs: Any) -> None:
        if not release.release_is(release.QUANTIZER_RELEASES):
            raise OrtQuantError(f"The quantizer's fixes need onnxruntime 1.18 or later, not {release.version()}.")
        if name_generator is not None:
            self.name_generator = name_generator
        super().__init__(*args, **kwargs)
        self.model.__class__ = _Model
