"""Keeps text from users, models and tools safe to encode, store and show."""

import json
import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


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
    """Spell out the characters that would steer a terminal. Tabs and line ends stay."""
    if text.isprintable():
        return text
    text = encodable(text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int = 200) -> str:
    """A printable excerpt of at most `limit` characters, with no line break."""
    line = printable(" ".join(text[: limit * 8].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def cut(text: str, limit: int) -> str:
    """Keep `limit` characters from the two ends of `text`, with a note of what is missing."""
    if len(text) <= limit:
        return text
    tail = limit // 4
    note = f"\n[output cut: {len(text) - limit} of {len(text)} characters left out]\n"
    return text[: limit - tail] + note + text[len(text) - tail :]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def decode_file(data: bytes) -> str:
    """Decode a file as editors save it: UTF-8, UTF-16 or UTF-32, with any line ends.

    Raises `UnicodeDecodeError` for anything else, since a guessed code page misreads silently.
    """
    # Nothing in it is particular to JSON: it reads the byte-order mark, or else the first zeros.
    text = data.decode(json.detect_encoding(data))
    text = text.lstrip("\ufeff")
    # Finding one character is many times faster than finding two.
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
