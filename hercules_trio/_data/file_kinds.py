"""Tells what a file's bytes hold: text, and in which encoding, or else which type of data."""

import json
import unicodedata

from .text import decode_file

# How much of a file's start decides whether it is text.
_SAMPLE_CHARS = 8192
# The control characters that neither terminals nor old code pages have a use for.
_NOISE = frozenset(map(chr, (*range(0x07), *range(0x10, 0x1A), *range(0x1C, 0x20))))
# Text may use a few odd characters, as separators for one. Binary data uses many different ones.
_MOST_ODD_KINDS = 3
_FIRST_CJK = "\u2e80"
# What spreadsheets and editors write. With the rest, a lone `£` is taken for a DOS code page.
_ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be
    cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 mac-roman
    cp874 cp932 cp949 gb18030 big5"""


def text_in(data: bytes) -> str | None:
    """A file's text, or `None` if it is binary.

    A signature alone cannot decide that, since a note that starts with "BMW" has a bitmap's.
    """
    try:
        text, encoding = decode_file(data), json.detect_encoding(data)
    except UnicodeDecodeError:
        # Most of a text in an old code page can still be read.
        text, encoding = data.decode(errors="replace"), None
    sample = text[:_SAMPLE_CHARS]
    if "\0" in sample:
        return None
    if encoding in ("utf-8", "utf-8-sig"):
        return text
    odd = [char for char in sample if _is_odd(char)]
    spaces = sum(map(str.isspace, sample))
    if len(set(odd)) > _MOST_ODD_KINDS and len(odd) > max(spaces, len(sample) / 50):
        return None
    if encoding is None:
        # A format such as PDF may start with pages of text, and pack its content further on.
        is_packed = media_type_of(data) and sum(char in text for char in _NOISE) > _MOST_ODD_KINDS
        return None if is_packed else text
    if spaces or encoding in ("utf-16", "utf-32"):
        return text
    # Almost any bytes are valid UTF-16, and come out as one long word of mostly CJK characters.
    # With no byte-order mark to vouch for it, such a word is taken for binary.
    return text if 2 * sum(char < _FIRST_CJK for char in sample) > len(sample) else None


def _is_odd(char: str) -> bool:
    """Whether it is a control character with no use in text, unassigned, or for private use."""
    return char in _NOISE or unicodedata.category(char) in ("Cn", "Co")


def media_type_of(data: bytes) -> str | None:
    import filetype

    # Some programs write a line break or a byte-order mark before a PDF, and readers allow that.
    if data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-"):
        return "application/pdf"
    media_type: str | None = filetype.guess_mime(data)
    return media_type


def encoding_of(sample: bytes) -> str:
    import chardet

    found = chardet.detect(sample, include_encodings=_ENCODINGS.split(), compat_names=False)
    return found["encoding"] or "utf-8"
