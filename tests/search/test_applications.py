"""Folders of models, and applications that are judged by their answers."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import needs_quantizer, op_types, posix, refuses

from ortquant_fixes import compare, quantize_to_target
from ortquant_fixes.cli.main import main
from ortquant_fixes.fixes import probing
from ortquant_fixes.measure.answers import answer_loss
from ortquant_fixes.measure.timing import Speed
from ortquant_fixes.search.search import Search
from ortquant_fixes.storage.folders import MANIFEST

pytestmark = needs_quantizer
INPUTS = list(np.random.default_rng(0).standard_normal((60, 12, 64), "f"))
LAYER = "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"
NAMES = ("encoder.onnx", "parts/decoder.onnx")


@pytest.fixture(autouse=True)
def _a_folder_and_no_clock(monkeypatch):
    monkeypatch.setattr(Speed, "of", lambda _ratios: Speed(2, 1.9, 2.1))
    Path("float/parts").mkdir(parents=True)
    Path("float/parts/vocabulary.txt").write_text(" ".join(f"word{index}" for index in range(64)), "utf-8")
    onnx.save(probing.model(LAYER, w=(64, 64)), "float/encoder.onnx")
    onnx.save(probing.model(LAYER, w=(64, 64)), "float/parts/decoder.onnx", save_as_external_data=True, location="w")


def load_scores(folder):
    first, second = (onnxruntime.InferenceSession(Path(folder, name).as_posix()) for name in NAMES)
    return lambda x: second.run(None, {"x": first.run(None, {"x": x})[0]})[0]


def load(folder):
    scores, words = load_scores(folder), Path(folder, "parts/vocabulary.txt").read_text("utf-8").split()
    return lambda x: " ".join(words[index] for index in scores(x).argmax(1))


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def ruined_copy():
    quantize_to_target("float", "out")
    onnx.save(probing.model(LAYER, w=np.eye(64, dtype="f")), "out/encoder.onnx")


def test_without_data_each_model_is_quantized_and_the_other_files_are_copied():
    result = quantize_to_target("float", "out")
    assert result.ok and "made up" in result.verdict
    assert set(contents("out")) == {*NAMES, "parts/vocabulary.txt", MANIFEST}
    assert all("MatMulInteger" in op_types(onnx.load(f"out/{name}")) for name in NAMES)
    assert [each.path for each in result.comparison.models] == list(NAMES)
    assert result.comparison.quantized_bytes == sum(Path("out", name).stat().st_size for name in NAMES)


def test_a_target_on_the_answers_is_judged_on_inputs_that_chose_nothing():
    result = quantize_to_target("float", "out", INPUTS, app=load, target="wer=0.3")
    held_out = [x for number, x in enumerate(INPUTS) if number not in result.selection_samples]
    expected, actual = ([app(x).split() for x in held_out] for app in (load("float"), load("out")))
    assert result.ok and result.comparison.samples == len(held_out) == 40
    assert 0 < result.score == pytest.approx(np.mean(np.array(expected) != np.array(actual)), abs=0.005)
    assert result.score < result.bound <= 0.3 and result.comparison.changed_answers


def test_only_the_model_that_causes_the_loss_gets_more_precision():
    def load_fine_digits(folder):
        """The answer depends on digits of the decoder's result that no int8 model keeps."""
        first, second = (onnxruntime.InferenceSession(Path(folder, name).as_posix()) for name in NAMES)
        return lambda x: [first.run(None, {"x": x})[0].shape, int(second.run(None, {"x": x})[0].sum() * 1000)]

    result = quantize_to_target("float", "out", INPUTS, app=load_fine_digits, target="equal=0.9")
    assert result.ok and "MatMulInteger" in op_types(onnx.load("out/encoder.onnx"))
    assert contents("out/parts") == contents("float/parts")
    assert result.candidates[0].score < 0.1 and result.candidates[-1].chosen


def test_without_a_target_no_ruined_model_is_handed_over():
    """The second layer cancels the first one's large results, which no dynamic recipe survives."""
    text = "g (float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w)  b = MatMul(x, v)  y = Sub(a, b) }"
    random = np.random.default_rng(0)
    w = random.standard_normal((64, 64), "f") * 1000
    onnx.save(probing.model(text, w=w, v=w + random.standard_normal((64, 64), "f")), "float/encoder.onnx")
    result = quantize_to_target("float", "out", INPUTS, app=load)
    assert result.ok and result.comparison.agreement["answer"]["wer"] < 0.2


def test_a_model_that_never_runs_gets_made_up_inputs_and_a_quantized_one_stays():
    onnx.save(probing.model(LAYER, w=(64, 64)), "float/spare.onnx")
    onnx.save(probing.dynamic(probing.model(LAYER, w=(64, 64))), "float/done.onnx")
    result = quantize_to_target("float", "out", INPUTS[:6], app=load)
    assert result.ok and any("'spare.onnx'" in note and "made-up" in note for note in result.comparison.notes)
    assert contents("out")["done.onnx"] == contents("float")["done.onnx"]


def share_of_same_starts(expected, actual):
    return np.mean([a[:9] == b[:9] for a, b in zip(expected, actual, strict=True)])


def then(load_first, convert):
    def load_both(folder):
        first = load_first(folder)
        return lambda x: convert(first(x))

    return load_both


TARGETS = {
    "wer": (load, {"target": "wer=0.3"}),
    "text": (load, {"target": "text=0.85"}),
    "tokens": (then(load_scores, lambda y: y.argmax(1).tolist()), {"target": "wer=0.3"}),
    "labels": (
        then(load, lambda y: [{"label": y.split()[0], "score": 0.9}, {"label": "other", "score": 0.1}]),
        {"target": "top1=0.7"},
    ),
    "a stream": (then(load, lambda y: iter(y.split())), {"target": "wer=0.3"}),
    "top1": (load_scores, {"target": "top1=0.8"}),
    "cosine": (then(load_scores, lambda y: {"a": y, "b": "text"}), {"target": "cosine=0.99"}),
    "mask": (then(load_scores, lambda y: y[None, None]), {"target": "mask=0.8,threshold=0"}),
    "own": (load, {"target": 0.7, "metric": share_of_same_starts}),
}


@pytest.mark.parametrize(("app", "options"), TARGETS.values(), ids=TARGETS)
def test_compare_passes_a_good_folder_and_fails_a_ruined_one(app, options):
    quantize_to_target("float", "good", reduce_range=True, per_channel=True)
    ruined_copy()
    assert compare("float", "good", INPUTS, app=app, **options).ok
    assert compare("float", "out", INPUTS, app=app, **options).outcome == "missed"


@pytest.mark.parametrize(
    ("metric", "expected", "actual", "loss"),
    [
        ("wer", "Hello, world.", "hello world", (0, 2)),
        ("wer", "it is -5", "it is 5", (1, 3)),
        ("wer", "a b", "a b b b b", (3, 2)),
        ("wer", "किताब", "कताब", (1, 1)),
        ("wer", "a b", None, (2, 2)),
        ("text", "abc", "abdc", (1, 4)),
        ("equal", {"a": [1, 2]}, {"a": [1, 2, 3]}, (1, 1)),
    ],
)
def test_the_errors_in_one_answer(metric, expected, actual, loss):
    assert answer_loss(metric, expected, actual) == loss


def test_an_answer_in_a_reused_buffer_is_not_compared_with_itself():
    def load_reusing(folder):
        scores = load_scores(folder)
        return lambda x: np.copyto(buffer, scores(x)) or buffer

    buffer = np.zeros((12, 64), "f")
    ruined_copy()
    assert compare("float", "out", INPUTS, app=load_reusing, target="cosine=0.9").outcome == "missed"


def test_a_load_function_that_ignores_its_folder_is_refused():
    ruined_copy()
    with refuses("ran the float models"):
        compare("float", "out", INPUTS, app=lambda _: load("float"), target="wer=0.3")


def test_an_error_in_the_application_names_the_input_and_leaves_nothing():
    def load_failing(folder):
        answer = load(folder)
        return lambda x: answer(x) if x[0, 0] != INPUTS[7][0, 0] else {}["no such word"]

    with refuses(r"on input 7 .* KeyError: 'no such word'") as caught:
        quantize_to_target("float", "out", INPUTS, app=load_failing, target="wer=0.3")
    assert isinstance(caught.value.__cause__, KeyError) and os.listdir() == ["float"]


def test_an_interrupted_run_leaves_the_earlier_result_whole(monkeypatch):
    quantize_to_target("float", "out")
    before, save = contents("out"), Search.save

    def interrupted(self, choice, destination):
        if destination.name == "decoder.onnx":
            raise KeyboardInterrupt
        save(self, choice, destination)

    monkeypatch.setattr(Search, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize_to_target("float", "out", per_channel=True)
    assert contents("out") == before and sorted(os.listdir()) == ["float", "out"]


@pytest.mark.parametrize("name", ["notes.txt", "encoder.onnx"])
def test_only_an_untouched_result_of_ours_is_replaced(name):
    assert quantize_to_target("float", "float/int8").ok and quantize_to_target("float", "float/int8").ok
    assert not Path("float/int8/int8").exists()
    Path("float/int8", name).write_bytes(b"mine")
    with refuses(f"did not write.*'{name}'"):
        quantize_to_target("float", "float/int8")
    assert Path("float/int8", name).read_bytes() == b"mine"


@posix
def test_a_file_outside_the_folder_is_not_copied_into_the_result():
    Path("secret").write_bytes(b"key")
    Path("float/config.json").symlink_to("../secret")
    quantize_to_target("float", "out")
    assert Path("out/config.json").is_symlink() and Path("out/config.json").read_bytes() == b"key"


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (("float", "float"), {}, "would replace the float models"),
        (("float", "out"), {"data": INPUTS}, "with --app"),
        (("float", "out"), {"app": load}, "needs inputs"),
        (("float", "out"), {"app": load, "data": []}, "no inputs"),
        (("float", "out"), {"app": lambda _: None, "data": INPUTS}, "returned a NoneType"),
        (("float", "out"), {"app": then(load, lambda _: None), "data": INPUTS}, "returns None for every"),
        (("float", "out"), {"app": load_scores, "data": INPUTS, "target": "wer=0.1"}, "needs answers with text"),
        (("float", "out"), {"app": load, "data": INPUTS, "target": "cosine=0.9"}, "hold no numbers"),
        (("float/encoder.onnx", "out"), {"app": load, "data": INPUTS}, "not a folder"),
        (("float/encoder.onnx", "out"), {"data": INPUTS, "target": "wer=0.1"}, "answers of an application"),
    ],
)
def test_refusals(paths, options, message):
    with refuses(message):
        quantize_to_target(*paths, **options)
    assert os.listdir() == ["float"]


def test_both_commands_take_an_application_and_the_page_shows_answers_as_text(capsys):
    Path("my_app.py").write_text(
        f"from {__name__} import INPUTS, load as plain\n"
        "load = lambda folder: lambda x, f=plain(folder): '<script> ' + f(x)\ninputs = lambda: INPUTS\n",
        "utf-8",
    )
    flags = ["--app", "my_app.py:load", "--data", "my_app.py:inputs", "--target", "wer=0.3"]
    assert main(["quantize", "float", "out", *flags, "--report", "page.html"]) == 0
    page = Path("page.html").read_text("utf-8")
    assert "word error rate" in capsys.readouterr().out and "&lt;script&gt;" in page and "<script>" not in page
    assert main(["compare", "float", "out", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["comparison"]["samples"] == 60
