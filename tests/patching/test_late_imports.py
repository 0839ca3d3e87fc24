"""A module with late targets is patched when the program imports it, and never imported by us."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest
from support import needs_quantizer, python, warns

import ortquant_fixes
from ortquant_fixes.patching.fingerprints import Fingerprints
from ortquant_fixes.patching.fix import Fix, Patch, Seam
from ortquant_fixes.patching.installer import Installer

SOURCE = """
from . import other
def work(first):
    return "work"
if __name__ == "__main__":
    result = work(1)
"""


def fix(name, module, parameters=""):
    patch = Patch(Seam(module, "work", parameters, is_late=True), lambda proceed, first: f"{name}({proceed(first)})")
    return Fix(name, "", bool, (patch,), releases="")


@pytest.fixture
def installer(monkeypatch, tmp_path):
    ortquant_fixes.uninstall()
    Path("kit").mkdir()
    for name, source in {"__init__": "", "tool": SOURCE, "other": "def work(first): pass"}.items():
        Path(f"kit/{name}.py").write_text(source, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    installer = Installer([fix("a", "kit.tool"), fix("b", "kit.other")], lambda: "1", Fingerprints(Path("none")), {})
    yield installer
    installer.uninstall()
    for name in ("kit", "kit.tool", "kit.other"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("is_imported_first", [False, True])
@pytest.mark.filterwarnings("error")
def test_either_order_of_imports_and_the_undo(installer, is_imported_first):
    if is_imported_first:
        importlib.import_module("kit.tool")
    installer.install()
    assert all(each.active for each in installer.status()) and ("kit.tool" in sys.modules) == is_imported_first
    tool = importlib.import_module("kit.tool")
    assert tool.work(1) == "a(work)"
    installer.uninstall()
    assert tool.work(1) == "work"


def test_the_module_as_a_command(installer):
    installer.install()
    assert runpy.run_module("kit.tool", run_name="__main__")["result"] == "a(work)"


def test_a_target_that_does_not_fit_is_reported_on_import(installer):
    installer.catalogue = [fix("a", "kit.tool", "second"), fix("b", "kit.tool")]
    installer.install(skip="b")
    with warns("left out: a .work has another signature"):
        assert importlib.import_module("kit.tool").work(1) == "work"
    assert not any(each.active for each in installer.status())


@needs_quantizer
def test_no_tool_is_imported_until_the_program_does_and_then_under_its_bare_name_too():
    program = """
import logging, sys
import onnxruntime.quantization
before = set(sys.modules)
import ortquant_fixes.apply
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import tool_seams
ortquant_fixes.status()
tools = {*tool_seams.MODULES, "onnxruntime.transformers", "onnx_ir", "torch"}
print((set(sys.modules) - before) & tools, logging.root.handlers)
import onnx, onnxruntime.transformers
from float16 import convert_float_to_float16
source = probing.model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
onnx.checker.check_model(convert_float_to_float16(source, keep_io_types=True))
"""
    done = python("-c", program)
    assert (done.returncode, done.stdout.strip()) == (0, "set() []"), done.stderr
