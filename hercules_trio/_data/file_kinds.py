"""Tells what a file's bytes hold: text, or else which type of data."""

import unicodedata

from .text import decode_file, encoding_of

# How much of a file's start decides whether it is text.
_SAMPLE_CHARS = 8192
# The control characters that neither terminals nor old code pages have a use for.
_NOISE = frozenset(map(chr, (*range(0x07), *range(0x10, 0x1A), *range(0x1C, 0x20))))
# Text may use a few odd characters, as separators for one. Binary data uses many different ones.
_MOST_ODD_KINDS = 3
_FIRST_CJK = "\u2e80"


def is_text(data: bytes) -> bool:
    """Whether a file is text in some encoding, which need not be one that we can read.

    A signature alone cannot decide that, since a note that starts with "BMW" has a bitmap's.
    """
    try:
        text, encoding = decode_file(data), encoding_of(data)
    except UnicodeDecodeError:
        text, encoding = data.decode(errors="replace"), None
    sample = text[:_SAMPLE_CHARS]
    if "\0" in sample:
        return False
    if encoding in ("utf-8", "utf-8-sig"):
        return True
    odd = [char for char in sample if _is_odd(char)]
    spaces = sum(map(str.isspace, sample))
    if len(set(odd)) > _MOST_ODD_KINDS and len(odd) > max(spaces, len(sample) / 50):
        return False
    if encoding is None:
        # A format such as PDF may start with pages of text, and pack its content further on.
        return not (media_type_of(data) and sum(char in text for char in _NOISE) > _MOST_ODD_KINDS)
    if spaces or encoding in ("utf-16", "utf-32"):
        return True
    # Almost any bytes are valid UTF-16, and come out as one long word of mostly CJK characters.
    # With no byte-order mark to vouch for it, such a word is taken for binary.
    return 2 * sum(char < _FIRST_CJK for char in sample) > len(sample)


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
