"""Keep the names that the quantizer generates from clashing with the model's names, or with each other.

Upstream makes a name by adding a suffix, and then finds things by name. So while it runs, each of the model's names
gets a "mark": an ending that no name contains. Afterwards the marks are removed. The model's names are then as they
were, and a generated name is the one that upstream chose, unless that is taken.

Subclasses and patches must see the real names. If there are any, only those names are marked that look like one which
upstream is about to generate.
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

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import planner
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLANNER
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Names, rename_by_scope, rename_values
from ortquant_fixes.patching.fix import Fix, Part, Patch
from ortquant_fixes.patching.runner import log_change

# The quantizer's tables that exist before it walks the graph, and those that it fills on the way.
_INPUT_TABLES = ("value_infos", "initializers", "quantization_params", "tensor_names", "generated_value_names")
_OUTPUT_TABLES = (
    "quantized_value_map",
    "tensors_to_quantize",
    "bias_to_quantize",
    "initializer_quant_params",
    "tensor_to_its_receiving_nodes",
    "tensor_to_producing_dq",
    "nodes_to_remove",
    "new_nodes",
    "generated_value_names",
)


_SUFFIXES = re.compile(
    r"(?:_?(?:quant(?:ized)?|scales?|zero_point|(?:Deq|Q)uantizeLinear|[Oo]utput|Input|[Cc]ast|convert|clone|mul|bias|"
    r"reshape|shape|add|Reduce(?:Min|Max)|Abs|Max|Div|Sub|Floor|scaled))+(?:_\d+|:0)?"
)


def _all_names(plan: Plan) -> tuple[set[str], set[str]]:
    """Return the names of the tensors and of the nodes to mark.

    The QDQ quantizer generates only names that start with a tensor's name and an underscore, so a model without such
    names needs no marks.
    """
    values, nodes = Names.of_values(plan.graph).taken, Names.of_nodes(plan.graph).taken
    if plan.mode is not Mode.QDQ:
        return values, nodes
    may_clash = any(name[: cut.start()] in values for name in values | nodes for cut in re.finditer("_", name))
    return values if may_clash else set(), set()


def _lookalikes(plan: Plan) -> tuple[set[str], set[str]]:
    """Return the tensor and node names that consist of another name in the model and suffixes that upstream uses."""
    stems = {name for node in plan.wanted for name in (node.name, *node.input, *node.output)} - {""}

    def looks_generated(name: str) -> bool:
        return any(name[:cut] in stems and _SUFFIXES.fullmatch(name, cut) for cut in range(1, len(name)))

    values, nodes = Names.of_values(plan.graph).taken, Names.of_nodes(plan.graph).taken
    return set(filter(looks_generated, values)), set(filter(looks_generated, nodes))


def _unused_marks(graph: GraphProto) -> tuple[str, str]:
    """Return a mark for tensors and one for nodes, neither of which occurs in any name."""
    everything = "".join(Names.of_values(graph).taken | Names.of_nodes(graph).taken)
    number = next(number for number in count() if f"<{number}|" not in everything)
    return f"<{number}|t>", f"<{number}|n>"


@contextmanager
def _rekeyed(plan: Plan, mark: Callable[[str], str]) -> Iterator[None]:
    """Give the quantizer's tables the marked names as their keys until the block ends."""
    quantizer = plan.quantizer
    places = [(quantizer, name) for name in _INPUT_TABLES]  # Each is an object and the name of its attribute.
    places.append((quantizer.tensor_quant_overrides, "overrides"))
    if hasattr(quantizer.tensors_range, "data"):
        places.append((quantizer.tensors_range, "data"))
    else:
        places.append((quantizer, "tensors_range"))
    originals = [(owner, name, getattr(owner, name)) for owner, name in places if getattr(owner, name, None)]
    for owner, name, table in originals:
        marked = set(map(mark, table)) if isinstance(table, set) else {mark(k): v for k, v in table.items()}
        setattr(owner, name, marked)
    try:
        yield
    finally:
        for owner, name, table in originals:
            if name not in _OUTPUT_TABLES:
                setattr(owner, name, table)


@contextmanager
def _plain_messages(plan: Plan) -> Iterator[None]:
    """Remove the marks from the names in upstream's log messages and errors."""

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
    """Return `value` with each name in it renamed. Nodes and upstream's record objects are edited in place."""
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


def _unmark_values(plan: Plan, given: set[str]) -> dict[str, str]:
    """Remove the marks from all tensor names, and return the new name of each tensor in the main graph.

    `given` holds the model's own names, as upstream got them.
    """
    mentioned = Names.of_values(plan.graph).taken
    theirs = {plan.plain(name) for name in mentioned if name in given}
    names, by_scope = Names(map(plan.plain, mentioned)), []

    def choose(scope: GraphProto, around: Container[str]) -> dict[str, str]:
        renamed = {value.name: plan.plain(value.name) for value in scope.value_info if value.name in given}
        used = set()
        for name in sorted(walk.defined_names(scope)):
            plain = plan.plain(name)
            if name not in given and (plain in theirs or plain in used or plain in around):
                log_change(NAME_CLASHES, [f"the new tensor {plain!r}"])
                plain = names.fresh(plain)
            used.add(plain)
            renamed[name] = plain
        by_scope.append(renamed)
        return renamed

    rename_by_scope(plan.graph, choose)
    return by_scope[0]


def _unmark_nodes(plan: Plan, given: set[str]) -> None:
    names = Names(plan.plain(node.name) for node in walk.nodes(plan.graph))
    for scope in walk.graphs(plan.graph):
        used = set()
        for node in sorted(scope.node, key=lambda node: node.name not in given):  # The model's own names go first.
            if plain := plan.plain(node.name):
                node.name = names.fresh(plain) if plain in used else plain
                log_change(NAME_CLASHES, [walk.describe(node)] if node.name != plain else [])
                used.add(node.name)


def _with_marks(choose: Callable[[Plan], tuple[set[str], set[str]]], proceed: Any, quantizer: Any) -> Any:
    """Run `quantize_model` with marks on the names that `choose` returns, and then remove the marks."""
    plan = planner.root_plan(quantizer)
    if plan is None:
        return proceed(quantizer)
    values, nodes = choose(plan)
    if not values and not nodes:
        return proceed(quantizer)
    tensor_mark, node_mark = plan.marks = _unused_marks(plan.graph)

    def mark(name: str) -> str:
        return name + tensor_mark if name in values else name

    rename_values(plan.graph, mark)
    for node in walk.nodes(plan.graph):
        if node.name and node.name in nodes:
            node.name += node_mark
    given_values, given_nodes = Names.of_values(plan.graph).taken, Names.of_nodes(plan.graph).taken
    try:
        with _rekeyed(plan, mark), _plain_messages(plan):
            return proceed(quantizer)
    finally:
        renamed = _unmark_values(plan, given_values)
        _unmark_nodes(plan, given_nodes)
        for name in filter(vars(quantizer).__contains__, _OUTPUT_TABLES):
            setattr(quantizer, name, _mapped(getattr(quantizer, name), lambda old: renamed.get(old) or plan.plain(old)))
        # These tables also hold tensors that have left the graph.
        for table in (quantizer.value_infos, quantizer.initializers):
            for name, item in table.items():
                item.name = name


def _by_plain_name(proceed: Any, quantizer: Any, node: NodeProto) -> Any:
    """Show upstream the node's unmarked name, which `nodes_to_quantize` and `nodes_to_exclude` hold."""
    plan, marked = planner.plan_of(quantizer), node.name
    if plan is None or plan.plain(marked) == marked:
        return proceed(quantizer, node)
    node.name = plan.plain(marked)
    try:
        return proceed(quantizer, node)
    finally:
        node.name = marked


def _marking(choose: Callable[[Plan], tuple[set[str], set[str]]]) -> tuple[Part, ...]:
    around = functools.partial(_with_marks, choose)
    patches = (Patch(target, around) for target in seams.QUANTIZE_MODEL)
    return PLANNER, Patch(seams.SHOULD_QUANTIZE, _by_plain_name), *patches


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { x_scale = MatMul(x, w)  y = Tanh(x_scale) }"
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source))


NAME_CLASHES = Fix(
    name="name-clashes",
    fault="Generated tensor and node names clash with the model's own, and the result is invalid or wired wrongly.",
    probe=_probe,
    cure=_marking(_all_names),
    relies_on=(seams.QUANTIZER,),
    fallback=_marking(_lookalikes),
)
