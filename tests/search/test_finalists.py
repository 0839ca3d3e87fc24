"""Which finalist the held-out samples hand over."""

import math

import numpy as np
import pytest

from ortquant_fixes.measure.bounds import Losses
from ortquant_fixes.measure.evaluation import Evaluation
from ortquant_fixes.measure.targets import parse_target
from ortquant_fixes.search.strategy import confirm

NAMES = ("safe", "best", "bold")


def with_errors(errors, **fields):
    return Evaluation(100, [Losses(np.float64(np.arange(100) < errors), np.ones(100), are_counts=True)], **fields)


MET, NOT_SHOWN, MISSED, RUINED = with_errors(0), with_errors(9), with_errors(20), with_errors(0, ruined={"y": "0 dB"})
CASES = {
    "all are confirmed": ((MET, MET, MET), "bold", 3),
    "the cheapest is not": ((MET, MET, NOT_SHOWN), "best", 3),
    "a forecast was too hopeful": ((MET, NOT_SHOWN, MET), "safe", 2),
    "another output is ruined": ((MET, RUINED, MET), "safe", 2),
    "too few samples for any": ((NOT_SHOWN, NOT_SHOWN, NOT_SHOWN), "best", 2),
    "no second chance at met": ((NOT_SHOWN, MET, MET), "safe", 2),
    "even the safest misses": ((MISSED, MET, MET), "safe", 1),
}


def run(evaluations, deadline=math.inf):
    def evaluate(name):
        judged.append(name)
        return evaluations[NAMES.index(name)]

    judged = []
    name, evaluation = confirm(NAMES, NAMES[1], evaluate, parse_target("top1=0.9"), deadline)
    assert evaluation is evaluations[NAMES.index(name)]
    return name, len(judged)


@pytest.mark.parametrize(("evaluations", "chosen", "judged"), CASES.values(), ids=CASES)
def test_the_first_finalist_that_falls_short_ends_it(evaluations, chosen, judged):
    assert run(evaluations) == (chosen, judged)


def test_without_time_it_ends_at_the_search_s_own_choice():
    assert run((MET, MET, MET), deadline=0) == ("best", 2)
