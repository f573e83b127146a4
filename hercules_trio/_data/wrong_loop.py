"""Explains the errors of code that was written for one event loop and runs on the other."""

import trio

_NEEDS_ASYNCIO = (
    "it uses asyncio, and runs where there is no asyncio loop: async tools, policies and "
    "handlers have one under hercules_trio.aio.Agent"
)
_NEEDS_TRIO = (
    "it uses Trio, and runs outside it: under hercules_trio.aio.Agent, async tools, policies "
    "and handlers run on asyncio"
)
# Neither library has a type of its own for these errors.
_SIGNS = {
    ("RuntimeError", "no running event loop"): _NEEDS_ASYNCIO,
    ("RuntimeError", "There is no current event loop"): _NEEDS_ASYNCIO,
    ("TypeError", "trio.run received unrecognized yield message"): _NEEDS_ASYNCIO,
    ("RuntimeError", "must be called from async context"): _NEEDS_TRIO,
    ("RuntimeError", "Task got bad yield"): _NEEDS_TRIO,
}


def wrong_loop(type_name: str, message: str) -> str | None:
    """What to say of such an exception, or `None` if it is any other."""
    signs = _SIGNS.items()
    return next((say for (t, start), say in signs if t == type_name and start in message), None)


def require_trio(user: object) -> None:
    if not trio.lowlevel.in_trio_run():
        raise RuntimeError(
            f"this {type(user).__name__} runs on Trio: under asyncio use hercules_trio.aio.Agent, "
            "and in plain code hercules_trio.sync.Agent. Each has its store as `agent.store`"
        )
