"""Load the function that a user names as `file.py:name`."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ortquant_fixes.errors import MissingFileError, OrtQuantError, one_line


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Reword an error in the block, so that it says which part of the user's own code raised it."""
    try:
        yield
    except (OrtQuantError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise OrtQuantError(
            f"{subject} raised {type(error).__name__}: {one_line(error)} (--traceback shows where)"
        ) from error


def load_name(file: Path, name: str) -> Any:
    """Import a file as a module, so that it can import its neighbours, and return one of its names."""
    if not file.is_file():
        raise MissingFileError(f"The file '{file}' does not exist. Check the path.")
    file = file.resolve()
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    # Under its own name, a DataLoader's worker processes can import it. Another module of that name must stay.
    known = sys.modules.get(file.stem)
    is_free = known is None or getattr(known, "__file__", None) == str(file)
    spec = importlib.util.spec_from_file_location(file.stem if is_free else f"ortquant_user_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with blaming(f"'{file}'"):
        spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise OrtQuantError(f"'{file}' has no function {name!r}. Write the path as file.py:function.")
    return getattr(module, name)
