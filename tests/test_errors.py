import pickle

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import no_warning, warns

from ortquant_fixes import errors


def test_a_message_cannot_steer_the_terminal():
    assert str(errors.OrtQuantError("é\x1b[2J\n")) == "é\\x1b[2J\\n"
    with warns(r"^a\\tb$"):
        errors.warn("a\tb")


def test_an_error_in_one_line():
    assert errors.one_line(ValueError(" two\n  lines ")) == "two lines"
    assert errors.one_line(KeyError()) == "KeyError"
    assert errors.one_line(ValueError("x" * 501)) == "x" * 500


def test_a_long_list_is_cut():
    assert errors.listing("abcde") == "a, b, c, d, e"
    assert errors.listing("abcdefg") == "a, b, c, d, e and 2 more"


@pytest.mark.parametrize(("kind", "is_kept"), [(InvalidArgument, True), (RuntimeError, True), (KeyError, False)])
def test_our_words_keep_the_class_of_onnxruntimes_error(kind, is_kept):
    error = errors.explained(kind("theirs"), "ours")
    assert isinstance(error, kind) == is_kept and type(error).__name__ == "OrtQuantError"
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, errors.OrtQuantError) and str(each) == "ours"


def test_warnings_can_be_collected():
    with no_warning(), errors.collecting() as messages:
        errors.warn("a\tb")
    assert messages == ["a\\tb"]
    with warns("later"):
        errors.warn("later")


def test_long_names_shorten_a_list_and_the_debug_log_has_them_all(caplog):
    caplog.set_level("DEBUG", "ortquant_fixes")
    names = [letter * 90 for letter in "abcd"]
    assert errors.listing(names) == f"{names[0]}, {names[1]} and 2 more"
    assert names[3] in caplog.text
    assert len(errors.listing(["x" * 5000])) < 1000


def test_a_long_warning_keeps_its_start_and_its_end(caplog):
    caplog.set_level("DEBUG", "ortquant_fixes")
    with warns(r"^Note 0 is here\. .* Note 199 is here\. The debug log") as caught:
        errors.warn(" ".join(f"Note {number} is here." for number in range(200)))
    assert len(str(caught[0].message)) < 1000 and "Note 50 is here" in caplog.text
