"""What is saved with the runs that are begun over HTTP, and how their responses are named.

Replicas share nothing but the store, so everything that a later request needs is saved with the
run. All of this is a stored format.

**The run's id** is `resp_` and 40 hexadecimal digits. With an idempotency key they are a digest of
that key, so two equal requests that arrive at once cannot both begin a run.

**A `Note`** is the `user_data` of each request that begins the run or answers its pause. A run that
pauses for its client gives several responses, and each note starts the next. The first has the
run's id, and later ones add `-1`, `-2` and so on. If an operator or the library continues the run,
no note is added, so the response that the client already has goes on.

**Labels** find the run again from a note's digests. Every digest includes the agent and the caller,
and each digest of the client's text includes the turn's secret too.
"""

import os
import re
import time
from collections.abc import Collection
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from .. import (
    Agent,
    AssistantMessage,
    ConfigError,
    Event,
    Limits,
    Message,
    PendingCall,
    RunInfo,
    StoreError,
    ToolMessage,
    Usage,
    aio,
)
from ..events import RunFinished, RunStarted, StepFinished, UserData
from ._access import Caller, not_found
from ._turn import OWN_CALL, Turn, digest_of, joined

# The two have the same async methods. Which is used depends on the server's event loop.
AsyncAgent = Agent[Any] | aio.Agent[Any]
# A "function" is a tool of the client's. Any other tool that waits, as for a webhook, is a "wait".
CallKind = Literal["approval", "function", "question", "wait"]

ASK_USER = "ask_user"
# The label of the runs that replicas take up when their owners have drained or died.
OUTLASTS_CLIENT = "http:outlasts-client"
RUN_ID = re.compile("resp_[0-9a-f]{40}")
_RESPONSE_ID = re.compile(f"({RUN_ID.pattern})-([1-9][0-9]{{0,5}})")
_CALL_ID = re.compile("(?:call|mcpr)_([0-9a-f-]+)(?:_([0-9a-f]{40}))?")


class Note(Struct, frozen=True, kw_only=True, tag="http", omit_defaults=True):
    """What is saved of one request. It has none of the text that hooks have to see first."""

    caller: str
    created_at: float
    # Digests of the whole request, of its idempotency key, and of the client's name for its user.
    request: str
    key: str | None = None
    user: str | None = None
    # A digest of what it says in reply to a pause, and one for each piece of its instructions.
    answer: str
    instructions: tuple[str, ...] = ()
    # If the client keeps the history and may be asked a question, a digest of that history, and
    # one of the instructions and the caller's metadata that came with it.
    history: str | None = None
    context: str | None = None

    outlasts_client: bool = False
    # The names of the client's tools, the schema of a typed answer, and its cap on each reply.
    tools: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    max_output_tokens: int | None = None
    echo: dict[str, Any] = field(default_factory=dict)

    def labels(self) -> list[str]:
        found = [self.key or self.request]
        if self.history is not None:
            found += (self.history, self.with_context(self.history))
        return [*found, OUTLASTS_CLIENT] if self.outlasts_client else found

    def with_context(self, history: str) -> str:
        return digest_of(history, self.context)

    def new_run_id(self) -> str:
        return f"resp_{self.key or os.urandom(20).hex()}"


def scope_of(agent: AsyncAgent, caller: Caller) -> str:
    """A digest that keeps apart whatever two callers, or two agents, have named alike."""
    return digest_of(agent.name, caller.name)


def note_for(agent: AsyncAgent, caller: Caller, turn: Turn) -> Note:
    scope = scope_of(agent, caller)
    instructions = tuple(digest_of(turn.secret, scope, it) for it in turn.all_instructions())
    history = history_digest(agent, caller, turn, len(turn.messages))
    return Note(
        caller=caller.name,
        created_at=time.time(),
        request=digest_of(turn.secret, scope, turn.digest),
        key=turn.key and digest_of(scope, "key", turn.key),
        user=turn.user and digest_of(scope, turn.user),
        answer=answer_digest(turn, turn.new_messages()),
        instructions=instructions,
        history=history,
        context=history and digest_of(instructions, dict(caller.metadata)),
        outlasts_client=turn.outlasts_client,
        tools=tuple(tool.name for tool in turn.tools),
        schema=turn.schema,
        max_output_tokens=turn.max_output_tokens,
        echo=turn.echo,
    )


def answer_digest(turn: Turn, said: list[Message]) -> str:
    """A digest of a turn's decisions, and of these of its messages. It is compared in one run."""
    text, files = joined(said)
    decided = {split_call_id(name)[0]: it for name, it in turn.decisions.items()}
    return digest_of(turn.secret, decided, text, [item.digest for item in files])


def history_digest(agent: AsyncAgent, caller: Caller, turn: Turn, end: int) -> str | None:
    """A digest of a client's own history before the index `end`, without a reply that ends it.

    It leaves out the system text, because some front ends put the time of day in that.
    """
    if not turn.has_own_history() or ASK_USER not in agent.tool_names:
        return None
    said = [it for it in turn.messages[:end] if it.role != "system"]
    while said and _is_our_reply(said[-1]):
        said.pop()
    contents = [
        (
            it.role,
            it.content,
            [item.digest for item in it.attachments],
            [call.arguments for call in it.tool_calls] if isinstance(it, AssistantMessage) else (),
        )
        for it in said
    ]
    return digest_of(turn.secret, scope_of(agent, caller), turn.user, contents)


def _is_our_reply(message: Message) -> bool:
    is_own_result = isinstance(message, ToolMessage) and message.call_id.startswith(OWN_CALL)
    return is_own_result or message.role == "assistant"


class Response(Struct, kw_only=True):
    """The stretch of a run from one note to the next. A run without notes is one response."""

    run_id: str
    number: int = 0
    note: Note | None
    created_at: float
    # The `seq` that its events come after, and what the run had spent by then.
    after: int = 0
    usage_before: Usage | None = None
    # The model's replies in it, and every call that it has paused for, by its id.
    replies: list[str] = field(default_factory=list)
    calls: dict[str, PendingCall] = field(default_factory=dict)
    # The limits of its run.
    limits: Limits | None = None
    # Whether an operator or the library has continued it, after its client was sent a pause.
    was_continued: bool = False
    # Whether this process has just begun its run, and so knows that the run has a live owner.
    is_new: bool = False

    @property
    def id(self) -> str:
        return f"{self.run_id}-{self.number}" if self.number else self.run_id

    @property
    def outlasts_client(self) -> bool:
        return self.note is not None and (self.note.outlasts_client or self.was_continued)

    @property
    def is_typed(self) -> bool:
        return self.note is not None and self.note.schema is not None

    def kind_of(self, call: PendingCall) -> CallKind:
        if call.kind == "approval":
            return "approval"
        if self.note is not None and call.name in self.note.tools:
            return "function"
        return "question" if call.name == ASK_USER else "wait"


class Run(Struct):
    """A stored run as one caller may see it."""

    info: RunInfo
    responses: list[Response]
    # If this is false, the caller is an operator.
    is_own: bool
    # Whether it has been paused for longer than `pause_timeout_seconds`.
    has_expired: bool

    def pending(self) -> dict[str, CallKind]:
        """The kind of each pending call, under its `PendingCall.id`."""
        return {call.id: self.responses[-1].kind_of(call) for call in self.info.pending}

    def notes(self) -> list[Note]:
        return [it.note for it in self.responses if it.note]

    def asker_of(self, call_ids: Collection[str]) -> Response:
        """The last response that has paused for one of these calls, or else the last of all."""
        asking = [it for it in self.responses if not it.calls.keys().isdisjoint(call_ids)]
        return (asking or self.responses)[-1]

    def response_after(self, response: Response) -> Response | None:
        return next(iter(self.responses[response.number + 1 :]), None)


def is_cancelled(info: RunInfo) -> bool:
    return (info.status, info.stop_reason) == ("finished", "cancelled")


def is_cut_off(info: RunInfo) -> bool:
    """Whether a crash or a deploy has stopped the run."""
    return (info.status, info.stop_reason) == ("interrupted", "cancelled")


async def read_run(agent: AsyncAgent, caller: Caller, run_id: str) -> Run | None:
    """Return `None` if there is no such run, or if the caller may not know of it."""
    if not (caller.operator or RUN_ID.fullmatch(run_id)):
        return None
    try:
        info = await agent.store.info(run_id)
        responses = await _read_responses(agent, info)
    except StoreError:
        raise
    except ConfigError:
        return None
    first = responses[0].note
    is_own = first is not None and (first.caller, info.agent) == (caller.name, agent.name)
    is_old = info.updated_at < time.time() - agent.config.pause_timeout_seconds
    run = Run(info, responses, is_own, has_expired=is_old and info.status == "paused")
    return run if is_own or caller.operator else None


async def _read_responses(agent: AsyncAgent, info: RunInfo) -> list[Response]:
    responses = [Response(run_id=info.run_id, note=None, created_at=info.created_at)]
    finished: RunFinished | None = None
    async with agent.watch(info.run_id, follow=False) as events:
        async for event in events:
            last = responses[-1]
            if event.run != 1:
                continue
            if isinstance(event, RunFinished):
                finished = event
                last.calls |= {call.id: call for call in event.pending}
            elif isinstance(event, RunStarted):
                last.was_continued |= is_pause(finished)
                last.limits, finished = event.limits, None
            elif isinstance(event, StepFinished):
                if event.kind == "model" and event.outcome == "ok" and not event.is_summary:
                    last.replies.append(event.output)
            elif last.note is None and (note := _note_in(event)):
                last.note, last.created_at, last.after = note, note.created_at, event.seq
            elif finished and (note := note_of_next_response(event, finished)):
                later = Response(run_id=info.run_id, note=note, created_at=note.created_at)
                later.number, later.after = len(responses), event.seq
                later.usage_before, finished = finished.usage, None
                responses.append(later)
    return responses


async def read_response(agent: AsyncAgent, caller: Caller, name: str) -> tuple[Run, Response]:
    """Find a response by its id, or refuse with a 404."""
    later = _RESPONSE_ID.fullmatch(name)
    run_id, number = (later[1], int(later[2])) if later else (name, 0)
    run = await read_run(agent, caller, run_id)
    if run is None or number >= len(run.responses):
        raise not_found()
    return run, run.responses[number]


def is_pause(finished: RunFinished | None) -> bool:
    return finished is not None and finished.stop_reason == "paused"


def note_of_next_response(event: Event, finished: RunFinished | None) -> Note | None:
    """`finished` is the run's last stop, unless it has been resumed since.

    Two equal requests may both bring a note, if the run fails between them. Only the first counts.
    """
    return _note_in(event) if is_pause(finished) else None


def _note_in(event: Event) -> Note | None:
    """Other programs may save data of their own with a run."""
    try:
        return msgspec.convert(event.data, Note) if isinstance(event, UserData) else None
    except msgspec.ValidationError:
        return None


def call_id_of(run_id: str, call: PendingCall) -> str:
    return client_id_of(run_id, call.id, call.kind)


def client_id_of(run_id: str, pending_id: str, kind: str) -> str:
    """The id that a client gets for a call. It names the run, for clients that name no response.

    The Responses API allows it 64 characters.
    """
    name = f"{'mcpr' if kind == 'approval' else 'call'}_{pending_id}"
    return f"{name}_{run_id.removeprefix('resp_')}" if RUN_ID.fullmatch(run_id) else name


def split_call_id(call_id: str) -> tuple[str, str | None]:
    """Return the `PendingCall.id` in a client's id of a call, and the run if it names one."""
    if (found := _CALL_ID.fullmatch(call_id)) is None:
        return call_id, None
    return found[1], found[2] and f"resp_{found[2]}"
