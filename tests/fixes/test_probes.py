"""The table of fixes cannot lie: each range is held against its probe, on each release that tox runs."""

import pytest
from support import ROOT, upstream

import ortquant_fixes
from ortquant_fixes.fixes.catalogue import CATALOGUE
from ortquant_fixes.fixes.diagnosis import shows_fault
from ortquant_fixes.fixes.release import release_is, version
from ortquant_fixes.patching.gate import patches_of

each_fix = pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.name)


@each_fix
def test_upstream_has_the_fault_exactly_on_the_stated_releases(fix):
    with upstream():
        shown = shows_fault(fix)
    if shown is None:
        pytest.skip("the probe needs a later quantizer")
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
    assert rows == [f"| `{fix.name}` | {fix.fault} | `{fix.releases}` | {fix.report} |" for fix in CATALOGUE]


def test_each_seam_has_one_target_and_so_one_wrapper():
    targets = {patch.target for fix in CATALOGUE for patch in patches_of(fix, version())}
    assert len({(target.module, target.path) for target in targets}) == len(targets)
