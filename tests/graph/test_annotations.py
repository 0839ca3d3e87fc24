"""Types, ranks and ranges are read, checked and summarized."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import snapshot, types, verify
from ortquant_fixes.graph.types import is_scalable


def many_branches(count, last):
    branch = """t{1} = If(c) <then_branch = a () => (float[2] u{0}) {{ u{0} = Add(t{0}, w) }},
        else_branch = b () => (float[2] v{0}) {{ v{0} = Neg(t0) }}>"""
    body = " ".join(branch.format(index, index + 1) for index in range(count))
    text = f"g (float[2] t0, bool c, int64[2] i) => (float[2] y) {{ {body}  {last.format(count)} }}"
    return probing.model(text, w=(2,), wide=(3,))


@pytest.mark.parametrize("count", [3, 256, 300])
@pytest.mark.parametrize(
    ("last", "fault"),
    [
        ("y = Add(t{}, t1)", None),
        ("y = Add(t{}, i)", "int64"),
        ("y = Add(t{}, wide)", "Incompatible dimensions"),
        ("y = Concat<axis = 0>(t{}, t1)", "differ in dimension"),
        ("g = com.microsoft.Gelu(t{})  y = Neg(g)", None),
    ],
)
def test_types_are_checked_alike_among_few_and_many_subgraphs(count, last, fault):
    found = verify.type_fault(many_branches(count, last))
    assert fault in found if fault else found is None


def test_types_and_ranks():
    unranked, ranked = (helper.make_tensor_type_proto(TensorProto.FLOAT, dims) for dims in (None, [0, "N", None]))
    kinds = [onnx.TypeProto(), helper.make_tensor_type_proto(0, [1]), unranked, ranked]
    kinds.append(helper.make_sequence_type_proto(unranked))
    assert list(map(types.is_typed, kinds)) == [False, False, True, True, True]
    assert list(map(types.is_ranked, kinds)) == [False, False, False, True, True]
    assert types.dims_of(unranked) is None and types.dims_of(ranked) == [0, "N", None]


def test_which_ranges_can_become_a_scale():
    assert is_scalable(np.float32(-1e29), np.float32(1e5)) and is_scalable(np.float16(-5e4), np.float16(0))
    assert not is_scalable(np.float16(-6e4), np.float16(0)) and not is_scalable(np.float32(0), np.float32([1, 1e31]))
    assert not is_scalable(np.float32("nan"), np.float32(0))


def test_the_summary_counts_shapes_without_reading_weights():
    model = probing.model("g (float[300] x) => (float[300] y) { t = Add(x, w)  y = Neg(t) }", w=(300,))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="data")
    Path("data").unlink()
    assert snapshot.summarize(Path("m.onnx")) == "2 nodes, opset 17, shapes for 1 of 2 tensors"
