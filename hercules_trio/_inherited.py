"""Carries the deadline and the depth across a process boundary, in environment variables."""

import math
import os
import time
from typing import NamedTuple

from ._errors import ConfigError

DEADLINE = "HERCULES_TRIO_DEADLINE"
DEPTH = "HERCULES_TRIO_DEPTH"
MAX_DEPTH = "HERCULES_TRIO_MAX_DEPTH"


class Inherited(NamedTuple):
    seconds_left: float
    depth: int
    max_depth: int


def to_environment(limits: Inherited) -> dict[str, str]:
    # A time of day, not a duration, so that the child's start-up is charged too.
    return {
        DEADLINE: f"{time.time() + limits.seconds_left:.6f}",
        DEPTH: str(limits.depth),
        MAX_DEPTH: str(limits.max_depth),
    }


def from_environment() -> Inherited | None:
    """The limits of the tool call that started this process, if one did."""
    if not (deadline := os.environ.get(DEADLINE)):
        return None
    try:
        limits = Inherited(
            float(deadline) - time.time(), int(os.environ[DEPTH]), int(os.environ[MAX_DEPTH])
        )
        if math.isfinite(limits.seconds_left) and limits.depth >= 0 and limits.max_depth >= 0:
            return limits
    except (KeyError, ValueError):
        pass
    raise ConfigError(
        f"{DEADLINE} must be a Unix time, set together with the whole numbers "
        f"{DEPTH} and {MAX_DEPTH}"
    )
