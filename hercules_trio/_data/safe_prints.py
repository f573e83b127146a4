"""Keeps what tools print, which is often a model's text, from steering a terminal."""

from collections.abc import Iterable
from typing import Any, TextIO

from .text import printable

# The command line sets this to ask the same of worker processes.
VARIABLE = "HERCULES_TRIO_SAFE_PRINTS"


class SafePrints:
    """A text stream that spells control characters out. A progress bar keeps its `\\r`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write("\r".join(map(printable, text.split("\r"))))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        """Libraries then leave their colours out."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
