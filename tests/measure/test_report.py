"""What the terminal and the page say, for findings that are made up here."""

import errno
import os
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from ortquant_fixes.measure import comparison, plots, report
from ortquant_fixes.measure.results import (
    Advice,
    CandidateSummary,
    CompareResult,
    Comparison,
    QuantizeResult,
    TensorError,
)

TENSORS = [
    TensorError("a", "Conv", 40, 0),
    TensorError("same", "Relu", 1000, 0),
    TensorError("b", "Gemm", 20, 20, 25.04),
    TensorError("c", "Add", 30, 0),
]
BARE = Comparison(1_000_000, 250_000, 3, 0)
FULL = replace(
    BARE,
    float_nodes=3,
    samples=50,
    agreement={"y": {"top1": 0.98, "cosine": 0.95, "sqnr": None}, "z": {"cosine": None}, "e": {"cosine": 0.999}},
    speedup=1.5,
    speedup_interval=[1.25, 2],
    tensors=TENSORS,
    worst_tensors=TENSORS[2:3],
    absurd_scales={"s": "1e+30"},
    unfused_nodes=["n", "m"],
    notes=["A note."],
    broken_rules=["A rule."],
)
SEARCHED = QuantizeResult(
    ok=True,
    verdict="Target met",
    outcome="met",
    target="mine",
    target_value=25,
    comparison=FULL,
    recipe="dynamic",
    float_reasons={"excluded": 2, "skipped": 1},
    script="import a\nif a < 1: ...",
    calibration_samples=[0],
    selection_samples=[1, 2],
    candidates=[
        CandidateSummary("static", 20, 0.5, False, 10, [0.4, 0.6], 300_000),
        CandidateSummary("dynamic", 30.123, 1.5, True, None, [1.25, 2], 250_000),
        CandidateSummary("broken", None, None, False),
    ],
)


def test_the_facts_of_a_search():
    assert report.facts(SEARCHED) == [
        ("Recipe", "dynamic"),
        ("Size", "1.0 MB -> 250.0 kB (25%)"),
        ("Agreement", "y: top-1 98.0%, cosine 0.9500 (50 samples)"),
        ("Agreement", "z: not comparable; see the notes (50 samples)"),
        ("Agreement", "e: cosine 0.9990 (50 samples)"),
        ("Speed", "1.50x (1.25 to 2.00) of float's"),
        ("Nodes", "3 Conv, MatMul and Gemm nodes quantized, 3 left in float (2: excluded; 1: skipped)"),
        ("Not fused", "n, m"),
        ("Absurd scales", "s = 1e+30"),
        ("Breaks a rule", "A rule."),
        ("Note", "A note."),
    ]


def test_fusion_is_reported_only_where_it_was_looked_at():
    def facts(**changes):
        return dict(report.facts(CompareResult(ok=True, verdict="", comparison=replace(BARE, **changes))))

    assert facts() == {
        "Size": "1.0 MB -> 250.0 kB (25%)",
        "Nodes": "3 Conv, MatMul and Gemm nodes quantized, 0 left in float",
        "Absurd scales": "none",
    }
    assert facts(speedup=1, speedup_interval=[1, 1])["Not fused"] == "none"
    assert facts(unfused_nodes=["n"])["Not fused"] == "n"


class Page(HTMLParser):
    """The text of each element, by the tag that holds it. Every tag must be closed, and no text may lie between."""

    def __init__(self, result):
        super().__init__()
        report.write_page(Path("page.html"), result)
        self.source = Path("page.html").read_bytes().decode("utf-8").replace("\r\n", "\n")
        self.open, self.texts, self.rows = [], {}, []
        self.feed(self.source)
        assert self.open == [] and self.texts.keys() <= {"title", "style", "h1", "h2", "p", "td", "th", "text", "pre"}
        self.plots = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", self.source)]

    def handle_starttag(self, tag, attributes):
        if tag != "meta":
            self.open.append(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.texts.setdefault(self.open[-1], []).append(data)
        if self.open[-1] in ("td", "th"):
            self.rows[-1][-1] += data


def circles(plot):
    return [
        (each[0].text, each.get("class"), *(float(each.get(key)) for key in ("cx", "cy", "r")))
        for each in plot.iter("circle")
    ]


def lines(plot, kind):
    return [each.get("d") for each in plot.iter("path") if each.get("class") == kind]


def test_the_page_of_a_search():
    page = Page(SEARCHED)
    assert page.texts["h2"] == [
        "The candidates",
        "The tensors that harm the outputs most",
        "The error through the network",
        "The same as a program",
    ]
    assert page.rows == [
        *map(list, report.facts(SEARCHED)),
        ["", "Recipe", "mine", "Bound", "Speed", "Size"],
        ["1", "static", "20", "10", "0.50x (0.40 to 0.60)", "30%"],
        ["2", "dynamic (chosen)", "30.12", "", "1.50x (1.25 to 2.00)", "25%"],
        ["3", "broken", "", "", "", "0%"],
        ["", "Tensor", "From", "Outputs' SQNR", "Its own SQNR"],
        ["1", "b", "Gemm", "25.0 dB", "20.0 dB"],
    ]
    assert re.findall("<td class=long>(.*?)<", page.source)[-5:] == [
        "A note.",
        "static",
        "dynamic (chosen)",
        "broken",
        "b",
    ]
    assert "on the 2 samples that chose" in page.texts["p"][0] and page.texts["pre"] == [SEARCHED.script]
    plot = page.plots[0]
    assert plot.get("aria-label") == "mine against speed against float"
    assert circles(plot) == [("1: static", "point", 130.5, 207.2, 4), ("2: dynamic", "good", 675.5, 76.8, 6)]
    assert lines(plot, "rule") == ["M403.0 14V336", "M76 142.8H730"]
    assert lines(plot, "whisker") == ["M130.5 207.2V336.0m-3 0h6", "M76.0 207.2H185.0", "M539.2 76.8H730"]


@pytest.mark.parametrize("changes", [{"objective": "size"}, {"comparison": BARE}], ids=["for-size", "not-timed"])
def test_without_speed_the_candidates_are_plotted_by_size(changes):
    plot = Page(replace(SEARCHED, **changes)).plots[0]
    assert plot.get("aria-label") == "mine against size against float"
    assert [x for _, _, x, _, _ in circles(plot)] == [157.8, 116.9] and len(lines(plot, "whisker")) == 1


def test_one_model_gets_no_plot_of_accuracy_against_speed():
    plotted = Page(CompareResult(ok=True, verdict="Close.", comparison=FULL)).plots
    assert not any("speed" in plot.get("aria-label") for plot in plotted)


def test_the_most_harmful_tensor_has_the_tallest_bar_though_its_own_sqnr_is_the_best():
    tensors = [TensorError("early", "Conv", 40, 0, 10), TensorError("late", "Conv", 15, 0, 20)]
    facts = replace(FULL, tensors=tensors, worst_tensors=tensors[:1])
    harm, error = Page(CompareResult(ok=True, verdict="", comparison=facts)).plots
    assert [each[:2] for each in circles(harm)] == [("early: 90.9%", "bad"), ("late: 9.1%", "point")]
    assert circles(harm)[0][3] < circles(harm)[1][3] and {each[1] for each in circles(error)} == {"point"}


@pytest.mark.parametrize(
    ("outcome", "ok", "mood"),
    [("met", True, "good"), ("not shown", False, "unsure"), ("missed", False, "bad"), (None, True, "plain")],
)
def test_the_headline_has_the_colour_of_the_outcome(outcome, ok, mood):
    assert (
        f'<h1 class="{mood}">é</h1>' in Page(CompareResult(ok=ok, verdict="é", outcome=outcome, comparison=BARE)).source
    )


def test_the_page_of_a_missed_target_has_the_cures():
    facts = replace(FULL, advice=[Advice("<a>", "b", {})])
    page = Page(CompareResult(ok=False, verdict="No", outcome="missed", target="mask", score=0.1, comparison=facts))
    assert ["Cause", "<a>"] in page.rows and ["Cure", "b"] in page.rows


def test_a_page_that_cannot_be_written_is_named(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space")

    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(OSError, match=r"Cannot write 'page\.html'.*No space") as caught:
        Page(SEARCHED)
    assert caught.value.errno == errno.ENOSPC


def test_the_error_plot_has_the_noisy_tensors_in_order_between_labelled_axes():
    plot = ElementTree.fromstring(plots.error_plot(TENSORS))
    assert circles(plot) == [
        ("a: 40.0 dB", "point", 76, 14, 1.5),
        ("b: 20.0 dB", "point", 403, 336, 1.5),
        ("c: 30.0 dB", "point", 730, 175, 1.5),
    ]
    assert plot.find("polyline").get("points") == "76.0,14.0 403.0,336.0 730.0,175.0"
    assert lines(plot, "grid") == [f"M76 {y}H730" for y in (336.0, 255.5, 175.0, 94.5, 14.0)]
    assert [(each.text, float(each.get("x")), float(each.get("y"))) for each in plot.findall("text")] == [
        ("tensor, in the order of the network", 418, 374),
        *((str(20 + 5 * index), 68, 340 - 80.5 * index) for index in range(5)),
        *((str(index), 76 + 327 * index, 354) for index in range(3)),
    ]
    assert plot.find("g/text").text == "SQNR in dB (higher is better)"
    assert plots.error_plot(TENSORS[1:2]) == "<p>No tensor that both models have under one name differs.</p>"


@pytest.mark.parametrize(
    ("scores", "ticks"),
    [([0, 5], range(6)), ([0, 6], [0, 2, 4, 6]), ([-3, 27], [-10, 0, 10, 20, 30]), ([50], [50, 60]), ([0], [0, 0.2])],
)
def test_ticks_are_round_and_cover_the_values(scores, ticks):
    assert plots.score_scale("mine", scores, None).ticks == pytest.approx(list(ticks))


def test_all_the_ticks_around_a_target():
    near_one = [0, 0.9, 0.99, 0.995, 0.998, 0.9985, 0.999, 0.9993, 0.9995, 0.9998, 0.9999, 0.99999, 1]
    assert plots.score_scale("top1", [0, 1], 0.999).ticks == near_one
    steps = [1, 2, 4, 8, 20, 80, 400]
    scale = plots.score_scale("sqnr", [-999, 999], 30)
    assert scale.ticks == sorted([30, *(30 + step for step in steps), *(30 - step for step in steps)])
    assert scale.share(30) == 0.5 and scale.share(31) == pytest.approx(0.566, abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "summary"),
    [
        ({"agreement": {"y": {"cosine": 0.99}}}, "The quantized model is close to float (cosine 0.9900)."),
        ({"agreement": {"y": {"cosine": 0.9}}}, "The quantized model differs noticeably from float (cosine 0.9000)."),
        (
            {"agreement": {"y": {"cosine": 1}, "z": {"cosine": 0.5}}, "speedup": 0.5},
            "The quantized model is far from float (cosine 0.5000). It runs at 0.50x its speed, which is slower.",
        ),
        (
            {
                "agreement": {"y": {"cosine": None}},
                "speedup": 1,
                "absurd_scales": {"s": ""},
                "broken_rules": ["a", "b"],
            },
            "The model has no float output to take a cosine of. It runs at 1.00x its speed. It has 1 absurd scales. "
            "It breaks 2 of the rules for cpu.",
        ),
    ],
    ids=["close", "noticeable", "far", "no-cosine"],
)
def test_the_summary_of_a_model_without_a_target(changes, summary):
    assert comparison.summary(replace(BARE, **changes), SimpleNamespace(resized={})) == summary


def test_the_summary_when_nothing_can_be_compared():
    assert comparison.summary(BARE, None) == "Nothing was measured, as there are no samples."
    resized = SimpleNamespace(resized={"y": 1})
    assert comparison.summary(FULL, resized).startswith("The quantized model's outputs differ in length from float's. ")
