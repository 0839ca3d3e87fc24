"""Imports point down the layers, and the folders of fixes do not import each other."""

import ast
import sys
from pathlib import Path

import pytest

import ortquant_fixes
from ortquant_fixes.fixes.catalogue import CATALOGUE
from ortquant_fixes.patching.fix import Kind

PACKAGE = Path(ortquant_fixes.__file__).parent
FIX_FOLDERS = ("shapes", "preprocessing", "calibration", "quantizer", "model_files", "speed", "tools")
LAYERS = [
    ["apply", "preprocess", "__main__"],
    ["cli"],
    ["search"],
    ["measure"],
    ["fixes.api", "fixes.subclasses", "fixes.diagnosis"],
    ["fixes.catalogue"],
    [f"fixes.{folder}" for folder in FIX_FOLDERS],
    ["fixes.hosts"],
    ["fixes.probing"],
    ["fixes.seams"],
    ["passes"],
    ["accuracy"],
    ["samples"],
    ["runtime"],
    ["storage"],
    ["graph"],
    ["patching"],
    ["errors"],
]
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def place(module):
    """Its layer's number and its part of that layer. None for the package's own names."""
    parts = ((depth, part) for depth, layer in enumerate(LAYERS) for part in layer)
    return next((found for found in parts if f"{module}.".startswith(f"{found[1]}.")), None)


def test_imports_point_down():
    wrong = []
    for module, path in MODULES.items():
        if module in ("__init__", "fixes.__init__"):
            continue
        depth, part = place(module)
        for name in imports(path):
            target = place(name.removeprefix("ortquant_fixes.")) if name.startswith("ortquant_fixes.") else None
            if target and target[1] != part and target[0] <= depth:
                wrong.append((module, name))
    assert wrong == []


def test_only_the_commands_use_the_public_names():
    public = {"ortquant_fixes", *(f"ortquant_fixes.{name}" for name in [*ortquant_fixes.__all__, "__version__"])}
    below = {module: path for module, path in MODULES.items() if place(module) and place(module)[0] > 1}
    assert [module for module, path in below.items() if public.intersection(imports(path))] == []


def test_the_search_knows_the_fixes_only_by_their_api():
    used = {name for path in (PACKAGE / "search").glob("*.py") for name in imports(path)}
    assert {name.split(".")[2] for name in used if name.startswith("ortquant_fixes.fixes.")} == {"api"}


@pytest.mark.parametrize(
    ("layer", "unknown"),
    [("storage", {"onnxruntime"}), ("graph", {"onnxruntime"}), ("patching", {"onnx", "onnxruntime"})],
)
def test_the_lowest_layers_stand_alone(layer, unknown):
    used = {name.partition(".")[0] for path in (PACKAGE / layer).glob("*.py") for name in imports(path)}
    assert used.isdisjoint(unknown)


def test_each_fix_is_a_constant_of_its_name_and_speed_fixes_stand_apart():
    for fix in CATALOGUE:
        module, folder = sys.modules[fix.probe.__module__], fix.probe.__module__.split(".")[2]
        assert getattr(module, fix.name.upper().replace("-", "_")) is fix
        assert (folder == "speed") == (fix.kind is Kind.SPEED)
