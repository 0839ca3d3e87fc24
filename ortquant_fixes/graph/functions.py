"""Look into a model's local functions, and inline them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx.inliner
from onnx import FunctionProto, ModelProto, NodeProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where
from ortquant_fixes.graph.names import separate_node_names

FunctionKey = tuple[str, str, str]


def called_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def local_functions(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def called_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield the operator nodes of the functions that the graph calls, directly or not. Each function counts once."""
    functions = local_functions(model)
    pending = [called_key(node) for node in walk.nodes(model.graph)] if functions else []
    seen = set()
    while pending:
        key = pending.pop()
        if key in functions and key not in seen:
            seen.add(key)
            for node in walk.nodes(functions[key]):
                if called_key(node) in functions:
                    pending.append(called_key(node))
                else:
                    yield node


def inline_functions(model: ModelProto) -> None:
    """Replace every call of a local function with the function's body, in place."""
    imported = {entry.domain: entry for entry in model.opset_import}
    for function in model.functions:
        for entry in function.opset_import:
            if entry.domain not in imported:
                model.opset_import.append(entry)
                imported[entry.domain] = entry
            # The spec lets the versions differ only where the operators are the same; the inliner skips such calls.
            entry.version = imported[entry.domain].version
    functions = local_functions(model)
    for body in (model.graph, *model.functions):
        for node in walk.nodes(body):  # type: ignore[arg-type]
            if called_key(node) in functions:
                # The inliner drops an attribute that the call leaves to its default.
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in functions[called_key(node)].attribute_proto if a.name not in given)
    model.CopyFrom(onnx.inliner.inline_local_functions(model))
    used = {node.domain for node in walk.nodes(model.graph)}
    unused = {domain for domain, _, _ in functions} - used - set(walk.DEFAULT_DOMAINS)
    remove_where(model.opset_import, lambda entry: entry.domain in unused)
    separate_node_names(model.graph)
