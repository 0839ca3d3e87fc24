"""Upstream scans all nodes or all initializers for each lookup, so its time grows with the square of the graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import bound
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.fixes.speed.indexed_model import IndexedModel, Indexes
from ortquant_fixes.patching.fix import Fix, Kind, Patch

_IN_USE: ContextVar[tuple[Indexes, ...]] = ContextVar("ortquant_fixes.indexes", default=())


@functools.cache
def _indexed(base: type) -> type:
    return type(base.__name__, (IndexedModel, base), {})


def _with_indexes(proceed: Any, quantizer: Any) -> Any:
    wrapper = quantizer.model
    if isinstance(wrapper, IndexedModel):
        return proceed(quantizer)
    base: Any = type(wrapper)
    wrapper.indexes = Indexes(wrapper.graph(), getattr(quantizer, "new_nodes", []))
    wrapper.__class__ = _indexed(base)
    lists = {
        key: given for key in ("nodes_to_quantize", "nodes_to_exclude") if type(given := vars(quantizer)[key]) is list
    }
    vars(quantizer).update({key: frozenset(names) for key, names in lists.items()})
    try:
        with bound(_IN_USE, (wrapper.indexes, *_IN_USE.get())):
            return proceed(quantizer)
    finally:
        vars(quantizer).update(lists)
        wrapper.flush()
        wrapper.__class__ = base
        del wrapper.indexes


def _find_by_name(proceed: Any, item_name: str, item_list: Sequence[Any]) -> Any:
    for indexes in _IN_USE.get():
        for index in (indexes.initializers, indexes.new_nodes):
            if item_list is index.items:
                return index.find(item_name)
    return proceed(item_name, item_list)


def _probe() -> bool:
    body = " ".join(f"t{i + 1} = Add(t{i}, t{i})" for i in range(40))
    source = probing.model(f"g (float[2] t0) => (float[2] t40) {{ {body} }}")
    return probing.calls(lambda: probing.static(source), "replace_node_input") > 40 * 10


FIX = Fix(
    name="graph-indexes",
    kind=Kind.SPEED,
    fault="Each lookup of a node or initializer scans them all.",
    releases=QUANTIZER_RELEASES,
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
