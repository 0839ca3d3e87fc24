"""Which tensors harm the outputs most when they are quantized, and which nodes keep one in float."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes.hosts import sessions
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.metrics import noise_share
from ortquant_fixes.measure.progress import progress
from ortquant_fixes.measure.quantized_tensors import Grid
from ortquant_fixes.measure.running import Runner
from ortquant_fixes.measure.samples import Samples

_MOST_SAMPLES = 12
# These hand their input's scale on, or are merged into their producer: a tensor's fate is shared across them.
_TRANSPARENT = {"Relu", "Clip", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "MaxPool", "Slice", "Split"}


def _with_switches(model: ModelProto, grids: dict[str, Grid]) -> tuple[ModelProto, dict[str, str]]:
    """The float model with an input per tensor that rounds it to its grid, so that one session serves for all."""
    model, switches = copy_of(model), {}
    graph, names, infos = model.graph, Names.of_values(model.graph), walk.value_infos(model.graph)
    rounded: dict[str, str] = {}

    def rounding(name: str) -> list[NodeProto]:
        if name not in grids or name not in infos:
            return []
        element = infos[name].type.tensor_type.elem_type
        wide, scale, zero, held, back, noisy, switches[name], rounded[name] = (
            names.fresh(f"{name}_switch") for _ in range(8)
        )
        grid = (grids[name].scale.astype(np.float32), scale), (grids[name].zero_point, zero)
        branches: dict[str, Any] = {}
        for branch, nodes in {
            "then_branch": [
                helper.make_node("Cast", [name], [wide], to=TensorProto.FLOAT),
                helper.make_node("QuantizeLinear", [wide, scale, zero], [held]),
                helper.make_node("DequantizeLinear", [held, scale, zero], [back]),
                helper.make_node("Cast", [back], [noisy], to=element),
            ],
            "else_branch": [helper.make_node("Identity", [name], [noisy])],
        }.items():
            branches[branch] = helper.make_graph(
                nodes, branch, [], [helper.make_tensor_value_info(noisy, element, None)]
            )
        graph.initializer.extend(numpy_helper.from_array(*each) for each in grid)
        graph.input.append(helper.make_tensor_value_info(switches[name], TensorProto.BOOL, []))
        return [helper.make_node("If", [switches[name]], [rounded[name]], **branches)]

    nodes = [new for value in list(graph.input) for new in rounding(value.name)]
    for node in graph.node:
        node.input[:] = [rounded.get(name, name) for name in node.input]
        nodes += [node, *(new for name in node.output for new in rounding(name))]
    set_nodes(graph, nodes)
    for value in graph.output:
        value.name = rounded.get(value.name, value.name)
    fit_ir_version(model)
    return model, switches


def rank_tensors(
    model: ModelProto, grids: dict[str, Grid], samples: Samples, weights: Weights, seconds: float
) -> list[str]:
    """The most harmful first. Each is rounded alone, on as many samples as the time allows."""
    end = time.monotonic() + seconds
    switched, switches = _with_switches(model, {n: g for n, g in grids.items() if g.zero_point.dtype.itemsize == 1})
    runner = Runner(weights.stage(switched), "the model", threads=0, level=sessions.NONE)
    off = dict.fromkeys(switches.values(), np.array(False))
    harm, rounds, last_round = dict.fromkeys(switches, 0.0), dict.fromkeys(switches, 0), 0.0
    for feed in progress(samples.spread(_MOST_SAMPLES), "Ranking tensors"):
        if (start := time.monotonic()) + last_round > end:
            break
        expected = [runner.run(feed | off)]
        for name, switch in switches.items():
            if time.monotonic() < end:
                harm[name] += noise_share(expected, [runner.run(feed | off | {switch: np.array(True)})])
                rounds[name] += 1
        last_round = time.monotonic() - start
    return sorted(harm, key=lambda name: -harm[name] / max(rounds[name], 1))


def nodes_around(graph: GraphProto, tensors: Iterable[str]) -> tuple[str, ...]:
    """A tensor stays float only when its producer and all its readers do."""
    producers = {name: node for node in graph.node for name in node.output}
    readers: dict[str, list[NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    found, pending, seen = set(), list(tensors), set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            for node in filter(None, [producers.get(name), *readers.get(name, ())]):
                found.add(node.name)
                if node.op_type in _TRANSPARENT:
                    pending += [node.input[0], *node.output]
    return tuple(node.name for node in graph.node if node.name in found)
