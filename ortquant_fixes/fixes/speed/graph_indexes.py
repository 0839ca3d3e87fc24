"""Answer the quantizer's lookups of nodes and initializers from dictionaries.

Upstream scans all nodes or all initializers for each lookup, so its time grows with the square of the graph's size.
While a quantizer works, its `ONNXModel` is given a subclass with faster methods (`indexed_model.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import bound, swapped
from ortquant_fixes.fixes.speed.indexed_model import IndexedModel, Indexes
from ortquant_fixes.patching.fix import Fix, Kind, Patch

_NAME_LISTS = ("nodes_to_quantize", "nodes_to_exclude")
# The indexes of the quantizer at work and, if that is a subgraph's, of the quantizers around it.
_IN_USE: ContextVar[tuple[Indexes, ...]] = ContextVar("ortquant_fixes.indexes", default=())


@functools.cache
def _indexed_subclass(model_class: type) -> type:
    return type(model_class.__name__, (IndexedModel, model_class), {})


def _with_indexes(proceed: Any, quantizer: Any) -> Any:
    onnx_model = quantizer.model
    if isinstance(onnx_model, IndexedModel):
        return proceed(quantizer)
    onnx_model.indexes = Indexes(onnx_model.graph(), getattr(quantizer, "new_nodes", []))
    # Upstream asks for each node whether it is in these lists, so for this call they become sets.
    name_sets = {key: frozenset(names) for key in _NAME_LISTS if type(names := vars(quantizer)[key]) is list}
    indexed_class, in_use = _indexed_subclass(onnx_model.__class__), (onnx_model.indexes, *_IN_USE.get())
    with swapped(onnx_model, __class__=indexed_class), swapped(quantizer, **name_sets), bound(_IN_USE, in_use):
        try:
            return proceed(quantizer)
        finally:
            onnx_model.apply_removals()
            del onnx_model.indexes


def _find_by_name(proceed: Any, item_name: str, item_list: Sequence[Any]) -> Any:
    """Look a name up in an index, if the list that upstream's helper was given is one that we have indexed."""
    for indexes in _IN_USE.get():
        for index in (indexes.initializers, indexes.new_nodes):
            if item_list is index.items:
                return index.find(item_name)
    return proceed(item_name, item_list)


def _probe() -> bool:
    body = " ".join(f"t{i + 1} = Add(t{i}, t{i})" for i in range(40))
    source = probing.model(f"g (float[2] t0) => (float[2] t40) {{ {body} }}")
    return probing.calls(lambda: probing.static(source), "replace_node_input") > 40 * 10


GRAPH_INDEXES = Fix(
    name="graph-indexes",
    kind=Kind.SPEED,
    fault="Each lookup of a node or initializer scans them all.",
    probe=_probe,
    cure=(
        *(Patch(target, _with_indexes) for target in (*seams.QUANTIZE_MODEL, seams.ADJUST_RANGES)),
        Patch(
            seams.seam("quant_utils", "find_by_name", "item_name item_list", is_helper=True),
            _find_by_name,
            replaces=True,
        ),
    ),
    relies_on=(seams.QUANTIZER,),
)
