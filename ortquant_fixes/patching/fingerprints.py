"""Tell which of upstream's functions differ from those of the newest tested release.

A fingerprint is a hash of a function's syntax tree, so comments, docstrings and layout do not count.
"""

from __future__ import annotations

import ast
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from ortquant_fixes.patching.late_import import source_file

_WHOLE_FILE = "<file>"  # Saves parsing a module that is unchanged to the letter.
_TOP_LEVEL = "<constants>"  # All of a module that is neither an import, a function nor a class.


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _is_prose(node: Any) -> bool:
    """Return whether a syntax node is a docstring, or an empty string that Python 3.12 adds to an f-string."""
    is_statement = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_statement or (isinstance(node, ast.Constant) and node.value == "")


def _canonical(node: Any) -> str:
    """Return a syntax tree as text. Unlike ast.dump, this gives the same text on each Python version."""
    if isinstance(node, list):
        return ",".join(_canonical(item) for item in node if not _is_prose(item))
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (f"{name}={_canonical(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({';'.join(fields)})"


def _definitions(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, Any]]:
    rest = []
    for node in body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _definitions(node.body, f"{prefix}{node.name}.")
            rest += node.bases
        elif not isinstance(node, (ast.Import, ast.ImportFrom)):
            rest.append(node)  # type: ignore[arg-type]
    if _canonical(rest):
        yield prefix + _TOP_LEVEL, rest


def _source(module: str) -> str:
    """Return a module's source, or an empty string if it is gone or was installed without its source."""
    try:
        return source_file(module).read_text("utf-8")
    except (ImportError, OSError):
        return ""


def of_source(source: str) -> dict[str, str]:
    found = {path: _hash(_canonical(node)) for path, node in _definitions(ast.parse(source).body)}
    return {_WHOLE_FILE: _hash(source), **found}


class Fingerprints:
    """The fingerprints of the newest tested release. Its JSON file has `release`, and the hashes under `modules`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A frozen program may lack the file. It has no source to compare with it either.
        record = json.loads(path.read_text("utf-8")) if path.exists() else {}
        self.release: str | None = record.get("release")
        self.modules: dict[str, dict[str, str]] = record.get("modules", {})
        self._changed: dict[str, list[str]] = {}

    def apply_to(self, version: str) -> bool:
        """Return whether this version is to be compared with the record.

        Earlier releases differ from it, but are tested. The recorded release itself is compared, because a nightly or
        a vendor's build may carry the same number with other code.
        """
        return self.release is not None and Version(Version(version).base_version) >= Version(self.release)

    def changed_in(self, module: str) -> list[str]:
        """Return the functions of the installed module that are new, gone or different."""
        if module not in self._changed:
            known, source = self.modules.get(module, {}), _source(module)
            # Without source, as in a frozen application, there is nothing to compare.
            found = of_source(source) if source and known.get(_WHOLE_FILE) != _hash(source) else known
            paths = (known.keys() | found.keys()) - {_WHOLE_FILE}
            self._changed[module] = sorted(path for path in paths if known.get(path) != found.get(path))
        return self._changed[module]

    def record(self, version: str, modules: Iterable[str]) -> None:
        """Write the fingerprints of the installed release to the file, which makes it the newest tested one."""
        record = {"version": 1, "release": version, "modules": {name: of_source(_source(name)) for name in modules}}
        self.path.write_text(json.dumps(record, indent=1) + "\n", "utf-8")
