"""Helpers for probes, which are the small tests that show whether the installed onnxruntime has a fix's fault.

They call upstream's entry points, so whichever fixes are installed take effect.
"""

from __future__ import annotations

import io
import logging
import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto, helper, numpy_helper

from ortquant_fixes.fixes.seams import upstream
from ortquant_fixes.graph import walk

Feed = dict[str, NDArray[Any]]


def model(text: str, opset: int = 17, ir_version: int = 8, **weights: tuple[int, ...] | NDArray[Any]) -> ModelProto:
    """Return a model parsed from ONNX text. Each weight is given as an array, or as the shape of a random one."""
    domains = "".join(f', "{domain}": 1' for domain in ("com.microsoft", "local") if f"{domain}." in text)
    result = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{domains}]> {text}')
    random = np.random.default_rng(0)
    for name, value in weights.items():
        array = random.standard_normal(value).astype(np.float32) if isinstance(value, tuple) else value
        result.graph.initializer.append(numpy_helper.from_array(array, name))
    return result


def samples(source: ModelProto, count: int = 3, open_size: int = 4) -> list[Feed]:
    """Return random inputs for a model. Each dynamic axis gets the size `open_size`."""
    random = np.random.default_rng(1)
    constants = {tensor.name for tensor in source.graph.initializer}
    inputs = {value.name: value.type.tensor_type for value in source.graph.input if value.name not in constants}
    return [
        {
            name: random.standard_normal([dim.dim_value or open_size for dim in kind.shape.dim]).astype(
                helper.tensor_dtype_to_np_dtype(kind.elem_type)
            )
            for name, kind in inputs.items()
        }
        for _ in range(count)
    ]


class Reader:
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


@contextmanager
def saved(source: ModelProto) -> Iterator[tuple[str, str]]:
    """Save the model in a temporary folder, and yield its path and a path beside it for the result."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(source, Path(folder, "in.onnx"))
        yield str(Path(folder, "in.onnx")), str(Path(folder, "out.onnx"))


def inferred(source: ModelProto) -> dict[str, list[int | str] | None]:
    result = upstream("tools.symbolic_shape_infer").SymbolicShapeInference.infer_shapes(source)
    kinds = {name: value.type.tensor_type for name, value in walk.value_infos(result.graph).items()}
    return {
        name: [dim.dim_param or dim.dim_value for dim in kind.shape.dim] if kind.HasField("shape") else None
        for name, kind in kinds.items()
    }


def preprocessed(source: ModelProto, **options: Any) -> ModelProto:
    with saved(source) as paths:
        upstream("quantization.shape_inference").quant_pre_process(*paths, **options)
        return onnx.load(paths[1])


def static(source: ModelProto, feeds: Sequence[Feed] | None = None, **options: Any) -> ModelProto:
    with saved(source) as paths:
        upstream().quantize_static(*paths, Reader(samples(source) if feeds is None else feeds), **options)
        return onnx.load(paths[1])


def operators(source: ModelProto, **options: Any) -> ModelProto:
    """Return the model statically quantized in the QOperator format."""
    unsigned = upstream().QuantType.QUInt8
    form = upstream().QuantFormat.QOperator
    return static(source, **{"quant_format": form, "activation_type": unsigned, "weight_type": unsigned, **options})


def float8(source: ModelProto, **options: Any) -> ModelProto:
    kind, method = upstream().QuantType.QFLOAT8E4M3FN, upstream().CalibrationMethod.Distribution
    return static(source, activation_type=kind, weight_type=kind, calibrate_method=method, **options)


def dynamic(source: ModelProto, **options: Any) -> ModelProto:
    with saved(source) as paths:
        upstream().quantize_dynamic(*paths, **{"weight_type": upstream().QuantType.QUInt8, **options})
        return onnx.load(paths[1])


def run(source: ModelProto, feed: Feed, optimize: bool = False) -> list[NDArray[Any]]:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1  # Failures arrive as exceptions.
    if not optimize:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(source.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    return list(session.run(None, feed))


def differs(source: ModelProto, result: ModelProto, optimize: bool = False) -> bool:
    """Return whether a result's outputs are over 10% off those of its source. An invalid result raises."""
    onnx.checker.check_model(result)
    feed = samples(source)[0]
    pairs = zip(run(source, feed), run(result, feed, optimize), strict=True)
    return not all(np.linalg.norm(wanted - got) <= 0.1 * np.linalg.norm(wanted) for wanted, got in pairs)


def lacks(result: ModelProto, op_type: str) -> bool:
    return all(node.op_type != op_type for node in walk.nodes(result.graph))


def calls(action: Callable[[], object], name: str, most: float = math.inf) -> int:
    """Return how often an action calls a function of that name. Speed probes count calls, as timing is noisy.

    After `most` calls, the action is stopped with a TimeoutError.
    """
    found = 0

    def count(frame: Any, event: str, argument: Any) -> None:
        nonlocal found
        called = frame.f_code.co_name if event == "call" else argument.__name__ if event == "c_call" else None
        found += called == name
        if found > most:
            raise TimeoutError(f"more than {most} calls of {name}")

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(before)
    return found


def complains(action: Callable[[], object], word: str) -> bool:
    """Return whether an action raises an error, warns or logs a warning whose text contains `word`."""
    log, disabled = io.StringIO(), logging.root.manager.disable
    handler = logging.StreamHandler(log)
    handler.setLevel(logging.WARNING)
    handlers, logging.root.handlers = logging.root.handlers, [handler]
    logging.disable(logging.NOTSET)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
    except Exception as error:
        return word in str(error)
    finally:
        logging.disable(disabled)
        logging.root.handlers = handlers
    return word in log.getvalue() or any(word in str(each.message) for each in caught)
