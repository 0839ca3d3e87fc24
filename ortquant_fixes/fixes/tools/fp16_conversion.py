"""The host that runs our steps around `convert_float_to_float16`, and the fixes for where its casts go and their names.

The host loads the model and infers its types, as upstream would. `PREPARE` steps then edit the model and the arguments,
upstream converts the model in place, and `REPAIR` steps edit the result. A "blocked" node is one that stays in float32,
as in upstream's `op_block_list` and `node_block_list`.
"""

from __future__ import annotations

import importlib
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, TensorProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import tool_seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of, remove_repeats, remove_where
from ortquant_fixes.graph.names import Names, Nicknames, rename_values, separate_node_names, separate_scopes
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.graph.snapshot import observe_model
from ortquant_fixes.graph.weights import is_external, outline
from ortquant_fixes.patching.fix import Fix, Host, Patch, Stage, Step
from ortquant_fixes.patching.selection import bind, original_of, run_steps
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.runtime.sessions import load_error
from ortquant_fixes.storage.loading import load_with_data


class Conversion:
    """One call of the converter: its model, its arguments and the nodes that it will keep in float32."""

    def __init__(self, model: ModelProto, arguments: dict[str, Any], upstream: dict[str, Any]) -> None:
        self.model, self.arguments, self.nicknames = model, arguments, Nicknames(model.graph)
        self.state: dict[str, Any] = {}  # What each fix passes from PREPARE to REPAIR, by the fix's name.
        op_types = arguments["op_block_list"]
        self.blocked_types = set(upstream["DEFAULT_OP_BLOCK_LIST"] if op_types is None else op_types)
        self.blocked_names = arguments["node_block_list"] = set(arguments["node_block_list"] or ())
        # Upstream keeps some inputs of these in float32.
        self.mixed_types = set(upstream["ALWAYS_FLOAT_INPUTS"])

    def is_blocked(self, node: NodeProto) -> bool:
        return node.op_type in self.blocked_types or node.name in self.blocked_names

    def gets_casts(self, node: NodeProto) -> bool:
        """Tell whether upstream will put Cast nodes around this node."""
        return self.is_blocked(node) or node.op_type in self.mixed_types

    def unique_name(self, node: NodeProto) -> str:
        """Give the node a name that no other node has, until the conversion ends, and return that name."""
        is_listed = node.name in self.blocked_names
        name = self.nicknames.give(node)
        if is_listed:
            self.blocked_names.add(name)
        return name


def _infer_types(model: ModelProto) -> ModelProto:
    """Add onnx's inferred types and shapes to the model, and return it.

    The inference runs on a copy without the large weights, as passing them to onnx and back takes most of its time.
    """
    inferred = onnx.shape_inference.infer_shapes(outline(model)).graph
    for field in ("node", "input", "output", "value_info"):  # Nodes hold the annotations of their subgraphs.
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(getattr(inferred, field))
    return model


def _load(source: Any, infers: bool) -> ModelProto:
    """Return the model to convert, with inferred types if `infers` is set.

    Without inference, a given ModelProto is returned itself and so converted in place, as upstream does.
    """
    if isinstance(source, ModelProto):
        stored = (tensor for tensor, _ in walk.tensors(source) if tensor.data_type == onnx.TensorProto.FLOAT)
        if absent := next((tensor for tensor in stored if is_external(tensor) and not tensor.raw_data), None):
            raise OrtQuantError(
                f"The model lacks the external data of {absent.name!r}. Pass its path, or load its data."
            )
        return _infer_types(copy_of(source)) if infers else source
    model = onnx.load(source, load_external_data=False)
    model = _infer_types(model) if infers else model
    try:
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(source)))
    except onnx.checker.ValidationError:  # Newer releases of onnx refuse external data behind a symbolic link.
        return _load(load_with_data(source), infers)
    return model


def _convert(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    arguments = call.arguments
    if not isinstance(arguments["model"], (ModelProto, str, os.PathLike)):
        return proceed(*args, **kwargs)
    model = _load(arguments["model"], not arguments["disable_shape_infer"])
    arguments.update(model=model, disable_shape_infer=True)
    conversion = Conversion(model, arguments, original_of(proceed).__globals__)
    try:
        run_steps(PREPARE, conversion)
        conversion.model = proceed(*call.args, **call.kwargs)
        run_steps(REPAIR, conversion)
    finally:
        conversion.nicknames.take_back(conversion.model.graph)
    return conversion.model


def converted(source: Any, **options: Any) -> ModelProto:
    """Run the converter for a probe, and return its result."""
    return importlib.import_module(tool_seams.FLOAT16).convert_float_to_float16(source, **options)  # type: ignore[no-any-return]


def is_unusable(result: ModelProto) -> bool:
    """Tell whether a session fails to load the model. This raises if onnx's checker rejects it."""
    onnx.checker.check_model(result, full_check=True)
    return load_error(result.SerializeToString()) is not None


def _observe(conversion: Conversion) -> Callable[[Any], list[str]]:
    return observe_model(conversion.model)


CONVERSION = Host(
    "float16 conversion", (Patch(tool_seams.late(tool_seams.FLOAT16, "convert_float_to_float16", "model"), _convert),)
)
PREPARE = Stage[Callable[[Conversion], None]]("float16: prepare", CONVERSION, observer=_observe)
REPAIR = Stage[Callable[[Conversion], None]]("float16: repair", CONVERSION, observer=_observe)


# --- fp16-order ---
# Upstream appends every Cast to the end of the main graph. Each one is moved into the graph that defines its input, and
# the nodes are sorted.


def _place_casts(conversion: Conversion) -> None:
    """Move the casts of subgraph tensors into their subgraphs, with their annotations, and sort all nodes."""
    graph = conversion.model.graph
    homes = {name: scope for scope in reversed(list(walk.graphs(graph))) for name in walk.defined_names(scope)}
    moved = {}
    # A cast that reads a moved cast follows it in the next round. Each moves only once, so the loop ends even if
    # the casts of two branches have the same output name.
    casts = [node for node in graph.node if walk.is_op(node, "Cast")]
    while misplaced := [node for node in casts if homes.get(node.input[0], graph) is not graph]:
        casts = [node for node in casts if homes.get(node.input[0], graph) is graph]
        for node in misplaced:
            homes[node.output[0]] = homes[node.input[0]]
            moved[node.output[0]] = node
    for name, node in moved.items():
        homes[name].node.append(node)
    inner = {name: scope for name, scope in homes.items() if scope is not graph}
    annotated = {name for scope in list(walk.graphs(graph))[1:] for name in walk.value_infos(scope)}
    strays = {*moved, *(node.input[0] for node in moved.values())}
    for value in graph.value_info:
        if value.name in strays and value.name not in annotated:
            inner[value.name].value_info.append(value)
    remove_where(graph.value_info, lambda value: value.name in strays)
    remove_where(graph.node, lambda node: not moved.keys().isdisjoint(node.output))
    sort_nodes(graph)


def _probe_order() -> bool:
    return is_unusable(converted(probing.model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), keep_io_types=True))


FP16_ORDER = Fix(
    name="fp16-order",
    fault="The float16 converter appends its casts to the main graph, unsorted, even those for nodes in subgraphs.",
    probe=_probe_order,
    cure=(Step(REPAIR, _place_casts),),
)


# --- fp16-names ---
# Upstream names a Cast after its tensor or, on older releases, after its node, which may be unnamed. It does not check
# that the name is free. It also keeps the tensors of all subgraphs in one table by name, although sibling branches may
# reuse a name. So whatever would clash is renamed first.

_CAST_NAME = re.compile(r"(.*)_(?:(?:in|out)put_cast_\d+|cast_to_(?:fp16|fp32|bfloat16))")
_OUTER_CAST = re.compile(r"graph_(?:in|out)put_cast\d+")


def _scopes_get_mixed_up(conversion: Conversion) -> bool:
    """Tell whether two graphs each define a tensor of one name, in a way that upstream would confuse."""
    scopes = list(walk.graphs(conversion.model.graph))
    counts = Counter(name for scope in scopes for name in walk.defined_names(scope))
    floats = Counter(each.name for scope in scopes for each in scope.initializer if each.data_type == TensorProto.FLOAT)
    cast = (node for scope in scopes for node in scope.node if conversion.gets_casts(node))
    is_cast_twice = any(counts[name] > 1 for node in cast for name in (*node.input[:], *node.output[:]))
    return is_cast_twice or any(count > 1 for count in floats.values())


def _free_cast_names(conversion: Conversion) -> None:
    """Rename the tensors and nodes whose names upstream will generate, as those of an earlier conversion."""
    graph, keeps_io = conversion.model.graph, bool(conversion.arguments["keep_io_types"])
    cast = filter(conversion.gets_casts, walk.nodes(graph))
    stems = {name for node in cast for name in (node.name, *node.input[:], *node.output[:])}
    names, io_names = Names.of_values(graph), {value.name for value in (*graph.input, *graph.output)}
    found = filter(None, map(_CAST_NAME.fullmatch, sorted(names.taken - io_names)))
    clashing = (each[0] for each in found if each[1] in stems or (keeps_io and each[1].startswith("graph")))
    if renamed := {name: names.fresh(f"{name}_old") for name in clashing}:
        rename_values(graph, lambda name: renamed.get(name, name))
    for node in graph.node if keeps_io else ():
        if _OUTER_CAST.fullmatch(node.name):  # Upstream would mistake it for a Cast that it has just added.
            node.name += "_old"


def _rename_clashes(conversion: Conversion) -> None:
    graph = conversion.model.graph
    if _scopes_get_mixed_up(conversion):
        separate_scopes(graph)
    nodes = list(filter(conversion.gets_casts, walk.nodes(graph))) if release_is("<1.25") else []
    counts = Counter(node.name for node in nodes)
    for node in [node for node in nodes if counts[node.name] > 1]:
        conversion.unique_name(node)
    _free_cast_names(conversion)


def _drop_repeated_casts(conversion: Conversion) -> None:
    """Remove identical Cast nodes: from 1.25 to 1.31, upstream adds one for each consumer of a tensor."""
    graph = conversion.model.graph
    remove_repeats(graph.node, lambda node: (*node.input, *node.output) if walk.is_op(node, "Cast") else None)
    separate_node_names(graph)


def _probe_names() -> bool:
    text = "g (float[2] x) => (float[2] y) { x_cast_to_fp32 = Max(x, x)  y = Min(x_cast_to_fp32, x) }"
    return is_unusable(converted(probing.model(text)))


FP16_NAMES = Fix(
    name="fp16-names",
    fault="The float16 converter gives its casts names that are taken, and mixes up the tensors of sibling branches.",
    probe=_probe_names,
    cure=(Step(PREPARE, _rename_clashes), Step(REPAIR, _drop_repeated_casts)),
    needs=("fp16-order",),
)
