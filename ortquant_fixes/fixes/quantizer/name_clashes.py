"""No generated name clashes with the user's or with another generated one.

Upstream makes a name by adding a suffix, and then finds things by name. So while it works, each of the user's names
ends in a mark that no name contains. Afterwards the marks come off: the user's names are as they were, and a
generated name is upstream's unless that is taken.
"""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from enum import Enum
from itertools import count
from typing import Any

from onnx import GraphProto, NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer import planning
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.preparation import Mode
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Names, rename_by_scope, rename_values
from ortquant_fixes.patching.fix import Fix, Patch

# The quantizer's tables that exist before it walks the graph, and those that it fills on the way.
_INPUT_TABLES = ("value_infos", "initializers", "quantization_params", "tensor_names", "generated_value_names")
_OUTPUT_TABLES = (
    *("quantized_value_map", "tensors_to_quantize", "bias_to_quantize", "initializer_quant_params"),
    *(
        "tensor_to_its_receiving_nodes",
        "tensor_to_producing_dq",
        "nodes_to_remove",
        "new_nodes",
        "generated_value_names",
    ),
)


def _may_clash(plan: Plan) -> bool:
    """Each name that QDQ makes is a tensor's name, an underscore and more. The other formats have no such rule."""
    if plan.mode is not Mode.QDQ:
        return True
    values = Names.of_values(plan.graph).taken
    names = values | Names.of_nodes(plan.graph).taken
    return any(name[: cut.start()] in values for name in names for cut in re.finditer("_", name))


def _unused_marks(graph: GraphProto) -> tuple[str, str]:
    everything = "".join(Names.of_values(graph).taken | Names.of_nodes(graph).taken)
    number = next(number for number in count() if f"<{number}|" not in everything)
    return f"<{number}|t>", f"<{number}|n>"


@contextmanager
def _rekeyed(plan: Plan, mark: str) -> Iterator[None]:
    quantizer = plan.quantizer
    ranges = (
        (quantizer.tensors_range, "data") if hasattr(quantizer.tensors_range, "data") else (quantizer, "tensors_range")
    )
    places = [*((quantizer, name) for name in _INPUT_TABLES), ranges, (quantizer.tensor_quant_overrides, "overrides")]
    originals = [(owner, name, table) for owner, name in places if (table := getattr(owner, name, None))]
    for owner, name, table in originals:
        marked = {key + mark for key in table} if isinstance(table, set) else {k + mark: v for k, v in table.items()}
        setattr(owner, name, marked)
    try:
        yield
    finally:
        for owner, name, table in originals:
            if name not in _OUTPUT_TABLES:
                setattr(owner, name, table)


@contextmanager
def _plain_messages(plan: Plan) -> Iterator[None]:
    def unmark(record: logging.LogRecord) -> bool:
        if isinstance(record.msg, str) and isinstance(record.args, tuple):
            record.msg, record.args = plan.plain(record.msg), _mapped(record.args, plan.plain)
        return True

    logging.root.addFilter(unmark)
    try:
        yield
    except Exception as error:
        error.args = _mapped(error.args, plan.plain)
        raise
    finally:
        logging.root.removeFilter(unmark)


def _mapped(value: Any, rename: Callable[[str], str]) -> Any:
    """`value` with each name in it renamed. Upstream's records are edited in place."""
    kind: Any = type(value)
    if kind is str:
        return rename(value)
    if kind is dict:
        return {_mapped(key, rename): _mapped(item, rename) for key, item in value.items()}
    if kind in (list, set, tuple):
        return kind([_mapped(item, rename) for item in value])
    if kind is NodeProto:
        for names in (value.input, value.output):
            names[:] = list(map(rename, names[:]))
        if value.name:
            value.name = rename(value.name)
    elif _is_record(kind):
        fields = vars(value)
        fields.update({key: _mapped(item, rename) for key, item in fields.items() if item is not None})
    return value


@functools.cache
def _is_record(kind: type) -> bool:
    return kind.__name__.startswith(("Quantized", "QDQ")) and not issubclass(kind, Enum)


def _unmark_values(plan: Plan, mark: str) -> dict[str, str]:
    """Return the main graph's new names."""
    mentioned = Names.of_values(plan.graph).taken
    theirs = {plan.plain(name) for name in mentioned if name.endswith(mark)}
    names, by_scope = Names(map(plan.plain, mentioned)), []

    def choose(scope: GraphProto, around: Container[str]) -> dict[str, str]:
        renamed = {value.name: plan.plain(value.name) for value in scope.value_info if value.name.endswith(mark)}
        used = set()
        for name in sorted(walk.defined_names(scope)):
            plain = plan.plain(name)
            if not name.endswith(mark) and (plain in theirs or plain in used or plain in around):
                plain = names.fresh(plain)
            used.add(plain)
            renamed[name] = plain
        by_scope.append(renamed)
        return renamed

    rename_by_scope(plan.graph, choose)
    return by_scope[0]


def _unmark_nodes(plan: Plan) -> None:
    tensor_mark, node_mark = plan.marks
    names = Names(plan.plain(node.name) for node in walk.nodes(plan.graph))
    for scope in walk.graphs(plan.graph):
        named = [node for node in scope.node if node.name]
        is_generated = [tensor_mark in n.name or node_mark in n.name.removesuffix(node_mark) for n in named]
        used = {plan.plain(node.name) for node, generated in zip(named, is_generated, strict=True) if not generated}
        for node, generated in zip(named, is_generated, strict=True):
            plain = plan.plain(node.name)
            node.name = names.fresh(plain) if generated and plain in used else plain
            used.add(node.name)


def _with_marks(proceed: Any, quantizer: Any) -> Any:
    plan = planning.root_plan(quantizer)
    if plan is None or not _may_clash(plan):
        return proceed(quantizer)
    tensor_mark, node_mark = plan.marks = _unused_marks(plan.graph)
    rename_values(plan.graph, lambda name: name + tensor_mark)
    if plan.mode is not Mode.QDQ:  # Only the other formats derive names from those of nodes.
        for node in walk.nodes(plan.graph):
            if node.name:
                node.name += node_mark
    try:
        with _rekeyed(plan, tensor_mark), _plain_messages(plan):
            return proceed(quantizer)
    finally:
        renamed = _unmark_values(plan, tensor_mark)
        _unmark_nodes(plan)
        for name in filter(vars(quantizer).__contains__, _OUTPUT_TABLES):
            setattr(quantizer, name, _mapped(getattr(quantizer, name), lambda old: renamed.get(old) or plan.plain(old)))
        # These tables also hold tensors that have left the graph.
        for table in (quantizer.value_infos, quantizer.initializers):
            for name, item in table.items():
                item.name = name


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { x_scale = MatMul(x, w)  y = Tanh(x_scale) }"
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="name-clashes",
    fault="Generated tensor and node names clash with the model's own, and the result is invalid or wired wrongly.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    patches=(*planning.PATCHES, *(Patch(target, _with_marks) for target in planning.QUANTIZE_MODEL)),
)
