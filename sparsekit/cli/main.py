"""Parse the command line, run a command, and turn its errors into one message."""

import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import SparsekitError, naming_lack_of_memory
from ..report.text import printable
from .arguments import parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0, or 1 if a backend gave a wrong result, or 2 for bad input."""
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from . import commands

        with warnings.catch_warnings(), naming_lack_of_memory():
            warnings.showwarning = _show_warning
            commands.set_up(arguments)
            outcome = getattr(commands, arguments.command)(arguments)
        print(json.dumps(outcome.facts, indent=2) if arguments.json else outcome.text, flush=True)
        return outcome.status
    except BrokenPipeError:  # the reader has seen enough; keep the last flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (SparsekitError, OSError) as error:
        _say(f"sparsekit {arguments.command}: {error}")
        return 2
    except KeyboardInterrupt:
        _say(f"sparsekit {arguments.command}: interrupted")
        return 130


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say(f"sparsekit: warning: {message}")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
