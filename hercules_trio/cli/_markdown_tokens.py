"""Parses a model's Markdown, without the readings of CommonMark that would change what it says."""

import re
from collections import Counter

from markdown_it import MarkdownIt
from markdown_it.token import Token

# Rendering takes the interpreter from the request, so a longer block is shown as it was written.
_LONGEST_PARSED = 100_000
# Each level is indented, and a narrow terminal has no column left for deeper ones.
_DEEPEST = 8
_WORD = re.compile(r"[^\W_]+")
_OPERAND = re.compile(r"[A-Za-z0-9)\]/]\Z")

# Rich drops HTML and images' addresses, so `List<String>` would lose a word. An entity could spell
# a control character, and a reference may be defined in a block that has not come yet.
_parser = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["strikethrough", "table"])
    .disable(["entity", "image", "reference", "text_join"])
)


def tokens_of(text: str) -> list[Token] | None:
    """`None` if the text is better shown as it is, such as a table with a row that is too long."""
    if len(text) > _LONGEST_PARSED:
        return None
    tokens = _parser.parse(text)
    kept = Counter(_WORD.findall(" ".join(f"{token.info} {token.content}" for token in tokens)))
    if Counter(_WORD.findall(text)) - kept or any(t.nesting and t.level > _DEEPEST for t in tokens):
        return None
    for token in tokens:
        _keep_literal(token.children or [])
    return tokens


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no further text can change, and the rest."""
    if len(text) > _LONGEST_PARSED:
        return "", text
    whole_lines = text.split("\n")[:-1]
    # The parser would count a lone carriage return as a line end.
    tokens = _parser.parse("\n".join(whole_lines).replace("\r", " "))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    cut = sum(len(line) + 1 for line in whole_lines[: starts[-1]]) if len(starts) > 1 else 0
    return text[:cut], text[cut:]


def _keep_literal(inline: list[Token]) -> None:
    opened: list[int] = []
    for index, token in enumerate(inline):
        if token.type == "softbreak":
            # Models mean a line end as one, in an address or a poem.
            token.type = "hardbreak"
        elif token.type == "text_special":
            # A backslash is more often part of a path or a formula than an escape.
            _as_text(token, token.content if token.content in "*_`#|" else token.markup)
        elif token.type in ("em_open", "strong_open"):
            opened.append(index)
        elif token.type in ("em_close", "strong_close"):
            start = opened.pop()
            if _is_no_emphasis(inline, start, index):
                _as_text(inline[start], token.markup)
                _as_text(token, token.markup)


def _is_no_emphasis(inline: list[Token], start: int, end: int) -> bool:
    """As in `2*3*4`, `2**3 + 4**2` and `__init__.py`."""
    if inline[start].markup == "__":
        return "".join(token.content for token in inline[start:end]).isidentifier()
    before = next((t for t in reversed(inline[:start]) if t.type != "text" or t.content), None)
    return before is not None and before.type == "text" and bool(_OPERAND.search(before.content))


def _as_text(token: Token, text: str) -> None:
    token.type, token.tag, token.nesting, token.content = "text", "", 0, text
