import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, dense, files, needs_quantizer, op_types, python

from ortquant_fixes.cli.main import main
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.catalogue import CATALOGUE

HOSTILE = "<script>alert(1)</script>\x1b[2J"
QUANTIZE = ["quantize", "in.onnx", "out.onnx", "--data", "data.npy"]


@pytest.mark.parametrize(
    ("words", "is_optimized"),
    [
        ("in.onnx out.onnx", True),
        ("--input in.onnx --output out.onnx --skip_optimization False --int_max 999999", True),
        ("--input in.onnx --output out.onnx --skip_optimization True --auto_merge", False),
        ("--skip-optimization in.onnx out.onnx", False),
        ("in.onnx --skip-optimization=no out.onnx --save_as_external_data --external-data-size-threshold 8", True),
    ],
)
def test_preprocess_takes_flags_as_people_type_them(words, is_optimized, capsys):
    onnx.save(
        probing.model("g (float[2, 4] x) => (float[2, 4] y) { t = Transpose(w)  y = MatMul(x, t) }", w=(4, 4)),
        "in.onnx",
    )
    assert main(["preprocess", *words.split()]) == 0
    assert ("Transpose" not in op_types(onnx.load("out.onnx"))) == is_optimized
    assert capsys.readouterr().out.startswith("Wrote out.onnx")


def test_bad_input_gets_one_line_and_a_traceback_only_on_request():
    done = python("-m", "ortquant_fixes.preprocess", "no.onnx", "out.onnx")
    assert (
        done.returncode == 2
        and done.stderr.startswith("error: 'no.onnx' does not exist")
        and done.stderr.count("\n") == 1
    )
    assert "Traceback" in python("-m", "ortquant_fixes.preprocess", "no.onnx", "out.onnx", "--traceback").stderr


def test_status_reports_probes_and_overlapping_distributions(tmp_path):
    (tmp_path / "onnxruntime_gpu-1.20.0.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.20.0.dist-info/METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.20.0\n")
    done = python("-m", "ortquant_fixes", "status", "--probe", "--json", PYTHONPATH=str(tmp_path))
    fixes = json.loads(done.stdout)["fixes"]
    assert done.returncode == 0 and "onnxruntime-gpu 1.20.0 overlap" in done.stderr
    assert [fix["name"] for fix in fixes] == [fix.name for fix in CATALOGUE]
    assert all(fix["probe"] == {"without": "fault", "with": "ok"} for fix in fixes if fix["active"])


SECOND_PROBE_CRASHES = """
import os
from dataclasses import replace
from ortquant_fixes.fixes import catalogue
first, second, *rest = catalogue.CATALOGUE
harmless = [replace(fix, probe=lambda: False) for fix in rest]
catalogue.CATALOGUE = (first, replace(second, probe=lambda: os._exit(5)), *harmless)
"""


def test_a_probe_that_takes_its_process_down_shows_a_fault_and_the_rest_still_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SECOND_PROBE_CRASHES, "utf-8")
    done = python("-m", "ortquant_fixes", "status", "--probe", "--json", PYTHONPATH=str(tmp_path))
    found = [list(fix["probe"].values()) for fix in json.loads(done.stdout)["fixes"]]
    assert found[:3] == [["fault", "ok"], ["fault", "fault"], ["ok", "ok"]] and done.returncode == 1


@pytest.fixture
def model():
    model = dense(32)
    model.graph.node[2].output[0] = model.graph.output[0].name = HOSTILE
    onnx.save(model, "in.onnx")
    np.save("data.npy", np.random.default_rng(0).standard_normal((30, 32)))
    return model


@needs_quantizer
def test_quantize_then_compare_keep_names_as_text(model, capsys):
    assert main([*QUANTIZE, "--calibrate-method", "entropy", "--report", "a.html"]) == 0
    assert main(["compare", "in.onnx", "out.onnx", "--data", "data.npy", "--report", "b.html"]) == 0
    printed = capsys.readouterr()
    assert "cast from float64 to float32" in printed.out and "Harms most" in printed.out
    assert "\x1b" not in printed.out and printed.err == ""
    for page in (Path("a.html").read_text("utf-8"), Path("b.html").read_text("utf-8")):
        assert "<script" not in page and "&lt;script&gt;" in page and page.count("<svg") == 2
    assert_close(model, "out.onnx", 0.2)


@needs_quantizer
def test_a_missed_target_still_writes_a_model_and_exits_1(model, capsys):
    assert main([*QUANTIZE, "--target", "sqnr=120", "--time-limit", "0.01", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["verdict"].startswith("Target missed") and len(result["candidates"]) == 1
    assert any("time limit" in note for note in result["comparison"]["notes"])
    assert_close(model, "out.onnx")


@needs_quantizer
def test_the_script_runs_as_it_is_from_another_folder(model, capsys):
    assert main([*QUANTIZE, "--calibrate-method", "minmax", "--script", "make.py"]) == 0
    assert "quantize_static" not in capsys.readouterr().out
    written = files()
    Path("out.onnx").unlink()
    python("-c", "import os, runpy; path = os.path.abspath('make.py'); os.chdir('..'); runpy.run_path(path)")
    assert files() == written


@needs_quantizer
def test_without_data_nothing_is_measured(model, capsys):
    assert main(["quantize", "in.onnx", "out.onnx"]) == 0
    assert "Nothing was measured" in capsys.readouterr().out and "MatMulInteger" in op_types(onnx.load("out.onnx"))


@needs_quantizer
def test_ctrl_c_leaves_no_litter(model, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = files()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("ortquant_fixes.search.search.time_against", interrupt)
    assert main(QUANTIZE) == 130
    assert files() == before


@needs_quantizer
@pytest.mark.parametrize(
    ("target", "outcome", "code"), [("cosine=0.9", "met", 0), ("top1=0.95", "not shown", 1), ("sqnr=99", "missed", 1)]
)
def test_compare_is_a_gate(model, capsys, target, outcome, code):
    onnx.save(probing.dynamic(model) if outcome == "missed" else model, "out.onnx")
    assert main(["compare", "in.onnx", "out.onnx", "--data", "data.npy", "--target", target, "--json"]) == code
    result = json.loads(capsys.readouterr().out)
    assert (result["version"], result["outcome"], result["ok"]) == (1, outcome, code == 0)


@needs_quantizer
def test_a_loader_and_a_metric_from_the_command_line(model, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    code = """import numpy as np
def samples():
    print('loading')
    return zip(np.load('data.npy'), range(30))
def lowest_label(expected, actual, labels):
    return 7.5 if min(labels) >= 0 else 0"""
    Path("own.py").write_text(code, "utf-8")
    words = "--data own.py:samples --metric own.py:lowest_label --target 7 --dynamic --objective size --report a.html"
    assert main(["quantize", "in.onnx", "out.onnx", *words.split(), "--json"]) == 0
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert (result["target"], result["score"], printed.err) == ("lowest_label", 7.5, "loading\n")
    page = Path("a.html").read_text("utf-8")
    assert '<h1 class="good">Target met' in page and "(chosen)" in page
    assert len(result["candidates"]) == 1 and "size against float" not in page  # A plot of one point says nothing.


@needs_quantizer
@pytest.mark.parametrize(
    "words",
    [
        "quantize in.onnx data.npy --data data.npy",
        "quantize in.onnx out.onnx --data data.npy --report data.npy",
        "quantize in.onnx out.onnx --report out.onnx.data",
        "quantize in.onnx out.onnx --script in.onnx",
        "quantize in.onnx out.onnx --report a --script a",
        "compare in.onnx in.onnx --data data.npy --report data.npy",
    ],
)
def test_no_command_overwrites_what_it_reads_or_writes(model, capsys, words):
    before = files()
    assert main(words.split()) == 2 and files() == before
    assert f"'{words.split()[-1]}' would overwrite" in capsys.readouterr().err
