"""The `ortquant-fixes` command."""

from __future__ import annotations

import argparse
import io
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from ortquant_fixes import __version__
from ortquant_fixes.cli import compare, prepare, quantize, status
from ortquant_fixes.cli.flags import add_flag, spell_out_switches
from ortquant_fixes.errors import OrtQuantError, one_line, printable

_COMMANDS = {"preprocess": prepare, "quantize": quantize, "compare": compare, "status": status}
_BAD_INPUT, _INTERRUPTED = 2, 130


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("ortquant-fixes", description="onnxruntime's quantization tools, with fixes.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        add_flag(command, "traceback", action="store_true", help="show the traceback of an error")
        command.set_defaults(run=module.run)
        if words[:1] == [name]:  # Asked directly, so that flags may stand between the paths.
            return command.parse_intermixed_args(spell_out_switches(words[1:], prepare.SWITCHES))
    return parser.parse_args(words)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that scratch files are removed then too.
    if getattr(arguments, "verbose", 0):
        logging.basicConfig(level=logging.DEBUG if arguments.verbose > 2 else logging.INFO)
    else:
        logging.disable(logging.WARNING)  # Upstream's advice is for callers of its functions.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(arguments.run(arguments))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if arguments.traceback:
            raise
        is_worded = isinstance(error, (OrtQuantError, OSError))
        message = str(error) if is_worded else f"{type(error).__name__}: {one_line(error)} (--traceback shows where)"
        print(f"error: {printable(message)}", file=sys.stderr)
        return _BAD_INPUT
    finally:
        logging.disable(logging.NOTSET)
