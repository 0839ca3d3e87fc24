"""A release later than those tested is simulated by a record whose fingerprints differ from the installed code."""

import json

import onnxruntime
import pytest
from support import assert_parity, dense, needs_quantizer, no_warning, warns

import ortquant_fixes
from ortquant_fixes.fixes import catalogue, probing, seams
from ortquant_fixes.fixes.tools import tool_seams as tools
from ortquant_fixes.patching import fingerprints
from ortquant_fixes.patching.fix import Fix, Patch, Seam
from ortquant_fixes.patching.selection import Selection, call, entering
from ortquant_fixes.runtime import release

MODULES = [*(module for code in seams.EVERYTHING for module in code.modules), *tools.MODULES]
CALIBRATE, (SHAPES,) = "onnxruntime.quantization.calibrate", seams.SHAPES.modules


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "fingerprints.json"
    path.write_text('{"release": "0", "modules": {}}')
    fingerprints.Fingerprints(path).record("1.0", MODULES)
    return path


@pytest.fixture
def change(record, monkeypatch):
    later = fingerprints.Fingerprints(record)
    monkeypatch.setattr(catalogue.INSTALLER, "fingerprints", later)
    return lambda module, path: later.modules[module].update({path: "other", "<file>": "other"})


def statuses():
    return {each.name: each for each in ortquant_fixes.status()}


def test_prose_and_layout_do_not_count_and_code_does():
    plain = "class A:\n    def f(x=1):\n        return f'{x:>3}'\n"
    wordy = 'class A:\n    """Words."""\n    def f(\n x=1):  # Why.\n        """More."""\n        return f"{x:>3}"\n'
    first, second = fingerprints.of_source(plain), fingerprints.of_source(wordy)
    assert first.keys() == second.keys() == {"<file>", "A.f"} and first["A.f"] == second["A.f"]
    assert fingerprints.of_source(plain.replace("1", "0"))["A.f"] != first["A.f"]
    assert fingerprints.of_source("A = 1")["<constants>"] != fingerprints.of_source("A = 2")["<constants>"]


def test_the_record_is_that_of_its_release(record):
    """On a later release this fails for each function that has changed. CONTRIBUTING.md says what to do then."""
    known = catalogue.FINGERPRINTS
    if release.release_is(f"<{known.release}"):
        pytest.skip("an earlier release")
    found = json.loads(record.read_text())["modules"]
    changed = {
        f"{module}: {path}"
        for module in found
        for path in (found[module].keys() | known.modules.get(module, {}).keys()) - {"<file>"}
        if found[module].get(path) != known.modules.get(module, {}).get(path)
    }
    assert changed == set()


def test_fingerprints_count_from_their_release_on(record):
    known = fingerprints.Fingerprints(record)
    assert not known.apply_to("0.9.9") and all(map(known.apply_to, ("1.0.0", "1.0.0.dev1", "1.0.1+cu12")))


def test_equal_fingerprints_change_nothing(change):
    before = statuses()
    change(CALIBRATE, "<file>")
    with no_warning():
        ortquant_fixes.install()
    assert statuses() == before


@needs_quantizer
def test_a_changed_function_turns_speed_off_and_leaves_wrapping_on(change):
    change(CALIBRATE, "MinMaxCalibrater.compute_data")
    with no_warning():
        ortquant_fixes.install()
    found = statuses()
    assert not found["direct-minmax"].active and "MinMaxCalibrater.compute_data" in found["direct-minmax"].reason
    assert found["minmax-fold"].active and found["minmax-fold"].differs == ("MinMaxCalibrater.compute_data",)
    assert found["channel-vectors"].active
    assert probing.calls(lambda: probing.static(dense()), "add_reduce_min_max")
    assert_parity(lambda: probing.static(dense()))


def test_a_changed_function_that_we_cannot_do_without_is_named_once(change):
    change(SHAPES, "SymbolicShapeInference._infer_impl")
    with warns(f"{onnxruntime.__version__}.*_infer_impl") as caught:
        ortquant_fixes.install()
        ortquant_fixes.install()
    assert len(caught) == 1 and statuses()["shape-fallback"].active


def test_an_argument_that_we_do_not_know_goes_to_upstream(change):
    change(CALIBRATE, "entropy")
    target = Seam(CALIBRATE, "entropy")
    fix = Fix("f", "", bool, (Patch(target, lambda proceed, old: "ours"),), releases="")
    with entering(selection=Selection([fix], "2", catalogue.INSTALLER.fingerprints)):
        assert call(target, lambda old, new=None: new, 1) == "ours"
        assert call(target, lambda old, new=None: new, 1, new="theirs") == "theirs"


def test_a_replacement_never_cuts_off_a_patch_that_wraps():
    target = Seam(CALIBRATE, "entropy")
    patches = Patch(target, lambda _: "replaced", replaces=True), Patch(target, lambda proceed: f"({proceed()})")
    for ordered in (patches, patches[::-1]):
        fixes = [Fix(str(index), "", bool, (patch,), releases="") for index, patch in enumerate(ordered)]
        with entering(selection=Selection(fixes, "2")):
            assert call(target, str) == "(replaced)"
