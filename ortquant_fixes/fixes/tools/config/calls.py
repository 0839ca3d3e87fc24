"""How probes call static_quantize_runner."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.runtime.release import release_is


def has_runner() -> bool:
    return release_is(seams.RUNNER_RELEASES)


def one_layer() -> ModelProto:
    return probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))


def lay_out(source: ModelProto, path: str) -> None:
    """Save the model, and beside it its samples as the runner reads them."""
    for number, feed in enumerate(probing.samples(source)):
        folder = Path(path).with_name(f"test_data_set_{number}")
        folder.mkdir(parents=True, exist_ok=True)
        for index, values in enumerate(feed.values()):
            onnx.save_tensor(numpy_helper.from_array(values), folder / f"input_{index}.pb")
    onnx.save(source, path)


def run(source: ModelProto, *flags: Any, path: str = "model/in.onnx") -> ModelProto:
    """Works in the current folder."""
    lay_out(source, path)
    arguments, sys.argv = sys.argv, ["static_quantize_runner", "-i", path, "-o", "out.onnx", *flags]
    try:
        importlib.import_module(seams.RUNNER).main()
    finally:
        sys.argv = arguments
    return onnx.load("out.onnx")
