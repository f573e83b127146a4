"""Counts a picture's pixels and a PDF's pages, which decide how many tokens those take.

A file that cannot be measured gets a large guess. Whether it can be read is for the model to say.
"""

import io
import logging

from .pacing import without_breath

_GUESSED_PIXELS = 2048 * 2048
_GUESSED_PAGE_BYTES = 20_000


def pixels_of(picture: bytes) -> int:
    import imagesize

    try:
        width, height = imagesize.get(io.BytesIO(picture))
    except Exception:
        return _GUESSED_PIXELS
    return int(width * height) if width > 0 and height > 0 else _GUESSED_PIXELS


def pages_of(pdf: bytes) -> int:
    with without_breath():
        return _pages_of(pdf)


def _pages_of(pdf: bytes) -> int:
    import pypdf

    # With no handler, Python would print its remarks on flawed files to standard error.
    if not (remarks := logging.getLogger("pypdf")).handlers:
        remarks.addHandler(logging.NullHandler())
    try:
        return max(1, len(pypdf.PdfReader(io.BytesIO(pdf)).pages))
    except Exception:
        return len(pdf) // _GUESSED_PAGE_BYTES + 1
