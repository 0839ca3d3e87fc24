"""Upstream and the fixes, each in a process of its own, write the same bytes."""

import json
from pathlib import Path

from support import python


def digests(side):
    done = python(Path(__file__).with_name("worker.py"), side, "digests.json")
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(Path("digests.json").read_text())


def test_the_whole_matrix():
    theirs, ours = digests("upstream"), digests("patched")
    assert digests("upstream") == theirs, "upstream does not agree with itself"
    assert len(theirs) >= 10 and [job for job in theirs if ours[job] != theirs[job]] == []
