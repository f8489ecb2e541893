"""The `tffdp` command. It parses, calls the public interface and prints."""

import codecs
import io
import sys
import warnings
from collections.abc import Sequence

from tffdp.cli.commands import parser
from tffdp.errors import UsageError

_SPELLINGS = str.maketrans({"ε": "epsilon", "δ": "delta", "σ": "sigma", "±": "+/-", "≤": "<="})


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """Writes ε as epsilon where the output's encoding lacks it, as in a pipe on Windows."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end].translate(_SPELLINGS)
    return lacking.encode("ascii", "backslashreplace").decode(), error.end


def main(arguments: Sequence[str] | None = None) -> int:
    codecs.register_error("tffdp", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="tffdp")
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: print(f"Warning: {text}", file=sys.stderr)
        try:
            options = vars(parser().parse_args(arguments))
            return int(options.pop("function")(**options) or 0)
        except (UsageError, MemoryError) as error:
            print(f"tffdp: {str(error) or 'Out of memory.'}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("\nInterrupted. Give the same command again to go on.", file=sys.stderr)
            return 130
