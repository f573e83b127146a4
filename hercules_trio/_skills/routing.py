"""Chooses a skill by its triggers, with no model call."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from .._data.errors import ConfigError
from .skill import Skill

# Routing reads this much of a request, so that a huge one cannot hold up the event loop.
ROUTED_CHARS = 20_000

_ASCII_WORD = re.compile(r"[a-z0-9_]+|\S")
# Normalising sorts a run of combining marks in quadratic time, so a space is put into a long one.
# No mark counts as a word's character, but for these two of half-width kana.
_LONG_RUN = re.compile(r"[\W\uff9e\uff9f]{64}")
_MOST_FOLDED = ROUTED_CHARS * 3 // 2
_APOSTROPHES = str.maketrans("\u2019\u02bc", "''")
# Scripts written without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = (
    ("\u0e00", "\u109f"),
    ("\u1780", "\u17ff"),
    ("\u3005", "\u30ff"),
    ("\u3400", "\u9fff"),
    ("\U00020000", "\U0003ffff"),
)


def words(text: str) -> list[str]:
    """Split text for matching. A sign, or a letter of a script without spaces, is a word."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    # One character can become eighteen.
    folded = unicodedata.normalize("NFKC", _LONG_RUN.sub(r"\g<0> ", text))[:_MOST_FOLDED]
    folded = unicodedata.normalize("NFKC", folded.casefold())
    # Turkish has two more i's, and upper case does not keep them apart.
    folded = folded.replace("i\u0307", "i").replace("\u0131", "i").translate(_APOSTROPHES)
    found: list[str] = []
    in_word = False
    for char in folded:
        role = _role_of(char)
        if (role == "mark" and found) or (role == "letter" and in_word):
            found[-1] += char
        elif role != "invisible":
            in_word = role == "letter"
            if role != "space":
                found.append(char)
    return found


@lru_cache(maxsize=8192)
def _role_of(char: str) -> Literal["letter", "mark", "space", "invisible", "alone"]:
    kind = unicodedata.category(char)
    if kind == "Cf" or "\ufe00" <= char <= "\ufe0f":
        return "invisible"
    if kind[0] == "M":
        return "mark"
    if (kind[0] in "LN" or char == "_") and not any(a <= char <= z for a, z in _UNSPACED):
        return "letter"
    return "space" if char.isspace() else "alone"


class _Node:
    def __init__(self) -> None:
        self.next: dict[str, _Node] = {}
        self.skills: list[Skill] = []


class Router:
    """A trie of trigger words, so the cost follows the request and not the number of skills."""

    def __init__(self, skills: Iterable[Skill]) -> None:
        self._root = _Node()
        for skill in skills:
            for trigger in skill.triggers:
                node = self._root
                for word in words(trigger):
                    node = node.next.get(word) or node.next.setdefault(word, _Node())
                if node is self._root:
                    raise ConfigError(f"skill {skill.name}: a trigger is empty")
                if not node.skills or node.skills[-1] is not skill:
                    node.skills.append(skill)

    def route(self, text: str) -> Skill | None:
        """The skill with most triggers in `text`; then with most words matched; then by name."""
        if not self._root.next:
            return None
        found = words(text[:ROUTED_CHARS])
        matched: dict[_Node, int] = {}
        for start, word in enumerate(found):
            node, end = self._root.next.get(word), start + 1
            while node is not None:
                if node.skills:
                    matched[node] = end - start
                node, end = node.next.get(found[end]) if end < len(found) else None, end + 1
        ranks: dict[str, tuple[int, int, str, Skill]] = {}
        for node, length in matched.items():
            for skill in node.skills:
                rank = ranks.get(skill.name, (0, 0))
                ranks[skill.name] = rank[0] - 1, rank[1] - length, skill.name, skill
        return min(ranks.values())[3] if ranks else None
