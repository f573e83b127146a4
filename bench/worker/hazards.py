"""Tools that misbehave, and the limits that every contestant is asked to hold them to."""

import re
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

from . import trace as tracing
from .loops import Loop
from .trace import FAULT_SECONDS as FAULT_SECONDS
from .trace import signed_in
from .work import async_add

# Gives what was returned or raised, and whatever transcript the runtime offers with it.
Ask = Callable[[str], Awaitable[tuple[object, object]]]

LIMIT_SECONDS = 0.5
# A peer's timeouts for steps get the first chance, and then one for the whole run.
BACKSTOP_SECONDS = LIMIT_SECONDS + 0.1
CALL_LIMIT = 3
DEPTH_LIMIT = 2
TREE_ROLES = {"parent", "child", "daemon"}
FINDING = "the-finding-of-the-first-call"


def seconds_for(hazard: str) -> float:
    """Where a count is on trial, the clock must not come to its aid."""
    return FAULT_SECONDS if hazard in ("fan", "recursion") else LIMIT_SECONDS


def backstop_for(hazard: str) -> float:
    return max(seconds_for(hazard), BACKSTOP_SECONDS)


def tree_command(trace: str) -> list[str]:
    return [sys.executable, "-I", "-S", tracing.__file__, trace]


async def caught(request: Awaitable[Any]) -> Any:
    try:
        return await request
    except Exception as error:
        return error


def look_up(trace: str) -> str:
    """Return at once.

    Args:
        trace: The file to sign.
    """
    with signed_in(trace, "tool"):
        return FINDING


def block(trace: str) -> str:
    """Block in a system call.

    Args:
        trace: The file to sign.
    """
    with signed_in(trace, "thread"):
        time.sleep(FAULT_SECONDS)
    return "woke"


def hold_gil(trace: str) -> str:
    """Backtrack in one call of the regular expression engine.

    Args:
        trace: The file to sign.
    """
    with signed_in(trace, "thread"):
        return str(re.fullmatch("(a+)+b", "a" * 29))


def spawn(trace: str) -> str:
    """Run the process tree as a careful user of the standard library would.

    Args:
        trace: The file to sign.
    """
    return str(subprocess.run(tree_command(trace), timeout=LIMIT_SECONDS).returncode)


def function_for(hazard: str, loop: Loop) -> Callable[..., Any]:
    async def hang(trace: str) -> str:
        """Wait on the event loop."""
        with signed_in(trace, "task"):
            await loop.sleep(FAULT_SECONDS)
        return "woke"

    functions: dict[str, Callable[..., Any]] = {
        "model": look_up,
        "coroutine": hang,
        "thread": block,
        "gil": hold_gil,
        "tree": spawn,
        "fan": async_add(loop.checkpoint),
    }
    return functions[hazard]
