"""A model that is written a weight at a time has the bytes that protobuf would write."""

import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from support import dense

from ortquant_fixes.graph import weights
from ortquant_fixes.storage.saving import InlineModel


@given(st.lists(st.tuples(st.integers(0, 9000), st.booleans()), max_size=4), st.booleans())
def test_a_streamed_model_has_protobufs_bytes(tensors, set_aside):
    model = dense()
    for index, (size, explicit) in enumerate(tensors):
        model.graph.initializer.append(numpy_helper.from_array(np.arange(size, dtype=np.float16), f"t{index}"))
        model.graph.initializer[-1].doc_string = "after the data"
        weights.set_explicit_location(model.graph.initializer[-1], explicit)
    with weights.scratch() as store:
        InlineModel(store.set_aside(model) if set_aside else model, store).write(file := io.BytesIO())
    assert file.getvalue() == model.SerializeToString()
