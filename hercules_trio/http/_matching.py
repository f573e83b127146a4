"""Finds the run that a request belongs to, when the request does not name it.

That is so for a retry, and for a client that keeps its own history and replies to a pause. Such a
history lacks the calls of the agent's own tools, so a new run would make them again.
"""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from .. import AssistantMessage, Message, PendingCall, RunInfo, ToolMessage
from ._access import Caller, Refusal
from ._following import run_that_waits
from ._stored import (
    ASK_USER,
    AsyncAgent,
    Note,
    Response,
    Run,
    answer_digest,
    history_digest,
    is_cancelled,
    read_run,
    split_call_id,
)
from ._turn import Turn

Found = tuple[Run, Response]

# OpenAI's clients wait for ten minutes before they give up and try again.
RETRY_SECONDS = 15 * 60.0
_MOST_CANDIDATES = 20
# Many chats may open alike, as with a suggested prompt, and then be left at a question.
_MOST_PAUSED = 10_000
# How many of the runs that a history names as waiting are looked up.
_MOST_NOTICES = 10


async def earlier_try(agent: AsyncAgent, caller: Caller, note: Note) -> Found | None:
    """Find the response that an earlier try of this request was given."""
    listed = await agent.store.runs(label=note.key or note.request, limit=_MOST_CANDIDATES)
    if note.key is None and len(listed := list(filter(may_be_retried, listed))) > 1:
        raise Refusal(
            409,
            "ambiguous_retry",
            "this retry fits several recent requests, so it may or may not have been carried "
            "out: send an Idempotency-Key to tell equal requests apart",
        )
    for info in listed:
        run = await read_run(agent, caller, info.run_id)
        if run and (response := response_to(note, run.responses)):
            return run, response
    return None


def may_be_retried(info: RunInfo) -> bool:
    """Whether a retry that has no key may be that of this run's request."""
    # A run that was given up before it did anything is no reason not to try again.
    if is_cancelled(info) and not info.usage.tool_calls:
        return False
    return info.status in ("running", "queued") or info.updated_at > time.time() - RETRY_SECONDS


def response_to(note: Note, responses: list[Response]) -> Response | None:
    """The last of `responses` whose request has this one's key, or no key and the same body."""
    for response in reversed(responses):
        if response.note is None or response.note.key != note.key:
            continue
        if response.note.request == note.request:
            return response
        if note.key is not None:
            message = "this Idempotency-Key has been used for another request"
            raise Refusal(409, "idempotency_key_reused", message)
    return None


def said_since(turn: Turn, response: Response | None) -> list[Message] | None:
    """The turn's messages after those that began `response`, or `None` if it does not repeat them.

    A client that never got the response still has that reply to the pause, and its user may go on.
    """
    said = turn.new_messages()
    for count in range(min(len(said), _MOST_CANDIDATES) + 1):
        if response and response.note and response.note.answer == answer_digest(turn, said[:count]):
            return said[count:]
    return None


async def pause_in_history(
    agent: AsyncAgent, caller: Caller, turn: Turn, note: Note
) -> Found | None:
    """Find the response that is the last reply in a client's own history, if that had paused."""
    reply = _last_reply(turn)
    open_calls = [*turn.decisions, *(it.id for last in reply[-1:] for it in last.tool_calls)]
    if run_id := run_named_by(open_calls):
        run = await read_run(agent, caller, run_id)
        names = [split_call_id(it)[0] for it in open_calls]
        return (run, run.asker_of(names)) if run else None
    if turn.decisions or not (reply and turn.new_messages()):
        return None
    if run := await _run_of_notice(agent, caller, note, reply[-1]):
        # A model may quote an old notice, and that run knows nothing of the turns since.
        notices = [it for it in turn.messages if run_that_waits(it.content) == run.info.run_id]
        if len(notices) == 1 or run.info.status != "finished":
            return run, run.responses[-1]
    return await _question_in(agent, caller, turn, note)


async def _question_in(agent: AsyncAgent, caller: Caller, turn: Turn, note: Note) -> Found | None:
    """A question is plain text, so its run is known only by the history that led to it.

    Runs with equal histories and equal instructions hold nothing that tells their users apart, so
    any of them will do. If the instructions differ, only `user` shows that the run is this user's.
    """
    if (history := history_digest(agent, caller, turn, turn.end_of_last_reply())) is None:
        return None
    reply = _last_reply(turn)
    search = _Search(agent, caller, turn, history, "".join(it.content for it in reply))
    if named := run_named_by([call.id for it in reply for call in it.tool_calls]):
        return await search.among([named])
    found = await search.under(note.with_context(history))
    if found or search.has_seen_reply:
        return found
    found = await search.under(history)
    if found is None or turn.user:
        return found
    run, response = found
    if run.has_expired or run.info.usage.tool_calls <= len(response.calls):
        # It has been given up, or it has only asked, so that a new run repeats nothing.
        return None
    message = (
        "this answer fits the question of a run that had other instructions, and may be another "
        "user's: send `user` with every request, or begin a new chat"
    )
    raise Refusal(409, "ambiguous_answer", message, param="user")


class _Search:
    """Looks for a response to `history` that has asked what a client's last `reply` shows."""

    def __init__(
        self, agent: AsyncAgent, caller: Caller, turn: Turn, history: str, reply: str
    ) -> None:
        self._agent, self._caller, self._turn = agent, caller, turn
        self._history, self._reply = history, _without_spaces(reply)
        # Whether some run has given that reply, even if the turn cannot answer it.
        self.has_seen_reply = False

    async def under(self, label: str) -> Found | None:
        store = self._agent.store
        recent = await store.runs(label=label, limit=_MOST_CANDIDATES)
        if len(recent) < _MOST_CANDIDATES and not any(it.usage.tool_calls for it in recent):
            return None
        paused = await store.runs("paused", label=label, limit=_MOST_PAUSED)
        asking = [it.run_id for it in paused if self._shows(_questions(it.pending))]
        # The answer may also have been sent before, by a client that never got its response.
        return await self.among(asking, is_unanswered=True) or await self.among(
            [it.run_id for it in recent]
        )

    async def among(self, run_ids: list[str], *, is_unanswered: bool = False) -> Found | None:
        for run_id in run_ids:
            if (run := await read_run(self._agent, self._caller, run_id)) is None:
                continue
            for response in reversed(run.responses[-1:] if is_unanswered else run.responses):
                if response.note is None or response.note.history != self._history:
                    continue
                questions = _questions(response.calls.values())
                if not self._shows(questions + ([] if response.is_typed else response.replies)):
                    continue
                self.has_seen_reply = True
                if not questions:
                    # The reply was this run's answer, whatever an older one has asked in its words.
                    return None
                if _is_open_to(self._turn, run, response):
                    return run, response
        return None

    def _shows(self, texts: list[str]) -> bool:
        return any(texts) and all(_without_spaces(it) in self._reply for it in texts)


def _questions(calls: Iterable[PendingCall]) -> list[str]:
    return [it.reason for it in calls if (it.kind, it.name) == ("input", ASK_USER)]


def _is_open_to(turn: Turn, run: Run, response: Response) -> bool:
    """Once it is answered, a run may hold one user's words, so the turn has to repeat them."""
    later = run.response_after(response)
    if later is None:
        return run.info.status == "paused"
    rest = said_since(turn, later)
    return rest is not None and (not rest or later is run.responses[-1] or bool(turn.user))


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _last_reply(turn: Turn) -> list[AssistantMessage]:
    """The assistant's last messages in a row, with nothing but tools' results between them."""
    found = []
    for message in reversed(turn.messages[: turn.end_of_last_reply()]):
        if message.role == "user":
            break
        if isinstance(message, AssistantMessage):
            found.append(message)
    return found[::-1]


def run_named_by(call_ids: Iterable[str]) -> str | None:
    return next((run_id for _, run_id in map(split_call_id, call_ids) if run_id), None)


async def _run_of_notice(
    agent: AsyncAgent, caller: Caller, note: Note, reply: Message
) -> Run | None:
    """A user can make a model write any text, so the run that it names must be that user's."""
    run_id = run_that_waits(reply.content) if reply.role == "assistant" else None
    run = await read_run(agent, caller, run_id) if run_id else None
    return run if run and run.is_own and run.notes()[0].user == note.user else None


async def history_for_model(
    agent: AsyncAgent, caller: Caller, turn: Turn, note: Note
) -> list[Message]:
    """A client's own history, with the answer of each run that it still shows as waiting."""
    # Some clients put their system text last.
    history = sorted(map(_with_short_ids, turn.messages), key=lambda it: it.role != "system")
    notices = [index for index, it in enumerate(history) if run_that_waits(it.content)]
    for index in notices[-_MOST_NOTICES:]:
        run = await _run_of_notice(agent, caller, note, reply := history[index])
        if run is not None and run.info.status == "finished":
            result = await agent.store.result(run.info.run_id)
            history[index] = replace(reply, content=f"{reply.content}\n\n{result.answer}")
    return history


def _with_short_ids(message: Message) -> Message:
    """Our ids of calls are longer than some providers accept in a history."""

    def short(call_id: str) -> str:
        name, run_id = split_call_id(call_id)
        return f"call_{name}" if run_id else call_id

    if isinstance(message, ToolMessage):
        return replace(message, call_id=short(message.call_id))
    if isinstance(message, AssistantMessage) and message.tool_calls:
        calls = tuple(replace(call, id=short(call.id)) for call in message.tool_calls)
        return replace(message, tool_calls=calls)
    return message
