"""The installer on a toy upstream and a toy catalogue, so that each decision shows by itself."""

import functools
import importlib
import inspect
import json
import sys
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import no_warning, warns

import ortquant_fixes
from ortquant_fixes.patching import fingerprints, foreign, gate
from ortquant_fixes.patching.fix import Code, Fix, Host, Kind, Patch, Seam, Stage, Step
from ortquant_fixes.patching.foreign import own_function
from ortquant_fixes.patching.installer import Installer, Shim, fixed_subclass
from ortquant_fixes.patching.selection import bind, steps

SOURCE = """
Registry = {}
def helper(): return "helper"
def work(first: int, second=2, *, third=3): return helper()
class Tool:
    def run(self): return "run"
    def other(self): return work(1)
    @staticmethod
    def static(): return "static"
"""
WORK, RUN, TOY = Seam("toy", "work", "first second"), Seam("toy", "Tool.run"), Code(("toy",))


@pytest.fixture
def toy(monkeypatch, tmp_path):
    ortquant_fixes.uninstall()
    Path("toy.py").write_text(SOURCE, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(foreign, "_UPSTREAM", frozenset({"toy"}))
    monkeypatch.setattr(foreign, "_KNOWN_PACKAGES", foreign._KNOWN_PACKAGES | {"toy"})
    yield importlib.import_module("toy")
    del sys.modules["toy"]


@pytest.fixture
def installer(toy):
    Path("record.json").write_text('{"release": "0", "modules": {}}', "utf-8")
    fingerprints.Fingerprints(Path("record.json")).record("2.0", ["toy"])
    installer = Installer([], lambda: "2.0", fingerprints.Fingerprints(Path("record.json")), {})
    yield installer
    installer.uninstall()


def wrap(label, target=WORK, **options):
    return Patch(target, lambda proceed, *args, **kwargs: f"{label}({proceed(*args, **kwargs)})", **options)


def fix(name, *cure, kind=Kind.CORRECTNESS, releases=">=1", **options):
    return Fix(name, f"the fault of {name}", bool, cure, kind=kind, releases=releases, **options)


def reasons(installer):
    return {each.name: each.reason for each in installer.status()}


def test_the_order_of_patches(toy, installer):
    stage = Stage("stage", Host("host", (wrap("host"), wrap("old host", releases="<2"))))
    installer.catalogue = [
        fix("a", wrap("replacement", replaces=True), wrap("a")),
        fix("b", wrap("b"), wrap("later", releases=">2"), Step(stage, str)),
    ]
    installer.install()
    assert toy.work(1) == "host(a(b(replacement(helper))))" and [step(1) for step in steps(stage)] == ["1"]
    installer.install(only="a")
    assert toy.work(1) == "a(replacement(helper))" and steps(stage) == []


def test_a_shim_looks_like_its_function_and_is_undone(toy):
    signature, code = inspect.signature(toy.work), toy.work.__code__
    shim = Shim(toy.work, WORK)
    assert toy.work.__code__ is not code and inspect.signature(toy.work) == signature
    assert (toy.work.__code__.co_name, shim.original.__name__, shim.original.__qualname__) == ("work",) * 3
    assert shim.undo() and toy.work.__code__ is code
    shim = Shim(toy.work, WORK)
    toy.work.__code__ = theirs = toy.helper.__code__
    assert not shim.undo() and toy.work.__code__ is theirs


def test_a_helper_is_patched_only_inside_our_calls(toy, installer):
    installer.catalogue = [fix("a", wrap("a"), wrap("h", Seam("toy", "helper", is_helper=True)))]
    installer.install()
    assert (toy.helper(), toy.work(1)) == ("helper", "a(h(helper))")


def test_arguments_are_bound_with_upstreams_defaults(toy, installer):
    names = Patch(WORK, lambda proceed, *args, **kwargs: bind(proceed, *args, **kwargs).arguments)
    installer.catalogue = [fix("a", names, wrap("inner"))]
    installer.install()
    assert toy.work(1, third=4) == {"first": 1, "second": 2, "third": 4}


def test_each_reason_for_a_fix_to_be_off(toy, installer):
    installer.catalogue = [fix("a", wrap("a")), fix("b", needs=("a",)), fix("c", releases="<2"), fix("d")]
    assert reasons(installer) == {**dict.fromkeys("abd", "not installed"), "c": "onnxruntime 2.0 is outside <2"}
    assert not any(each.active for each in installer.status())
    installer.install(only=["b", "c"], skip="a")
    assert reasons(installer) == {
        "a": "skipped by skip=",
        "b": "needs a, which is off",
        "c": "onnxruntime 2.0 is outside <2",
        "d": "not in only=",
    }
    installer.install()
    expected = gate.FixStatus("a", "the fault of a", ">=1", True, "onnxruntime 2.0 is within >=1", "correctness")
    assert installer.status()[0] == expected


def test_an_unknown_name_to_skip_is_told_once_and_the_others_count(installer, monkeypatch):
    installer.catalogue = [fix("alpha"), fix("beta")]
    with warns("^Unknown fix 'bta' in skip=; the nearest is 'beta'"):
        installer.install(skip="alpha,bta")
    assert [each.active for each in installer.status()] == [False, True]
    monkeypatch.setenv("ORTQUANT_FIXES_SKIP", "x")
    with warns("'x' in ORTQUANT_FIXES_SKIP") as caught:
        installer.install()
        installer.call_with_fixes(str)
    assert len(caught) == 1


def test_what_steps_aside_for_a_patcher(toy, installer):
    installer.catalogue = [
        fix("fast", wrap("fast"), kind=Kind.SPEED, relies_on=(TOY,)),
        fix("faster", wrap("faster"), kind=Kind.SPEED, needs=("fast",)),
        fix("narrow", wrap("narrow"), kind=Kind.SPEED, relies_on=(TOY.only("run"),)),
        fix("careful", wrap("cure"), relies_on=(TOY,), fallback=(wrap("fallback"),)),
        fix("firm", wrap("firm"), relies_on=(TOY,)),
    ]
    installer.install()
    assert toy.work(1) == "fast(faster(narrow(cure(firm(helper)))))"
    toy.Tool.other = lambda self: "theirs"
    assert toy.work(1) == "narrow(fallback(firm(helper)))"
    assert [(each.active, each.reason) for each in installer.status()] == [
        (False, "steps aside, as Tool.other changed"),
        (False, "steps aside, as fast steps aside"),
        (True, "onnxruntime 2.0 is within >=1"),
        (True, "only wraps, as Tool.other changed"),
        (True, "stays on, though Tool.other changed"),
    ]


def test_foreign_code_in_a_module(toy):
    assert foreign.in_module("toy") == foreign.in_module("toy_that_is_gone") == []
    toy.Registry.update(Ours=toy.Tool, Theirs=SimpleNamespace)
    toy.helper = functools.partial(toy.helper)
    toy.Tool.static = staticmethod(lambda: "theirs")
    assert foreign.in_module("toy") == [("toy", "Registry.Theirs"), ("toy", "helper"), ("toy", "Tool.static")]


def test_a_name_that_its_module_never_looks_up_may_be_rebound(toy):
    toy.Tool = lambda: None
    assert foreign.in_module("toy") == []


def test_foreign_code_in_an_object(toy):
    class Mine(toy.Tool):
        def run(self): ...
        def added(self): ...

    plain = toy.Tool()
    assert foreign.in_object(plain) == foreign.in_object(None) == []
    plain.other, plain.part = (lambda: None), Mine()
    assert foreign.in_object(plain) == [("toy", "Tool.other"), ("toy", "Mine.run")]


def test_upstreams_function_is_found_behind_a_wrapper(toy):
    original = toy.work
    toy.work = functools.wraps(original)(lambda *args: original(*args))
    assert own_function(toy, "work") is original and own_function(toy, "Tool.static") is toy.Tool.static
    toy.helper = lambda: None
    assert own_function(toy, "helper") is None and gate.mismatch(Seam("toy", "helper", "x"), {}) is None


def test_one_warning_tells_all_that_a_later_release_changed(toy, installer):
    installer.fingerprints.modules["toy"].update({"<file>": "other", "work": "other", "Tool.run": "other"})
    installer.catalogue = [
        fix("a", wrap("a", Seam("toy", "absent"))),
        fix("b", wrap("b", Seam("toy", "helper", "x"))),
        fix("c", wrap("c", replaces=True), Host("host", (wrap("host", RUN, replaces=True),))),
        fix("d", wrap("d", replaces=True), kind=Kind.SPEED),
    ]
    with warns("differs") as caught:
        installer.install()
    assert str(caught[0].message) == (
        "onnxruntime 2.0 differs from the tested releases. These fixes are left out: a (absent is gone); "
        "b (helper has another signature). These functions have changed, and our versions still run in their place: "
        "work, Tool.run. Upgrade ortquant-fixes."
    )
    assert toy.work(1) == "c(helper)"
    with no_warning():
        installer.install()
    installer.uninstall()
    with warns("differs"):
        installer.install()


def test_a_subclass_runs_each_patch_once_whether_or_not_it_is_installed(toy, installer):
    installer.catalogue = [fix("a", wrap("a", RUN), wrap("s", Seam("toy", "Tool.static")), wrap("w"))]
    kind = fixed_subclass(toy.Tool, installer)
    assert (kind().other(), toy.work(1), hasattr(toy.work, "__wrapped__")) == ("w(helper)", "helper", False)
    assert (kind.__name__, kind().run(), toy.Tool().run(), kind.static()) == ("Tool", "a(run)", "run", "static")
    installer.install()
    assert kind().run() == "a(run)"
    installer.install(skip="a")
    assert kind().run() == "run"


def test_a_second_copy_of_a_module_is_patched_when_it_is_imported(toy, installer):
    del sys.modules["toy"]
    Path("package").mkdir()
    Path("package/__init__.py").write_text("__path__ = [__file__.rpartition('package')[0]]", "utf-8")
    importlib.invalidate_caches()
    catalogue = [fix("a", wrap("a", Seam("package.toy", "work")))]
    both = Installer(catalogue, lambda: "1.0", installer.fingerprints, {"package.toy": "toy"})
    try:
        both.install()
        assert importlib.import_module("toy").work(1) == "a(helper)"
    finally:
        both.uninstall()
        del sys.modules["package"], sys.modules["package.toy"]


def test_the_record_names_new_gone_and_changed_functions(toy, installer):
    record = json.loads(Path("record.json").read_text("utf-8"))
    assert (record["version"], record["release"]) == (1, "2.0")
    edited = SOURCE.replace("def other", "def new").replace("second=2", "second=1") + "import os  # Does not count."
    Path("toy.py").write_text(edited, "utf-8")
    assert installer.fingerprints.changed_in("toy") == ["Tool.new", "Tool.other", "work"]
    Path("toy.py").unlink()
    assert fingerprints.Fingerprints(Path("record.json")).changed_in("toy") == []  # As in a frozen application.


def test_a_base_class_counts_in_a_fingerprint():
    first, second = (fingerprints.of_source(f"class A({base}): ...") for base in "BC")
    assert first["<constants>"] != second["<constants>"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (typing.Any, False),
        (typing.Literal[1], False),
        (Path, False),
        (Installer, False),
        (json.JSONDecoder, True),
        (json.loads, True),
        (functools.partial(int), True),
    ],
)
def test_which_callables_in_an_upstream_module_are_foreign(value, expected):
    assert foreign.is_foreign(value) is expected


def test_without_its_record_a_frozen_program_compares_nothing():
    assert not fingerprints.Fingerprints(Path("absent.json")).apply_to("99")
