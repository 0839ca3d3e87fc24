import importlib
import inspect
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
from support import needs_quantizer, no_warning, python, refuses, warns

import ortquant_fixes
from ortquant_fixes.patching.gate import covers

SHAPES = importlib.import_module("onnxruntime.tools.symbolic_shape_infer").SymbolicShapeInference


def active():
    return {each.name for each in ortquant_fixes.status() if each.active}


def snapshot():
    state = {}
    for name, module in list(sys.modules.items()):
        for key, value in (
            vars(module).items() if name.startswith("onnxruntime.") or name == "symbolic_shape_infer" else ()
        ):
            if inspect.isfunction(value):
                state[name, key] = (value.__code__, value.__kwdefaults__, dict(vars(value)))
            elif inspect.isclass(value) and "onnxruntime" in value.__module__:
                state[name, key] = {k: (v, getattr(v, "__code__", 0)) for k, v in vars(value).items() if callable(v)}
    return state, list(sys.meta_path)


def test_undo_is_exact_after_racing_installs():
    ortquant_fixes.uninstall()
    before, barrier = snapshot(), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (barrier.wait(), ortquant_fixes.install()), range(4)))
    assert snapshot() != before
    ortquant_fixes.uninstall()
    assert snapshot() == before
    assert active() == set()


def test_only_and_skip_follow_what_a_fix_needs(monkeypatch):
    ortquant_fixes.install(only=["false-shapes"])
    assert active() == {"false-shapes", "shape-fallback"}
    monkeypatch.setenv("ORTQUANT_FIXES_SKIP", " shape-fallback, verification,")
    ortquant_fixes.install(skip="declared-outputs")
    reasons = {each.name: each.reason for each in ortquant_fixes.status() if not each.active}
    assert reasons["verification"] == "skipped by ORTQUANT_FIXES_SKIP"
    assert reasons["declared-outputs"] == "skipped by skip="
    assert "needs shape-fallback" in reasons["false-shapes"]


def test_an_unknown_name_in_only_is_refused_and_changes_nothing():
    before = active()
    with refuses("'bias-copy' in only=; the nearest is 'bias-copies'"):
        ortquant_fixes.install(only=["bias-copy"])
    assert active() == before


@pytest.mark.parametrize(
    ("version", "inside"),
    [
        ("1.24.0.dev20251101", True),
        ("1.24.0rc1", True),
        ("1.27.1+cu128", True),
        ("1.28.0.dev1", False),
        ("1.23.2", False),
    ],
)
def test_dev_and_local_builds_count_as_their_release(version, inside):
    assert covers(">=1.24,<1.28", version) == inside


def test_a_fix_whose_target_changed_is_left_out_with_one_warning(monkeypatch):
    ortquant_fixes.uninstall()
    monkeypatch.setattr(SHAPES._infer_Constant, "__code__", (lambda self, more, node: None).__code__)
    monkeypatch.delattr(SHAPES, "_infer_Loop")
    with warns("constant-attributes.*signature.*control-flow-shapes.*gone") as caught:
        ortquant_fixes.install()
    assert len(caught) == 1
    assert {"constant-attributes", "control-flow-shapes"}.isdisjoint(active()) and "shape-fallback" in active()
    with no_warning():
        ortquant_fixes.install()
    ortquant_fixes.uninstall()


@needs_quantizer
def test_open_ended_fixes_stay_on_in_a_later_release(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "9.0.0")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # An old release differs from the newest tested one.
        ortquant_fixes.install()
    assert "name-clashes" in active() and "foldable-if" not in active()


def test_another_patchers_method_survives_undo():
    ours = SHAPES._infer_Constant
    SHAPES._infer_Constant = theirs = lambda self, node: ours(self, node)
    ortquant_fixes.uninstall()
    assert SHAPES._infer_Constant is theirs
    SHAPES._infer_Constant = ours


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_apply_is_silent_and_works_in_either_import_order(first):
    lines = ["from onnxruntime.quantization.shape_inference import quant_pre_process as run"]
    lines.insert(0 if first else 1, "import ortquant_fixes.apply")
    lines += [
        "import inspect",
        "assert 'skip_optimization' in inspect.signature(run).parameters",
        "run('no.onnx', 'o')",
    ]
    done = python("-c", "\n".join(lines))
    assert done.stdout == "" and done.stderr.startswith("Traceback") and "MissingFileError" in done.stderr


def test_the_package_itself_imports_nothing_heavy():
    done = python("-c", "import sys, ortquant_fixes; print({'onnx', 'onnxruntime', 'numpy'} & set(sys.modules))")
    assert done.stdout.strip() == "set()"


def test_the_second_copy_of_shape_inference_is_fixed_too():
    program = """
import ortquant_fixes.apply
from onnxruntime.transformers.shape_infer_helper import SymbolicShapeInferenceHelper
from ortquant_fixes.fixes import probing
helper = SymbolicShapeInferenceHelper(probing.model(
    "g (float[N, 6] x) => (float[A, B] y) { s = Constant<value_ints = [-1, 3]>()  y = Reshape(x, s) }"))
print(helper.infer({"N": 2}), helper.get_edge_shape("y"))
"""
    done = python("-c", program)
    assert done.stdout.strip() == "True [4, 3]", done.stderr
