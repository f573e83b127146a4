"""How runs that were begun over HTTP are named, and what is saved with them.

Replicas share nothing but the store, so everything that a later request needs is in two places.
Both are a stored format.

**The run's id** is `resp_`, a letter and 40 hexadecimal digits. The letter is `b` if the run
outlasts its client and `f` if not, which lets a replica find the runs to take up. With an
idempotency key, the digits are a digest of that key. Otherwise they are 16 of a digest of the
messages, 8 of a digest of the whole request, and 16 random ones. A retry, or the answer of a client
that keeps its own history, then finds the run by the start of its id. Every digest includes the
caller.

**A `Note`** is the `user_data` of each request that begins or continues the run. A run that pauses
for its client gives several responses, and each note starts the next. The first has the run's id,
and later ones add `-1`, `-2` and so on. If an operator or the library continues the run, no note is
added, so the response that the client already has goes on.
"""

import os
import re
from typing import Any

import msgspec
from msgspec import Struct, field

from .. import Agent, ConfigError, PendingCall, RunInfo, StoreError, Usage, aio
from ..events import RunFinished, UserData
from ._access import Caller, not_found

# The two have the same async methods. Which is used depends on the server's event loop.
AsyncAgent = Agent[Any] | aio.Agent[Any]

OUTLASTING = "resp_b"
FOREGROUND = "resp_f"
RUN_ID = re.compile("resp_[bf][0-9a-f]{40}")
_RESPONSE_ID = re.compile(f"({RUN_ID.pattern})-([1-9][0-9]{{0,5}})")
_CALL_ID = re.compile("(?:call|mcpr)_([0-9a-f-]+)(?:_([bf][0-9a-f]{40}))?")


class Note(Struct, frozen=True, kw_only=True, tag="http", omit_defaults=True):
    """What is saved of one request. It has none of the text that hooks have to see first."""

    caller: str
    created_at: float
    # Digests of the whole request, of its messages, of its instructions and of its key.
    request: str
    history: str
    instructions: str
    key: str | None = None
    outlasts_client: bool = False
    # The names of the client's tools, and the schema of a typed answer.
    tools: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    echo: dict[str, Any] = field(default_factory=dict)


class Response(Struct, kw_only=True):
    """The stretch of a run from one note to the next. A run without notes is one response."""

    run_id: str
    number: int = 0
    note: Note | None
    created_at: float
    # The `seq` that its events come after, and what the run had spent by then.
    after: int = 0
    usage_before: Usage | None = None
    # Every call that it has paused for, by its id.
    calls: dict[str, PendingCall] = field(default_factory=dict)
    # Whether this process has just begun its run, and so knows that the run has a live owner.
    is_new: bool = False

    @property
    def id(self) -> str:
        return f"{self.run_id}-{self.number}" if self.number else self.run_id


class Run(Struct):
    """A stored run as one caller may see it."""

    info: RunInfo
    responses: list[Response]
    # If this is false, the caller is an operator.
    is_own: bool

    def is_cut_off(self) -> bool:
        """Whether a crash or a deploy has stopped it."""
        return self.info.status == "interrupted" and self.info.stop_reason == "cancelled"


async def read_run(agent: AsyncAgent, caller: Caller, run_id: str) -> Run | None:
    """Return `None` if there is no such run, or if the caller may not know of it."""
    if not (caller.operator or RUN_ID.fullmatch(run_id)):
        return None
    try:
        info = await agent.store.info(run_id)
        responses, usage = [Response(run_id=run_id, note=None, created_at=info.created_at)], None
        async with agent.watch(run_id, follow=False) as events:
            async for event in events:
                if isinstance(event, RunFinished) and event.run == 1:
                    usage = event.usage
                    responses[-1].calls |= {call.id: call for call in event.pending}
                elif isinstance(event, UserData) and (note := note_in(event)):
                    responses = [it for it in responses if it.note]
                    later = Response(run_id=run_id, note=note, created_at=note.created_at)
                    later.number, later.after, later.usage_before = len(responses), event.seq, usage
                    responses.append(later)
    except StoreError:
        raise
    except ConfigError:
        return None
    first = responses[0].note
    is_own = first is not None and (first.caller, info.agent) == (caller.name, agent.name)
    return Run(info, responses, is_own) if is_own or caller.operator else None


async def read_response(agent: AsyncAgent, caller: Caller, name: str) -> tuple[Run, Response]:
    """Find a response by its id, or refuse with a 404."""
    later = _RESPONSE_ID.fullmatch(name)
    run_id, number = (later[1], int(later[2])) if later else (name, 0)
    run = await read_run(agent, caller, run_id)
    if run is None or number >= len(run.responses):
        raise not_found()
    return run, run.responses[number]


def note_in(event: UserData) -> Note | None:
    """Other programs may save data of their own with a run."""
    try:
        return msgspec.convert(event.data, Note)
    except msgspec.ValidationError:
        return None


def id_prefix(outlasts_client: bool, history: str, request: str = "") -> str:
    """The start of the ids of the runs that were begun with these digests."""
    return f"{OUTLASTING if outlasts_client else FOREGROUND}{history[:16]}{request[:8]}"


def new_run_id(note: Note) -> str:
    if note.key is not None:
        return f"{OUTLASTING if note.outlasts_client else FOREGROUND}{note.key}"
    return id_prefix(note.outlasts_client, note.history, note.request) + os.urandom(8).hex()


def call_id_of(run_id: str, call: PendingCall) -> str:
    """The id that a client gets for a call. It names the run, for clients that name no response.

    The Responses API allows it 64 characters.
    """
    name = f"{'mcpr' if call.kind == 'approval' else 'call'}_{call.id}"
    return f"{name}_{run_id.removeprefix('resp_')}" if RUN_ID.fullmatch(run_id) else name


def split_call_id(call_id: str) -> tuple[str, str | None]:
    """Return the `PendingCall.id` in a client's id of a call, and the run if it names one."""
    if (found := _CALL_ID.fullmatch(call_id)) is None:
        return call_id, None
    return found[1], found[2] and f"resp_{found[2]}"
