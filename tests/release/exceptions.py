"""The release's tests that the working tree fails on purpose. A new release empties the list."""

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    NEW_WORDING = "new wording"
    NEW_NAME = "a new name"
    CORRECTED_RESULT = "a corrected wrong result"


class Excepted(NamedTuple):
    """`test` is the id of one case. Its failure must contain `fails_with`, or it is another one."""

    test: str
    fails_with: str
    kind: Kind
    reason: str


EXCEPTIONS = []
