"""What the runtime and a worker say to each other: pickles, each after its length."""

import pickle
from typing import Literal, NamedTuple

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
HEADER_BYTES = 8
# The name under which a worker loads the main script. It is the one that `multiprocessing`
# uses, so scripts and libraries that know of that one work here too.
MAIN_ALIAS = "__mp_main__"


class Target(NamedTuple):
    """Where a worker finds a function."""

    module: str
    qualname: str
    file: str | None


class MainScript(NamedTuple):
    """The runtime's `__main__`, and the line that it has reached, if it is still running."""

    file: str
    package: str | None
    line: int | None


class Setup(NamedTuple):
    """The first message to a worker."""

    argv: list[str]
    main: MainScript | None
    targets: list[Target]


class Call(NamedTuple):
    """One call. The arguments are pickled apart, to be read once their classes are imported."""

    target: Target
    arguments: bytes
    environment: dict[str, str]
    max_memory_mb: int | None
    # Whether an async function is run by asyncio, and not by Trio.
    uses_asyncio: bool = False


class Reply(NamedTuple):
    """The answer to either: a pickled value, a `ToolError`'s text, or a `ToolCrash`'s fields."""

    value: bytes | None = None
    error: str | None = None
    crash: tuple[str, str, str] | None = None
    spent: bool = False  # The worker must be ended, not used again.


Message = Setup | Call | Reply


def frame(message: Message) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(HEADER_BYTES, "big") + data


def pack(value: object, what: Literal["arguments", "result"]) -> bytes:
    """Pickle a value for the other side, or raise `ValueError` saying why it cannot cross."""
    try:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"the tool's {what} cannot be sent between processes: {error}") from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"the tool's {what} cannot be sent between processes: {len(data)} bytes "
            f"is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
        )
    return data
