"""Keeps leading `<think>` blocks out of the visible text, as that text streams."""

import re
from collections.abc import Callable
from itertools import islice

_TAGS = ("<think>", "<thought>")
_CLOSING = re.compile("</think>")
_MOST_MENTIONS = 20
# Any further block is shown, since skipping each takes a step in Python.
_MOST_BLOCKS = 1000
_LONGEST_TAG = max(map(len, _TAGS))
_SPACE = re.compile(r"\s*+")


class VisibleText:
    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._pieces: list[str] = []
        # The blanks that the text opens with, and then what may be the start of a tag.
        self._blanks: list[str] = []
        self._held = ""
        # The tag that ends the block that is being skipped.
        self._closing = ""
        self._blocks = 0
        self._is_visible = False

    def add(self, piece: str) -> None:
        if not self._is_visible:
            piece = self._skip_thinking(self._held + piece)
        if piece:
            self._pieces.append(piece)
            self._on_text(piece)

    def _skip_thinking(self, text: str) -> str:
        position = 0
        while True:
            if self._closing:
                if (position := text.find(self._closing, position)) < 0:
                    self._held = text[-len(self._closing) :]
                    return ""
                position += len(self._closing)
                self._closing, self._blocks = "", self._blocks + 1
            space = _SPACE.match(text, position)
            assert space is not None
            position = space.end()
            if position and not self._blocks:
                self._blanks.append(space[0])
            self._held = start = text[position : position + _LONGEST_TAG]
            tags = _TAGS if self._blocks < _MOST_BLOCKS else ()
            if tag := next((tag for tag in tags if start.startswith(tag)), None):
                self._closing = tag.replace("<", "</")
                self._blanks.clear()
            elif any(tag.startswith(start) for tag in tags) or not start:
                return ""
            else:
                self._is_visible = True
                return "".join(self._blanks) + text[position:]

    def finish(self) -> str:
        """The text. It can be shorter than what was streamed, which the runtime then withdraws."""
        if not self._is_visible:
            return "" if self._closing else "".join(self._blanks) + self._held
        text = "".join(self._pieces)
        return _after_unopened_block(text) if "</think>" in text else text


def _after_unopened_block(text: str) -> str:
    """Where the server's template wrote the opening tag, only the closing one arrives."""
    for tag in islice(_CLOSING.finditer(text), _MOST_MENTIONS):
        before, after = text[: tag.start()], text[tag.end() :]
        if "<think>" in before:
            break
        if not _is_quoted(before) and _is_a_break(before.rpartition("\n")[2], after):
            return after.lstrip()
    return text


def _is_quoted(before: str) -> bool:
    line = before.rpartition("\n")[2]
    return any(count % 2 for count in (before.count("```"), line.count("`"), line.count('"')))


def _is_a_break(line: str, after: str) -> bool:
    """Whether a tag stands between two texts. In the middle of a sentence it is only mentioned."""
    # The empty string, at the start of a line, is in both of these.
    is_attached = line[-1:] not in " \t([{'\u2018\u201c"
    follows_a_sentence = line.rstrip()[-1:] in ".!?\u3002\u2026"
    first = after.lstrip(" ")[:1]
    if after.startswith(" ") and first not in ("\r", "\n"):
        starts_afresh = first.isalnum() and not first.islower()
    else:
        starts_afresh = first.isalnum() or first in ("\r", "\n", "{", "[", "<", "*", "#")
    return (is_attached or follows_a_sentence) and starts_afresh
