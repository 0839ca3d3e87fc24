"""The table of fixes cannot lie: each range is held against its probe, on each release that tox runs."""

import os
import random

import pytest
from support import ROOT, upstream

import ortquant_fixes
from ortquant_fixes.fixes.catalogue import CATALOGUE
from ortquant_fixes.fixes.diagnosis import shows_fault
from ortquant_fixes.patching.gate import patches_of
from ortquant_fixes.runtime.release import release_is, version

each_fix = pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.name)


@each_fix
def test_upstream_has_the_fault_exactly_on_the_stated_releases(fix):
    with upstream():
        shown = shows_fault(fix)
    if shown is None and release_is("<1.24"):
        pytest.skip("the releases at hand cannot run the probe")
    assert shown == release_is(fix.releases)


@each_fix
def test_the_fix_cures_its_probe_among_all_and_alone(fix):
    assert not shows_fault(fix)
    ortquant_fixes.install(only=[fix.name])
    assert not shows_fault(fix)


def test_every_fix_for_this_release_finds_its_targets():
    assert [each.name for each in ortquant_fixes.status() if each.active != release_is(each.releases)] == []


def test_the_docs_table_is_the_catalogue():
    rows = [line for line in (ROOT / "docs/fixes.md").read_text("utf-8").splitlines() if line.startswith("| `")]
    assert rows == [
        f"| `{fix.name}` | {fix.kind.value} | {fix.fault} | `{fix.releases}` | {fix.report} |" for fix in CATALOGUE
    ]


def test_each_seam_has_one_target_and_so_one_wrapper():
    targets = {patch.seam for fix in CATALOGUE for patch in patches_of(fix, version())}
    assert len({(target.module, target.path) for target in targets}) == len(targets)


def needing(name):
    """The fix, and those that go off with it."""
    found = {name}
    for fix in CATALOGUE:
        if not found.isdisjoint(fix.needs):
            found.add(fix.name)
    return found


# The probes of these show nothing while another fix keeps the model away from the fault.
CURED_TWICE = {
    "release-check": ["verification"],
    "input-folder": ["quantize-weights"],
    "old-opsets": ["channel-axes"],
    "gemm-bias-shape": ["channel-axes"],
    "borrowed-scales": ["bias-copies"],
    "memory-pattern": ["run-order"],
}


@each_fix
def test_a_fix_that_is_skipped_alone_is_off_and_harms_no_other(fix):
    if not release_is(fix.releases):
        pytest.skip("it is off anyway")
    # default-session would leave in float whatever does not load.
    ortquant_fixes.install(skip=[fix.name, "default-session", *CURED_TWICE.get(fix.name, ())])
    assert shows_fault(fix) is not False  # None: the installed onnx cannot run the probe.
    ortquant_fixes.install(skip=[fix.name])
    off = needing(fix.name)
    assert {each.name for each in ortquant_fixes.status() if each.active != release_is(each.releases)} <= off
    # All pairs would take minutes, so each is held against the fixes that share a seam or a stage with it.
    shared = {getattr(part, "target", None) or getattr(part, "stage", None) for part in fix.cure} - {None}
    others = [other for other in CATALOGUE if other.name not in off and release_is(other.releases)]
    near = [
        o for o in others if any((getattr(p, "target", None) or getattr(p, "stage", None)) in shared for p in o.cure)
    ]
    chosen = (
        others
        if os.environ.get("HYPOTHESIS_PROFILE") == "long"
        else random.Random(fix.name).sample(near, min(len(near), 4))
    )
    assert [other.name for other in chosen if shows_fault(other)] == []


def test_the_docs_list_each_function_that_is_replaced():
    text = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("architecture.md", "tools.md"))
    replaced = {patch.seam.path for fix in CATALOGUE for patch in patches_of(fix, version()) if patch.replaces}
    assert [path for path in sorted(replaced) if f"`{path.rpartition('.')[2]}`" not in text] == []
