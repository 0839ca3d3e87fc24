"""Models, feeds and readable shapes for the tests of shape inference."""

import numpy as np
from onnx import helper

from ortquant_fixes.fixes import probing


def model(inputs, constants, body, opset=18):
    text = f"g ({inputs}) => (float y) {f'<{constants}>' if constants else ''} {{ {body} }}"
    result = probing.model(text, opset=opset)
    result.graph.output[0].ClearField("type")
    for domain, version in (("ai.onnx.ml", 2), ("ai.onnx.preview.training", 1), ("example", 1)):
        if f"{domain}." in body:
            result.opset_import.append(helper.make_opsetid(domain, version))
    return result


def shape(annotated, name="y"):
    kind = next(v for v in (*annotated.graph.output, *annotated.graph.value_info) if v.name == name).type.tensor_type
    if not kind.HasField("shape"):
        return None
    return [("?" if "_" in dim.dim_param else dim.dim_param) or dim.dim_value for dim in kind.shape.dim]


def feed(source, size, values):
    """Ones, with `size` for each symbol, unless `values` has the input."""
    kinds = {value.name: value.type.tensor_type for value in source.graph.input}
    return {
        name: np.array(
            values.get(name, np.ones([size if dim.dim_param else dim.dim_value for dim in kind.shape.dim])),
            helper.tensor_dtype_to_np_dtype(kind.elem_type),
        )
        for name, kind in kinds.items()
    }
