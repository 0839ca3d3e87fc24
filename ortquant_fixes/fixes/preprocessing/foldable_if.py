"""Some releases fail at session load when they fold an If whose branch holds a large constant."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import ModelProto, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.pipeline import AFTER, RESCUE, Run
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph.branches import has_branch_constants, hoist_branch_constants
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.weights import current_or_scratch
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime import sessions


def _loads_optimized(model: ModelProto) -> bool:
    with current_or_scratch() as weights:
        return sessions.load_error(weights.stage(model), sessions.BASIC) is None


def _hoist_if_it_helps(model: ModelProto, _context: Run | Request) -> bool:
    """Move the branches' constants to the main graph, if the model loads only that way.

    Only the optimizer knows which conditions it can fold, so the model is loaded before and after.
    """
    if not has_branch_constants(model.graph) or _loads_optimized(model):
        return False
    hoisted = copy_of(model)
    hoist_branch_constants(hoisted.graph)
    fit_ir_version(hoisted)
    helps = _loads_optimized(hoisted)
    if helps:
        model.CopyFrom(hoisted)
    return helps


def _hoist_in_unoptimized(model: ModelProto, run: Run) -> ModelProto:
    hoisted = run.options["skip_optimization"] and _hoist_if_it_helps(model, run)
    return onnx.shape_inference.infer_shapes(model) if hoisted else model


def _probe() -> bool:
    text = """g (float[2, 16] x) => (float[2, 16] y) { y = If(c) <
        then_branch = a () => (float[2, 16] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 16] v) { v = MatMul(x, w) }> }"""
    source = probing.model(text, c=np.array(True))
    for branch in source.graph.node[0].attribute:
        branch.g.initializer.append(numpy_helper.from_array(np.ones((16, 16), np.float32), "w"))
    return probing.differs(source, probing.preprocessed(source, skip_optimization=True), optimize=True)


FOLDABLE_IF = Fix(
    name="foldable-if",
    fault="A session fails with `HasExternalDataInMemory` when it inlines an If branch that holds a large constant.",
    releases=">=1.24,<1.28",
    probe=_probe,
    cure=(
        Step(RESCUE, _hoist_if_it_helps),
        Step(AFTER, _hoist_in_unoptimized),
        Step(REWRITE, _hoist_if_it_helps),
    ),
    report="microsoft/onnxruntime#29071",
)
