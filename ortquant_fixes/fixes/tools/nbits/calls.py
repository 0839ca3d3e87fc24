"""How probes call the weight-only quantizers."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime.release import release_is

ONE_LAYER = "g (float[4, 32] x) => (float[4, 32] y) { y = MatMul(x, w) }"


def has_rtn() -> bool:
    return release_is(seams.RTN_RELEASES)


def config(algorithm: str, **options: Any) -> Any:
    return getattr(importlib.import_module(seams.NBITS), f"{algorithm}WeightOnlyQuantConfig")(**options)


def quantizer(source: Any, **options: Any) -> Any:
    kind = getattr(importlib.import_module(seams.NBITS), seams.NBITS_CLASS)
    return kind(copy_of(source) if isinstance(source, ModelProto) else source, **{"block_size": 16, **options})


def quantized(source: Any, **options: Any) -> ModelProto:
    tool = quantizer(source, **options)
    tool.process()
    return tool.model.model  # type: ignore[no-any-return]


def as_qdq(source: ModelProto, **options: Any) -> ModelProto:
    return quantized(source, quant_format=probing.upstream().QuantFormat.QDQ, **options)


def by_rtn(source: ModelProto, **options: Any) -> ModelProto:
    return quantized(source, algo_config=config("RTN"), **options)


def is_invalid(result: ModelProto) -> bool:
    """An invalid model raises."""
    onnx.checker.check_model(result, full_check=True)
    return False


def is_far(source: ModelProto, result: ModelProto) -> bool:
    """Farther than four bits explain."""
    feed = probing.samples(source)[0]
    wanted, got = probing.run(source, feed)[0], probing.run(result, feed)[0]
    return not np.linalg.norm(wanted - got) < 0.25 * np.linalg.norm(wanted)
