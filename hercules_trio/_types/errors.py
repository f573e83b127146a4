"""The exceptions that one layer raises and another catches.

The messages for code that runs on the wrong event loop are here too, since they name the three
`Agent` classes. `ConfigError` is in `_util/errors.py`, because the utilities raise it as well.
"""

import trio

from .._util.errors import ConfigError

_NEEDS_ASYNCIO = (
    "it uses asyncio, and runs where there is no asyncio loop: async tools, policies and "
    "handlers have one under hercules_trio.aio.Agent"
)
_NEEDS_TRIO = (
    "it uses Trio, and runs outside it: under hercules_trio.aio.Agent, async tools, policies "
    "and handlers run on asyncio"
)
# Neither library has an exception type for these errors, so we have to go by their messages.
_WRONG_LOOP_HINTS = {
    ("RuntimeError", "no running event loop"): _NEEDS_ASYNCIO,
    ("RuntimeError", "There is no current event loop"): _NEEDS_ASYNCIO,
    ("TypeError", "trio.run received unrecognized yield message"): _NEEDS_ASYNCIO,
    ("RuntimeError", "must be called from async context"): _NEEDS_TRIO,
    ("RuntimeError", "Task got bad yield"): _NEEDS_TRIO,
}


class ToolError(Exception):
    """Raise this in a tool to give the model its message as an error. The request continues.

    If a tool raises any other exception, the model is by default shown only the exception's type.
    `LoopContext.call_tool` raises `ToolError` for a call that fails or is refused.
    """


class ToolCrash(Exception):
    """Describes an exception, other than a `ToolError`, that a tool raised in another process."""

    def __init__(self, type_name: str, message: str, traceback_text: str) -> None:
        super().__init__(type_name, message, traceback_text)
        self.type_name = type_name
        self.message = message
        self.traceback_text = traceback_text

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}\n{self.traceback_text}"


class RunInUse(Exception):
    """A stored run is in the way: it is running or queued, or it is a conversation's paused turn.

    Attributes:
        run_id: The id of that run.
        status: `"running"`, `"queued"` or `"paused"`.
    """

    def __init__(self, message: str, run_id: str | None = None, status: str | None = None) -> None:
        super().__init__(message)
        self.run_id, self.status = run_id, status


class StoreError(ConfigError):
    """A store could not be opened, read or written. A request turns this into `store_error`."""


class FleetError(ConfigError):
    """Temporal could not be reached, or the workers would not take a run."""


def wrong_loop_hint(type_name: str, message: str) -> str | None:
    """Explain an exception that comes of running asyncio code on Trio, or the reverse.

    Return `None` for any other exception.
    """
    for (known_type, phrase), hint in _WRONG_LOOP_HINTS.items():
        if known_type == type_name and phrase in message:
            return hint
    return None


def require_trio(caller: object) -> None:
    """Raise a `RuntimeError` that says what to use in place of `caller`, unless Trio is running."""
    if not trio.lowlevel.in_trio_run():
        raise RuntimeError(
            f"this {type(caller).__name__} runs on Trio: under asyncio use "
            "hercules_trio.aio.Agent, and in plain code hercules_trio.sync.Agent. Each has its "
            "store as `agent.store`"
        )
