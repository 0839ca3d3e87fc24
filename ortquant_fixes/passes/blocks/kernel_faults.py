"""Keep MatMulNBits nodes away from the cases that onnxruntime's integer kernels for the CPU compute wrongly.

Those kernels run at accuracy level 4. Both `quantize_blocks` and the fixes of onnxruntime's 4-bit quantizer use this.
"""

from __future__ import annotations

import hashlib
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of, remove_named, set_attribute
from ortquant_fixes.graph.names import Names
from ortquant_fixes.runtime.release import release_is

_INTEGER_LEVEL = 4
_LEVELS, _SCALES, _ZERO_POINTS = 1, 2, 3  # Input positions.
_IGNORES_OUTER_ZERO_POINTS = ">=1.19,<1.29"
_BREAKS_EQUAL_FLOAT16_WEIGHTS = ">=1.19,<1.23"
_BREAKS_ALL_FLOAT16_WEIGHTS = ">=1.19,<1.20"


class _Initializer(NamedTuple):
    tensor: TensorProto
    graph: GraphProto


class _IntegerLayer(NamedTuple):
    node: NodeProto
    graph: GraphProto
    stored: dict[int, _Initializer]  # By input position.


def _integer_layers(graph: GraphProto, outer: ChainMap[str, _Initializer | None]) -> Iterator[_IntegerLayer]:
    visible = outer.new_child(dict.fromkeys(walk.defined_names(graph)))
    visible.update({tensor.name: _Initializer(tensor, graph) for tensor in graph.initializer})
    for node in graph.node:
        if node.op_type == "MatMulNBits" and walk.attribute(node, "accuracy_level") == _INTEGER_LEVEL:
            stored = {slot: found for slot, name in enumerate(node.input) if (found := visible.get(name))}
            if _LEVELS in stored and _SCALES in stored:
                yield _IntegerLayer(node, graph, stored)
        for subgraph in walk.subgraphs(node):
            yield from _integer_layers(subgraph, visible)


def _with_equal_weights(layers: list[_IntegerLayer]) -> list[_IntegerLayer]:
    """Return the layers whose weight another in their graph has too. A session compares the bytes, not the names."""
    groups: dict[object, list[_IntegerLayer]] = defaultdict(list)
    for layer in layers:
        levels = layer.stored[_LEVELS].tensor
        content = levels.raw_data or bytes(levels.int32_data) or levels.name.encode()
        groups[id(layer.graph), hashlib.sha256(content).digest()].append(layer)
    return [layer for group in groups.values() if len(group) > 1 for layer in group]


def _copy_zero_points(graph: GraphProto, layers: list[_IntegerLayer]) -> None:
    """Give each layer's graph its own copy of the zero points, and remove the originals that nothing reads then."""
    names, copies = Names.of_values(graph), dict[tuple[int, str], str]()
    originals = [layer.stored[_ZERO_POINTS] for layer in layers]
    for layer, (tensor, _) in zip(layers, originals, strict=True):
        if (key := (id(layer.graph), tensor.name)) not in copies:
            copy = copy_of(tensor)
            copy.name = copies[key] = names.fresh(tensor.name)
            layer.graph.initializer.append(copy)
        layer.node.input[_ZERO_POINTS] = copies[key]
    copied = {name for _, name in copies}
    for home in {id(each.graph): each.graph for each in originals}.values():
        remove_named(home.initializer, copied - walk.read_names(home) - {value.name for value in home.input})


def avoid_kernel_faults(graph: GraphProto, on_any_release: bool = False) -> list[NodeProto]:
    """Edit the nodes that the installed release would compute wrongly, and return them.

    With `on_any_release`, also avoid the faults of other releases where that slows few layers or none.
    """
    layers = list(_integer_layers(graph, ChainMap()))
    in_float16 = [layer for layer in layers if layer.stored[_SCALES].tensor.data_type == TensorProto.FLOAT16]
    if release_is(_BREAKS_ALL_FLOAT16_WEIGHTS):
        lowered = in_float16
    elif on_any_release or release_is(_BREAKS_EQUAL_FLOAT16_WEIGHTS):
        lowered = _with_equal_weights(in_float16)
    else:
        lowered = []
    for layer in lowered:
        set_attribute(layer.node, "accuracy_level", 0)
    nested = [each for each in layers if (found := each.stored.get(_ZERO_POINTS)) and found.graph is not each.graph]
    if not nested or not (on_any_release or release_is(_IGNORES_OUTER_ZERO_POINTS)):
        return [layer.node for layer in lowered]
    _copy_zero_points(graph, nested)
    return [layer.node for layer in (*lowered, *nested)]
