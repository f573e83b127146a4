"""`ConfigError`, and functions for examining exceptions and wording their messages.

The exceptions about tools, stores and runs are in `_types/errors.py`.
"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from heapq import nlargest

import trio

# `suggest` passes at most this many names to `difflib`, which is slow.
_MOST_COMPARED = 30


class ConfigError(ValueError):
    """A setting, skill, tool or history that cannot be used. The message names the cause."""


def leaves(error: BaseException) -> list[BaseException]:
    """Flatten nested exception groups. A plain exception gives a list of itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def main_error(error: BaseException) -> BaseException:
    """The exception to raise in place of a group that one of our own nurseries made."""
    found = leaves(error)
    return next((leaf for leaf in found if not isinstance(leaf, trio.Cancelled)), found[0])


def is_failure(error: BaseException) -> bool:
    """Whether the user's code failed, as opposed to being cancelled or interrupted.

    asyncio's `CancelledError` counts as a failure. Under Trio it cancels nothing, and can only have
    escaped from a loop that the code ran itself. Such code has already imported asyncio, so we look
    the class up and avoid the import.
    """
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", Exception)
    return isinstance(error, (Exception, cancelled))


def is_interruption(error: BaseException) -> bool:
    """Whether `error` consists only of cancellations, by either event loop, and Ctrl-C."""
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", trio.Cancelled)
    kinds = trio.Cancelled, KeyboardInterrupt, cancelled
    return all(isinstance(leaf, kinds) for leaf in leaves(error))


def install_advice(extra: str) -> str:
    """Return the end of a message about a missing extra: the two ways to install it."""
    return f'in a clone, pip install ".[{extra}]"; elsewhere, pip install "hercules-trio[{extra}]"'


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the closest known name, or the choices."""
    names = list(known)
    # The import fails in a process that has no file descriptor left.
    with suppress(OSError):
        from difflib import get_close_matches

        if close := get_close_matches(name[:200], _shortlist(name, names), n=1):
            return f"; did you mean {close[0]!r}?"
    if not names:
        return "; there are none"
    return f"; choose from {', '.join(names[:20])}{', …' if len(names) > 20 else ''}"


def _shortlist(name: str, names: list[str]) -> list[str]:
    """The names that share the most pairs of adjacent letters with `name`."""
    if len(names) <= _MOST_COMPARED:
        return names
    pairs = {name[start : start + 2] for start in range(min(len(name), 64))}
    return nlargest(_MOST_COMPARED, names, key=lambda known: sum(map(known.__contains__, pairs)))
