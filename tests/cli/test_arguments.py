"""How each flag reaches the library, and how errors and findings are printed. Nothing is quantized here."""

import argparse
import inspect
import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
from support import dense

import ortquant_fixes
from ortquant_fixes import errors
from ortquant_fixes.cli import findings, main, prepare, status
from ortquant_fixes.fixes import catalogue, diagnosis, seams
from ortquant_fixes.measure import comparison, report
from ortquant_fixes.measure.results import Comparison, QuantizeResult, TensorError
from ortquant_fixes.patching.gate import FixStatus
from ortquant_fixes.runtime import sessions
from ortquant_fixes.search import entry_point

WORST = [TensorError(f"t{index}", "Gemm", 0, 0, index) for index in range(7)]
RESULT = QuantizeResult(
    ok=True,
    verdict="Fine.",
    comparison=Comparison(2, 1, 1, 0, worst_tensors=WORST),
    recipe="",
    float_reasons={},
    script="first\n\nlast",
    calibration_samples=[3, 5],
    candidates=[],
)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call into the library."""
    found = []
    for module, name in ((entry_point, "quantize_to_target"), (comparison, "compare"), (prepare, "_preprocess")):
        monkeypatch.setattr(module, name, lambda *args, **kwargs: found.append((args, kwargs)) or RESULT)
    monkeypatch.setattr(report, "facts", lambda result: [("Size", str(result.comparison.float_bytes))])
    onnx.save(dense(), "a")
    return found


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


QUANTIZE_DEFAULTS, COMPARE_DEFAULTS = defaults(entry_point.quantize_to_target), defaults(comparison.compare)


def test_without_flags_each_command_has_the_librarys_defaults(calls):
    for command in ("quantize", "compare", "preprocess"):
        assert main.main([command, "a", "b"]) == 0
    (paths, options), compared, preprocessed = calls
    assert paths == compared[0] == (Path("a"), Path("b"), None) and preprocessed[0][:2] == ("a", "b")
    assert options.pop("external_data") is False
    assert options == {name: QUANTIZE_DEFAULTS.get(name) for name in options}
    assert compared[1] == {name: value for name, value in COMPARE_DEFAULTS.items() if name != "data"}
    upstreams = defaults(seams.upstream("quantization.shape_inference").quant_pre_process)
    assert preprocessed[0][2] == {name: value for name, value in upstreams.items() if "_model" not in name}


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--target top1=0.9", "target", "top1=0.9"),
        ("--metric own.py:f", "metric", "own.py:f"),
        ("--outputs y z", "outputs", ["y", "z"]),
        ("--profile TensorRT", "profile", "tensorrt"),
        ("--profile arm", "profile", "arm"),
        ("--profile qnn", "profile", "qnn"),
        ("--profile cpu", "profile", "cpu"),
        ("--threads 3", "threads", 3),
        ("--objective size", "objective", "size"),
        ("--objective speed", "objective", "speed"),
        ("--eval-data held", "eval_data", Path("held")),
        ("--time_limit 0.5", "time_limit", 0.5),
        ("--skip-preprocess", "preprocess", False),
        ("--dynamic", "dynamic", True),
        ("--no-per-channel", "per_channel", False),
        ("--reduce_range", "reduce_range", True),
        ("--activation-type uint16", "activation_type", "QUInt16"),
        ("--weight-type qint8", "weight_type", "QInt8"),
        ("--quant-format operator", "quant_format", "QOperator"),
        ("--quant-format qdq", "quant_format", "QDQ"),
        ("--calibrate-method minmax", "method", "MinMax"),
        ("--calibrate-method PERCENTILE", "method", "Percentile"),
        ("--calibrate-method entropy", "method", "Entropy"),
        ("--bits 4", "bits", 4),
        ("--block-size 64", "block_size", 64),
        ("--op-types-to-quantize Conv Add", "op_types", ["Conv", "Add"]),
        ("--nodes-to-exclude n m", "exclude", ["n", "m"]),
        ("--use-external-data-format", "external_data", True),
    ],
)
def test_a_flag_of_quantize(calls, words, name, value):
    assert main.main(["quantize", "a", "b", *words.split()]) == 0
    assert calls[0][1][name] == value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: COMMAND"),
        ("quantize a b --time-limit 0", "expected a number above 0, got '0'"),
        ("quantize a b --objective fame", "invalid choice: 'fame'"),
        ("quantize a b --weight-type int3", "invalid choice: 'int3'"),
        ("compare a b --profile gpu", "invalid choice: 'gpu'"),
        ("preprocess a b --auto-merge=maybe", "expected True or False, got 'maybe'"),
        ("preprocess a b --int-max many", "invalid int value: 'many'"),
    ],
)
def test_a_wrong_word_is_named(words, message, capsys):
    with pytest.raises(SystemExit):
        main.main(words.split())
    printed = capsys.readouterr().err
    assert printed.startswith("usage: ortquant-fixes ") and message in printed


@pytest.mark.parametrize("words", ["a", "a b c", "--output b", "--input a --output b c"])
def test_preprocess_needs_exactly_two_paths(words, capsys):
    assert main.main(["preprocess", *words.split()]) == 2
    assert capsys.readouterr().err == "error: Give one input and one output: IN OUT, or --input IN --output OUT.\n"


def printed_by(capsys, *words):
    with pytest.raises(SystemExit):
        main.main(words)
    return capsys.readouterr().out


@pytest.mark.parametrize("name", main._COMMANDS)
def test_each_command_and_flag_has_help(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "999")
    module = main._COMMANDS[name]
    assert module.__doc__ in printed_by(capsys, "--help") and module.__doc__ in printed_by(capsys, name, "--help")
    module.add_arguments(parser := argparse.ArgumentParser())
    for action in parser._actions:
        assert action.help or not action.option_strings
        # Help says what to give, such as PATH, and not the name of our variable.
        assert action.nargs == 0 or action.choices or action.dest in ("input", "output") or action.metavar
        assert re.fullmatch(r"[A-Z=]+|FILE\.html|FILE\.py|FILE\.py:FUNCTION", action.metavar or "N")


def test_the_version(capsys):
    assert printed_by(capsys, "--version") == f"{ortquant_fixes.__version__}\n"


def test_findings_in_the_terminal(calls, capsys):
    main.main(["quantize", "a", "b"])
    assert capsys.readouterr().out.split("\n") == [
        "Fine.",
        "  Wrote          b",
        "  Size           2",
        "  Program        --script FILE.py writes one that makes the same model",
        "",
    ]
    main.main(["compare", "a", "b"])
    alone = "quantizing only this tensor gives an output SQNR of"
    harms = [f"  Harms most     t{index} (Gemm): {alone} {index}.0 dB" for index in range(5)]
    assert capsys.readouterr().out.splitlines() == ["Fine.", "  Size           2", *harms]


def test_json_has_no_infinities(capsys):
    findings.print_json({"a": [1.5, float("inf"), {"b": float("nan")}]})
    assert json.loads(capsys.readouterr().out) == {"version": 1, "a": [1.5, None, {"b": None}]}


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [
        (errors.OrtQuantError("Ours."), 2, "error: Ours."),
        (OSError("No\tspace"), 2, "error: No\\tspace"),
        (RuntimeError("two\nlines"), 2, "error: RuntimeError: two lines (--traceback shows where)"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_warning_and_an_error_get_one_line_each(error, code, line, capsys, monkeypatch):
    def fail(_arguments):
        errors.warn("Careful.")
        raise error

    monkeypatch.setattr(status, "run", fail)
    assert main.main(["status"]) == code and capsys.readouterr() == ("", f"warning: Careful.\n{line}\n")
    if code == 2:
        with pytest.raises(type(error)):
            main.main(["status", "--traceback"])


@pytest.mark.parametrize(("verbose", "expected"), [(0, []), (2, [logging.INFO]), (3, [logging.DEBUG])])
def test_upstreams_log_shows_only_on_request(verbose, expected, monkeypatch):
    levels = []
    monkeypatch.setattr(logging, "basicConfig", lambda level: levels.append(level))
    monkeypatch.setattr(prepare, "run", lambda _: logging.root.isEnabledFor(logging.WARNING))
    assert main.main(["preprocess", "--verbose", str(verbose)]) == bool(verbose) and levels == expected
    assert logging.root.isEnabledFor(logging.WARNING)


def test_each_library_is_registered(calls, monkeypatch):
    libraries = []
    monkeypatch.setattr(sessions, "register_custom_ops_library", libraries.append)
    assert main.main(["compare", "a", "b", "--custom-ops-library", "x", "--custom_ops_library", "y"]) == 0
    assert libraries == ["x", "y"]


@pytest.fixture
def two_fixes(monkeypatch):
    """The probe of `cured` shows its fault without the fixes, and that of `stays` always does."""
    monkeypatch.setattr("ortquant_fixes.cli.probe_runner.run_probes", lambda with_fixes: [not with_fixes, True])
    fixes = [SimpleNamespace(name=name) for name in ("cured", "stays")]
    statuses = [FixStatus("cured", "f", ">=1", True, "why"), FixStatus("stays", "g", ">=1", False, "why not")]
    monkeypatch.setattr(catalogue, "CATALOGUE", fixes)
    monkeypatch.setattr(ortquant_fixes, "status", lambda: statuses)
    return statuses


def test_status_as_text(two_fixes, capsys):
    assert main.main(["status"]) == 0
    printed = capsys.readouterr()
    versions, *rows = printed.out.splitlines()
    assert re.fullmatch(r"ortquant_fixes \S+, onnxruntime \S+, onnx \S+, numpy \S+, sympy \S+, python 3\S+", versions)
    assert rows == ["on  cured               why", "off stays               why not"] and printed.err == ""
    two_fixes[1] = FixStatus("stays", "g", ">=1", True, "why")
    assert main.main(["status", "--probe"]) == 1
    assert capsys.readouterr().out.splitlines()[1].endswith("why; without fixes: fault; with fixes: ok")


def test_status_as_json(two_fixes, capsys, monkeypatch):
    (installed,) = diagnosis.onnxruntime_distributions()
    monkeypatch.setattr(diagnosis, "onnxruntime_distributions", lambda: [installed, "another 1"])
    assert main.main(["status", "--json", "--probe"]) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert found.keys() == {"version", "versions", "platform", "distributions", "fixes"}
    assert [each["probe"] for each in found["fixes"]] == [
        {"without": "fault", "with": each} for each in ("ok", "fault")
    ]
    assert printed.err.startswith(f"warning: onnxruntime {found['versions']['onnxruntime']} and another 1 overlap")
