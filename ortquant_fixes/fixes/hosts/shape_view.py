"""Typed access to the state of one SymbolicShapeInference."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TypeProto, helper, numpy_helper

from ortquant_fixes.fixes import seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.types import Dim, dims_of
from ortquant_fixes.graph.weights import is_external
from ortquant_fixes.patching.fix import Seam

(MODULE,) = seams.SHAPES.modules
MOST_VALUES = 1024


def method(name: str, parameters: str = "node") -> Seam:
    return Seam(MODULE, f"SymbolicShapeInference.{name}", parameters)


def is_number(value: Any) -> bool:
    return not getattr(value, "free_symbols", None)


@dataclass
class Shared:
    """Holds the state that the inferences of a model's main graph and of its subgraphs share."""

    declared: dict[str, TypeProto]  # The types that the model came with.
    # True once upstream would have failed or stated something false. Until then our output must equal upstream's, so
    # its vague shapes stay vague. From then on we give the best shapes that we know.
    repaired: bool = False
    untyped: list[NodeProto] = field(default_factory=list)
    restarts: set[object] = field(default_factory=set)  # The merges that `auto_merge` has tried already.

    @classmethod
    def of(cls, model: ModelProto) -> Shared:
        found: dict[str, TypeProto | None] = {}
        for graph in walk.graphs(model.graph):
            for name, value in walk.value_infos(graph).items():
                # Sibling subgraphs may use one name for different things.
                found[name] = copy_of(value.type) if found.get(name, value.type) == value.type else None
        return cls({name: kind for name, kind in found.items() if kind is not None})


class View:
    """Reads and edits the shapes and values that an inference has found so far."""

    def __init__(self, inference: Any) -> None:
        self.inference = inference
        if "_ortquant_shared" not in vars(inference):
            inference._ortquant_shared = Shared.of(inference.out_mp_)
        self.shared: Shared = inference._ortquant_shared
        # For a symbol that names the result of a broadcast, the symbols that went into it.
        self.broadcasts: dict[Dim, frozenset[Dim]] = {}
        self.broadcast_results: dict[frozenset[Dim], Dim] = {}

    @property
    def opset(self) -> int:
        return walk.default_opset(self.inference.out_mp_) or 0

    def type(self, name: str) -> TypeProto:
        """Return the annotation of a value, which can be edited in place, or an empty one for an absent input."""
        value = self.inference.known_vi_.get(name) if name else None
        return TypeProto() if value is None else value.type

    def dims(self, name: str) -> list[Dim] | None:
        return dims_of(self.type(name))

    def length(self, name: str) -> int | None:
        """Return the number of elements of a tensor, or None if it is not fixed."""
        dims = self.dims(name)
        if dims is None or not all(isinstance(dim, int) for dim in dims):
            return None
        return math.prod(dims)  # type: ignore[arg-type]

    def set_dims(self, name: str, dims: list[Dim] | None) -> None:
        kind = self.type(name)
        kind.CopyFrom(helper.make_tensor_type_proto(kind.tensor_type.elem_type, dims))

    def drop_invented_sizes(self, node: NodeProto, kind: TypeProto) -> None:
        """Clear the labels `unk__0` and so on that onnx made up. It restarts at 0 for each node, so they clash."""
        for dim in kind.tensor_type.shape.dim:
            if dim.dim_param.startswith("unk__") and not any(
                dim.dim_param in (self.dims(name) or ()) for name in walk.reads(node)
            ):
                dim.Clear()

    def fresh(self, node: NodeProto, output: int, axis: int) -> Dim:
        """Return a new symbol for one axis of an output, or the size that `auto_merge` has merged that symbol with."""
        symbol = self.inference._new_symbolic_dim_from_output(node, output, axis)
        return int(symbol) if is_number(symbol) and not isinstance(symbol, str) else str(symbol)

    def label(self, size: Any) -> Dim:
        """Return the annotation for a size that is a number or a sympy expression."""
        if is_number(size):
            return int(size)
        self.inference.symbolic_dims_.setdefault(str(size), size)
        return str(size)

    def value(self, name: str) -> NDArray[Any] | None:
        """Return the contents of a small tensor as an object array of numbers and sympy expressions, or None."""
        data, tensor = self.inference.sympy_data_.get(name), self.inference.initializers_.get(name)
        if data is None and (tensor is None or is_external(tensor)):
            return None
        length = self.length(name)
        if length is None or length > MOST_VALUES:
            return None
        array = np.array(numpy_helper.to_array(tensor) if data is None else data, dtype=object)
        return array.reshape(self.dims(name)) if array.size == length else None  # type: ignore[arg-type]

    def numbers(self, name: str) -> NDArray[Any] | None:
        """Return the contents of a small numeric tensor, or None if any of them is unknown or symbolic."""
        array, element = self.value(name), self.type(name).tensor_type.elem_type
        if array is None or not element or not all(map(is_number, array.flat)):
            return None
        dtype = helper.tensor_dtype_to_np_dtype(element)
        return array.astype(dtype) if dtype.kind in "biuf" and dtype.isbuiltin == 1 else None
