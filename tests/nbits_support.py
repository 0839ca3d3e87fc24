"""Models and checks that the tests of the weight-only quantizers share."""

import importlib

import numpy as np
import onnx
import pytest
from support import assert_close

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import nbits, tool_seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime.release import release_is

TABLES = {"op_types_to_quantize": ("MatMul", "Gather")}
IDS = {"ids": np.array([0, 5, 47], np.int64)}


def since(release):
    return pytest.mark.skipif(release_is(f"<{release}"), reason=f"came with {release}")


def bnb4(source, **options):
    kind = importlib.import_module(tool_seams.BNB4).MatMulBnb4Quantizer
    quantizer = kind(copy_of(source), kind.NF4, 16, **options)
    quantizer.process()
    return quantizer.model.model


def k_quant(source, **options):
    return nbits.quantized(source, algo_config=nbits.new_config("KQuant"), **options)


LIKE_RTN = [pytest.param(each, marks=since("1.23")) for each in (nbits.by_rtn, k_quant)]
IN_SUBGRAPHS = [nbits.quantized, bnb4, pytest.param(nbits.as_qdq, marks=since("1.19"))]
every_algorithm = pytest.mark.parametrize("quantize", [*IN_SUBGRAPHS, *LIKE_RTN])
like_rtn = pytest.mark.parametrize("quantize", LIKE_RTN)


def layers(body, width=32, inputs="", **weights):
    return probing.model(f"g (float[4, {width}] x{inputs}) => (float[4, {width}] y) {{ {body} }}", **weights)


def assert_right(source, result, float_weights=0, tolerance=0.2, **options):
    onnx.checker.check_model(result, full_check=True)
    assert_close(source, result, tolerance, **options)
    stored = [tensor for tensor, _ in walk.tensors(result) if tensor.data_type == onnx.TensorProto.FLOAT]
    assert sum(np.prod(tensor.dims) >= 1024 for tensor in stored) == float_weights
