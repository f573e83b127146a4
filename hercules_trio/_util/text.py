"""Makes text from users, models and tools safe to encode, store and show, and decodes text files.

Outside text can contain lone surrogates, which break encoders, and control characters, which a
terminal would obey. It can also be of any length. `encodable`, `printable` and `cut` deal with
these three problems.
"""

import io
import json
import re
from collections.abc import Iterable
from typing import Any, TextIO

from .errors import ConfigError

# The command line sets this variable to make worker processes use `SafePrints` too.
SAFE_PRINTS_VARIABLE = "HERCULES_TRIO_SAFE_PRINTS"

# Control characters other than tab and line feed, and the characters that reorder displayed text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Repair is suggested first, since reading damaged UTF-8 as a code page would garble every accent.
ENCODING_ADVICE = (
    "if the file is UTF-8, mend that line; if not, save it as UTF-8, or name its encoding, "
    "as in --encoding cp1252"
)


def encodable(text: str) -> str:
    """Replace lone surrogates, which no UTF-8 encoder accepts, with U+FFFD."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def printable(text: str) -> str:
    """Escape the characters that would control a terminal. Tabs and line endings stay."""
    if text.isprintable():
        return text
    text = encodable(text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int = 200) -> str:
    """A printable excerpt of at most `limit` characters, with no line break."""
    line = printable(" ".join(text[: limit * 8].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def cut(text: str, limit: int, *, tail: int | None = None, advice: str = "") -> str:
    """Keep `limit` characters from the two ends of `text`, with a note of what is missing.

    `tail` of them are from the end, or by default a quarter. `advice` is added to the note.
    """
    if len(text) <= limit:
        return text
    tail = limit // 4 if tail is None else tail
    note = f"\n[output cut: {len(text) - limit} of {len(text)} characters left out{advice}]\n"
    return text[: limit - tail] + note + text[len(text) - tail :]


def counted(number: int, noun: str) -> str:
    """Such as "1 call" or "2 calls"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def encoding_of(start: bytes) -> str:
    """Which of UTF-8, UTF-16 and UTF-32 a file is in, going by its first bytes.

    No code page is ever guessed: short texts fit several, and a wrong guess turns `£500` into
    `Ł500` with no error.
    """
    # This function is not specific to JSON. It reads the byte-order mark, or else the zero bytes.
    return json.detect_encoding(start)


def check_encoding(encoding: str) -> None:
    """Raise `ConfigError` unless Python has a text encoding of that name."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding).close()
    except (LookupError, ValueError):
        raise ConfigError(
            f"there is no encoding {encoding[:80]!r}; give one such as utf-8 or cp1252"
        ) from None


def bad_line(error: UnicodeError) -> str:
    """Describe where `decode_file` failed, for an error message."""
    if not isinstance(error, UnicodeDecodeError):
        return "it is not text in that encoding"
    line = error.object.count(b"\n", 0, error.start) + 1
    is_unicode = error.encoding.startswith("utf")
    return f"line {line} is not {error.encoding.upper() if is_unicode else 'in that encoding'}"


def decode_file(data: bytes, encoding: str | None = None) -> str:
    """Decode a file, drop any BOM and normalize line endings, or raise `UnicodeError`."""
    text = data.decode(encoding or encoding_of(data))
    text = text.lstrip("\ufeff")
    # Finding one character is many times faster than finding two.
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


class SafePrints:
    """Wraps a text stream, and escapes the control characters that are written to it.

    Tools often print a model's text, which must not control the user's terminal. A carriage return
    is let through, so that progress bars still work.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write("\r".join(map(printable, text.split("\r"))))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        """Return false, so that libraries write no colour codes, which would show as text."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
