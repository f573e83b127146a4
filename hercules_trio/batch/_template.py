"""The prompt template, and how its names are matched with a file's columns."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import islice

from .._data.errors import ConfigError, suggest
from .._data.text import one_line

# Braces that hold a quotation mark, or no letter or digit, are an example of JSON or of code.
_TOKEN = re.compile(r"""\{\{|\}\}|\{(?!\s*')(?=[^{}"\n]*\w)([^{}"\n]+)\}""")
# Only between words, since `_id` and `id` are often two columns of one export.
_GAPS = re.compile(r"[\s\ufeff\u200b]+|(?<=[^\W_])[_-]+(?=[^\W_])")


class Template:
    """Text in which `{name}` stands for a column, and `{{name}}` for `{name}` itself."""

    def __init__(self, text: str) -> None:
        # The pieces of the text before each slot, and after the last.
        literals: list[list[str]] = [[]]
        self._slots: list[str] = []
        end = doubled = 0
        for token in _TOKEN.finditer(text):
            literals[-1].append(text[end : token.start()])
            end = token.end()
            if token[1]:
                self._slots.append(token[1].strip())
                literals.append([])
            elif token[0] == "{{":
                literals[-1].append("{")
                doubled += 1
            else:
                # Nested JSON ends in `}}` too, so only a pair that was opened doubled is halved.
                literals[-1].append("}" if doubled else "}}")
                doubled = max(doubled - 1, 0)
        literals[-1].append(text[end:])
        self._literals = list(map("".join, literals))
        self.names = tuple(dict.fromkeys(self._slots))
        if not self.names:
            raise ConfigError(
                "the prompt names no column, so every row would ask the same; "
                'put a name in single braces, as in "Classify: {text}"'
            )

    def render(self, values: Mapping[str, str]) -> str:
        """`values` has a text for each of `names`. Braces in those texts mean nothing."""
        rest = zip(self._slots, self._literals[1:], strict=True)
        return self._literals[0] + "".join(values[name] + literal for name, literal in rest)


def plain(name: str) -> str:
    """What is left of a column's name when case and spacing make no difference."""
    return _plain(name) if len(name) <= 1000 else name


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return _GAPS.sub("", unicodedata.normalize("NFKC", name).casefold())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The key of a JSON object that `name` means. Raises `ConfigError` if it could mean two."""
    if name in columns:
        return name
    alike = [column for column in columns if plain(column) == plain(name)]
    if len(alike) > 1:
        raise ambiguous(name, alike)
    return alike[0] if alike else None


def ambiguous(name: str, alike: list[str]) -> ConfigError:
    both = " and ".join(repr(one_line(column, 80)) for column in alike[:2])
    return ConfigError(f"{name!r} is ambiguous, as there are columns {both}; rename one")


def no_column(name: str, columns: Iterable[str]) -> ConfigError:
    shown = [one_line(column, 40) for column in islice(columns, 100)]
    # `{a: 1}` is more likely code than a column's name.
    hint = f"; for the braces themselves, write {{{{{name}}}}}" if ":" in name else ""
    return ConfigError(f"there is no column {name!r}{hint or suggest(name, shown)}")
