"""The `tffdp` command. It parses, calls the public interface and prints."""

from tffdp.cli.commands import main

__all__ = ["main"]
