"""Finds the run that a request belongs to, when the request does not name it.

That is so for a retry, and for a client that keeps its own history and replies to a pause. Such a
history lacks the calls of the agent's own tools, so a new run would make them again.
"""

import time

from msgspec.structs import replace

from .. import AssistantMessage, Message, RunInfo, ToolMessage
from ._access import Caller, Refusal
from ._following import run_that_waits
from ._stored import AsyncAgent, Note, Response, Run, history_digest, read_run, split_call_id
from ._turn import Turn

Found = tuple[Run, Response]

# OpenAI's clients wait for ten minutes before they give up and try again.
RETRY_SECONDS = 15 * 60.0
_MOST_CANDIDATES = 20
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
    if (info.status, info.stop_reason, info.usage.tool_calls) == ("finished", "cancelled", 0):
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


def has_same_answer(note: Note, response: Response | None) -> bool:
    """Whether the request that began `response` has replied to a pause just as this one does."""
    return bool(response and response.note and response.note.answer == note.answer)


async def pause_in_history(
    agent: AsyncAgent, caller: Caller, turn: Turn, note: Note
) -> Found | None:
    """Find the response that is the last reply in a client's own history, if that had paused."""
    reply = _last_reply(turn)
    open_calls = [*turn.decisions, *(it.id for last in reply[-1:] for it in last.tool_calls)]
    if run_id := _run_named_by(open_calls):
        run = await read_run(agent, caller, run_id)
        names = [split_call_id(it)[0] for it in open_calls]
        return (run, run.asker_of(names)) if run else None
    if turn.decisions or not (reply and turn.new_messages()):
        return None
    if run := await _run_of_notice(agent, caller, note, reply[-1]):
        return run, run.responses[-1]
    return await _question_in(agent, caller, turn, note)


async def _question_in(agent: AsyncAgent, caller: Caller, turn: Turn, note: Note) -> Found | None:
    """A question is plain text, so its run is known only by the history that led to it."""
    if (history := history_digest(agent, caller, turn, turn.end_of_last_reply())) is None:
        return None
    reply = _last_reply(turn)
    text = _without_spaces("".join(it.content for it in reply))
    named = _run_named_by([call.id for it in reply for call in it.tool_calls])

    async def asking(run_ids: list[str]) -> list[Found]:
        runs = [await read_run(agent, caller, run_id) for run_id in run_ids]
        return [
            (run, response)
            for run in runs
            if run is not None
            for response in run.responses
            if response.note and response.note.history == history and _has_asked(response, text)
            if _is_open_to(note, run, response)
        ]

    if named is not None:
        return next(reversed(await asking([named])), None)
    for label, is_exact in ((note.with_instructions(history), True), (history, False)):
        paused = await agent.store.runs("paused", label=label, limit=_MOST_CANDIDATES)
        found = [it for it in await asking([it.run_id for it in paused]) if _is_last(it)]
        if not found:
            # The answer may have been sent before, by a client that never got its response.
            listed = await agent.store.runs(label=label, limit=_MOST_CANDIDATES)
            found = await asking([it.run_id for it in listed if _may_have_paused(it)])
        if found:
            return found[0] if is_exact or turn.user else _only_one_of(found)
    return None


def _only_one_of(found: list[Found]) -> Found | None:
    """Runs with other instructions may be other users' runs, and hold their data."""
    found = [(run, it) for run, it in found if not run.has_expired] or found
    if len(found) == 1:
        return found[0]
    if all(run.info.usage.tool_calls <= len(response.calls) for run, response in found):
        # They have only asked, so a new run repeats nothing.
        return None
    message = (
        "this answer fits the questions of several runs, which may be those of other users: "
        "send `user` with every request, or begin a new chat"
    )
    raise Refusal(409, "ambiguous_answer", message, param="user")


def _has_asked(response: Response, text: str) -> bool:
    """Whether a response ends with a question, and a client's `text` has all that it has shown."""
    shown = [it.reason for it in response.calls.values() if response.kind_of(it) == "question"]
    if shown and not response.is_typed:
        shown += response.replies
    return bool(shown) and all(_without_spaces(it) in text for it in shown)


def _is_open_to(note: Note, run: Run, response: Response) -> bool:
    """Another answer to an answered question begins anew, unless the first has led to a failure."""
    later = run.response_after(response)
    if later is None:
        return run.info.status == "paused"
    has_failed = run.info.status == "interrupted" and later is run.responses[-1]
    return has_failed or has_same_answer(note, later)


def _is_last(found: Found) -> bool:
    return found[1] is found[0].responses[-1]


def _may_have_paused(info: RunInfo) -> bool:
    return info.usage.tool_calls > 0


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


def _run_named_by(call_ids: list[str]) -> str | None:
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
