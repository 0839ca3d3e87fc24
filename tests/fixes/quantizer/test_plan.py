"""What the planner tells its steps, and what it does with their answers."""

import numpy as np
import pytest
from onnx import TensorProto
from support import dense, needs_quantizer, op_types, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import job, planner
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.patching.selection import Selection, entering
from ortquant_fixes.runtime import release

pytestmark = needs_quantizer


def with_steps(*steps):
    fix = Fix("test", "", bool, tuple(Step(stage, run) for stage, run in steps), releases="")
    return entering(selection=Selection([fix], release.version()))


def test_the_stages_run_in_order_and_one_warning_has_all_notes():
    order = []

    def plan_step(plan):
        order.append("plan")
        plan.keep_float(plan.graph.node[0], "it is first", "w")
        plan.note("Noted", "a")
        plan.note("Noted", "b")
        assert [node.name for node in plan.wanted] == ["second"]

    steps = [
        (planner.CHECK, lambda plan: order.append("check")),
        (planner.FINISH, lambda plan: order.append("finish")),
        (planner.VETO, lambda plan, quantizer, node: "it is last" if quantizer is plan.quantizer else None),
        (planner.PLAN, plan_step),
        (job.REWRITE, lambda model, request: order.append("rewrite")),
        (job.ON_LOAD, lambda model, label, needs_session: order.append((label.endswith("in.onnx'"), needs_session))),
    ]
    with with_steps(*steps), warns("Left in float") as caught:
        assert op_types(probing.operators(dense())) == op_types(dense())
    assert order == [(True, True), "rewrite", "plan", "finish", "check"]
    assert [str(each.message) for each in caught] == [
        "Left in float, as it is first: Gemm node 'first' (tensor 'w'). Noted: a, b. "
        "Left in float, as it is last: MatMul node 'second'."
    ]


def test_a_variant_gets_the_overrides_and_the_callers_tables_stay():
    overrides, checked = {"w": [{"symmetric": False}]}, []

    def step(plan):
        given = plan.ranges
        del plan.own_ranges()["x"]
        assert "x" in given and "x" not in plan.own_ranges()
        plan.own_ranges()["x"] = given["x"]
        plan.add_variant("w", "copy")
        plan.add_variant("b", "integers", np.int64([7]))
        assert plan.overrides == {"w": overrides["w"], "copy": overrides["w"]} and list(overrides) == ["w"]
        assert np.array_equal(plan.constant("copy"), plan.constant("w")) and plan.constant("integers") == [7]
        assert plan.types["integers"] == TensorProto.INT64 and plan.scope_of["copy"] is plan.graph
        assert plan.float_initializer("copy") is plan.quantizer.initializers["copy"] is plan.graph.initializer[-2]
        assert plan.float_initializer("integers") is None and plan.constant("x") is None
        assert plan.names.fresh("copy") == "copy_1"
        checked.append(plan.opset)

    with with_steps((planner.PLAN, step)):
        probing.static(dense(), extra_options={"TensorQuantOverrides": overrides})
    assert checked == [17]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"op_types_to_quantize": ["MatMul", "Tanh", "CONV"]},
            "operator type, which has no effect: 'CONV' (did you mean 'Conv'?)",
        ),
        ({"nodes_to_exclude": ["first_Add", "first_Transpose", "zzz"]}, "node name, which has no effect: 'zzz'"),
        ({"nodes_to_exclude": ["second_MatMul"]}, "node name, which has no effect: 'second_MatMul' (did you mean"),
        (
            {"extra_options": {"weightsymmetric": 1}},
            "extra option, which has no effect: 'weightsymmetric' (did you mean 'WeightSymmetric'?)",
        ),
    ],
    ids=["type", "node", "no-gemm", "option"],
)
def test_what_is_misspelt_is_named_with_its_kind(options, message):
    with warns("Unknown") as caught:
        probing.dynamic(dense(), **options)
    assert str(caught[0].message).startswith(f"Unknown {message}")
