"""Keeps a leading `<think>` block out of the visible text, as that text streams."""

from collections.abc import Callable

_OPEN, _CLOSE = "<think>", "</think>"


class VisibleText:
    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._pieces: list[str] = []
        self._held = ""
        self._state = "start"

    def add(self, piece: str) -> None:
        if self._state != "text":
            piece = self._skip_thinking(self._held + piece)
        if piece:
            self._pieces.append(piece)
            self._on_text(piece)

    def _skip_thinking(self, text: str) -> str:
        self._held = ""
        if self._state == "start":
            opening = text.lstrip()[: len(_OPEN)]
            if not _OPEN.startswith(opening):
                self._state = "text"
                return text
            if opening != _OPEN:
                self._held = text
                return ""
            self._state = "thinking"
        if self._state == "thinking":
            _, closed, rest = text.partition(_CLOSE)
            if not closed:
                self._held = text[-len(_CLOSE) :]
                return ""
            self._state, text = "gap", rest
        if text := text.lstrip():
            self._state = "text"
        return text

    def finish(self) -> str:
        return self._held if self._state == "start" else "".join(self._pieces)
