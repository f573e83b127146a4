"""The operations behind every route: start, find, cancel and delete a caller's runs.

`Runs.start` is the one with choices to make. A turn is one of three things:

1. **A repeat** of an earlier request, as its idempotency key or its count of retries shows. It gets
   the response of that request, and nothing is done twice.
2. **An answer** to a paused run: a tool's result, an approval, or the user's reply to a question.
   The run is resumed. This holds for a client that keeps its own history too. That history lacks
   the calls of the agent's own tools, so a new run would make them again.
3. **A new run**, which may follow an earlier one.
"""

import time
from contextlib import nullcontext, suppress
from typing import Any

import anyio
import msgspec
from msgspec.structs import replace

from .. import (
    Answer,
    AssistantMessage,
    ConfigError,
    Message,
    Result,
    RunInUse,
    StoreError,
    SystemMessage,
    ToolMessage,
    UserMessage,
)
from ..events import Listener
from ._access import Caller, Refusal, bad_request, is_of_fleet, not_found, unsupported
from ._following import kind_of, may_decide, run_that_waits
from ._places import Places
from ._stored import (
    FOREGROUND,
    OUTLASTING,
    AsyncAgent,
    Note,
    Response,
    Run,
    id_prefix,
    new_run_id,
    read_response,
    read_run,
    split_call_id,
)
from ._turn import Decision, Turn, digest_of, joined

# OpenAI's clients wait for ten minutes before they give up and try again.
RETRY_SECONDS = 15 * 60.0
# How long a foreground run goes on without a client, so that a retry can attach to it.
GRACE_SECONDS = 3.0
_LOOKS_IN_GRACE = 10
# How long a decision waits for a run that another decision has just resumed.
_BUSY_SECONDS = 2.0
_STOPPING_SECONDS = 3.0
# How far back in a client's history to look for the request that began a paused run.
_MOST_QUESTIONS = 10
_MOST_CANDIDATES = 20
_MOST_REFUSALS_KEPT = 10_000
_MOST_TAKEN_UP = 100_000


class Runs:
    """The runs of one agent, as its callers may use them. `max_in_flight` limits this process."""

    def __init__(self, agent: AsyncAgent, max_in_flight: int, on_event: Listener | None) -> None:
        self.agent = agent
        self._places, self._on_event = Places(agent, max_in_flight), on_event
        # For requests of which every try so far was refused as too busy, the number of the next.
        self._refused: dict[str, int] = {}

    async def start(self, caller: Caller, turn: Turn) -> Response:
        """Return the response to a turn, once its run is saved and under way."""
        digests = _digests_of_history(self._scoped(caller, dict(caller.metadata)), turn)
        note = Note(
            caller=caller.name,
            created_at=time.time(),
            request=self._scoped(caller, turn.digest),
            history=digests[-1],
            instructions=digest_of(turn.instructions),
            key=turn.key and self._scoped(caller, "key", turn.key),
            outlasts_client=turn.outlasts_client,
            tools=tuple(tool.name for tool in turn.tools),
            schema=turn.schema,
            echo=turn.echo,
        )
        # The retry of a request that began nothing must not get the run of an equal request.
        has_begun_nothing = not turn.retries or self._refused.pop(note.request, 0) == turn.retries
        may_have_a_run = turn.key is not None or not has_begun_nothing
        if may_have_a_run and (run := await self._run_of_earlier_try(caller, note)):
            return await self.attach(caller, run, run.responses[0])
        try:
            return await self._begin_or_answer(caller, turn, note, digests)
        except Refusal as refusal:
            if refusal.status == 429 and has_begun_nothing and turn.retries is not None:
                if len(self._refused) >= _MOST_REFUSALS_KEPT:
                    self._refused.clear()
                self._refused[note.request] = turn.retries + 1
            raise

    async def latest(self, caller: Caller, conversation: str) -> Run | None:
        """The last run of one of the caller's conversations."""
        found = await self.agent.store.runs(conversation=self._named(caller, conversation), limit=1)
        return await read_run(self.agent, caller, found[0].run_id) if found else None

    async def attach(self, caller: Caller, run: Run, response: Response) -> Response:
        """Give a client its response again. If a failure has stopped the run, it is resumed."""
        if not (run.is_own and response is run.responses[-1]):
            return response
        with suppress(RunInUse):
            if run.info.status == "interrupted":
                async with self._places.take():
                    await self._resume(run.info.run_id, {}, accounts=caller.accounts)
            elif run.info.status == "queued":
                # The replica that saved it may have died before it could tell the fleet.
                await self._resume(run.info.run_id, {})
        return response

    async def find(self, caller: Caller, response_id: str, *, is_waiting: bool) -> Response:
        """Find a response. If its owner `is_waiting` for a run that was cut off, resume that."""
        run, response = await read_response(self.agent, caller, response_id)
        outlasts_client = response.note is not None and response.note.outlasts_client
        if run.is_cut_off() and (is_waiting or outlasts_client):
            # A run that cannot go on here and now is still shown as it stands.
            with suppress(Refusal, ConfigError):
                await self.attach(caller, run, response)
        return response

    async def cancel(self, caller: Caller, response_id: str) -> Response:
        _, response = await read_response(self.agent, caller, response_id)
        await self.agent.store.cancel(response.run_id)
        # The reply should show the run as cancelled, which its owner may take a moment to notice.
        with anyio.move_on_after(_STOPPING_SECONDS):
            async with self.agent.watch(response.run_id, response.after) as events:
                async for _ in events:
                    pass
        return response

    async def delete(self, caller: Caller, response_id: str) -> None:
        run, _ = await read_response(self.agent, caller, response_id)
        try:
            await self.agent.store.delete(run.info.run_id)
        except StoreError:
            raise
        except ConfigError as error:
            raise Refusal(409, "conflict", str(error)) from None

    async def delete_conversation(self, caller: Caller, conversation: str) -> None:
        if not await self.agent.store.delete(conversation=self._named(caller, conversation)):
            raise Refusal(404, "not_found", "there is no conversation with this id")

    async def abandon(self, caller: Caller, response: Response) -> None:
        """Cancel a foreground run whose client has gone, unless someone comes back for it."""
        if response.note is None or response.note.outlasts_client:
            return
        for _ in range(_LOOKS_IN_GRACE):
            await anyio.sleep(GRACE_SECONDS / _LOOKS_IN_GRACE)
            info = await self.agent.store.info(response.run_id)
            # A retry that has attached, in any process, starts a grace of its own if it leaves too.
            if info.watchers or info.status not in ("running", "queued"):
                return
        run = await read_run(self.agent, caller, response.run_id)
        if run is not None and run.is_own and response.number == len(run.responses) - 1:
            await self.agent.store.cancel(response.run_id)

    async def take_up(self) -> None:
        """Resume the runs that outlast their clients, and whose owners have drained or died."""
        cut_off = await self.agent.store.runs(
            "interrupted", stop_reason="cancelled", prefix=OUTLASTING, limit=_MOST_TAKEN_UP
        )
        # Those for which there is no place are left for another replica, or for later.
        with suppress(Refusal):
            for run_id in (it.run_id for it in reversed(cut_off) if it.agent == self.agent.name):
                async with self._places.take():
                    await self.agent.resume_all(prefix=run_id, on_event=self._on_event)

    # Which of the three a turn is.

    async def _run_of_earlier_try(self, caller: Caller, note: Note) -> Run | None:
        """Find the run that an earlier try of this request has begun."""
        if note.key is not None:
            for prefix in (OUTLASTING, FOREGROUND):
                if run := await read_run(self.agent, caller, prefix + note.key):
                    if _first_note(run).request != note.request:
                        message = "this Idempotency-Key has been used for another request"
                        raise Refusal(409, "idempotency_key_reused", message)
                    return run
            return None
        prefix = id_prefix(note.outlasts_client, note.history, note.request)
        fitting = [
            info
            for info in await self.agent.store.runs(prefix=prefix, limit=_MOST_CANDIDATES)
            if info.status in ("running", "queued") or info.updated_at > time.time() - RETRY_SECONDS
            # A run that was given up before it did anything is no reason not to try again.
            if (info.status, info.stop_reason, info.usage.tool_calls)
            != ("finished", "cancelled", 0)
        ]
        if len(fitting) > 1:
            raise Refusal(
                409,
                "ambiguous_retry",
                "this retry fits several recent requests, so it may or may not have been carried "
                "out: send an Idempotency-Key to tell equal requests apart",
            )
        run = await read_run(self.agent, caller, fitting[0].run_id) if fitting else None
        return run if run and _first_note(run).request == note.request else None

    async def _begin_or_answer(
        self, caller: Caller, turn: Turn, note: Note, digests: list[str]
    ) -> Response:
        is_latest = True
        if turn.previous is not None:
            run: Run | None
            run, previous = await read_response(self.agent, caller, turn.previous)
            is_latest = previous is run.responses[-1]
        elif turn.conversation is not None:
            run = await self.latest(caller, turn.conversation)
        else:
            run = await self._run_in_history(caller, turn, note, digests)
        if run is None:
            is_history = turn.previous is None and turn.conversation is None
            if not all(is_history and isinstance(it, Answer) for it in turn.decisions.values()):
                raise not_found()
            return await self._begin(caller, turn, note, None)

        if turn.may_be_a_repeat() and (repeated := _response_to(note, run)):
            return await self.attach(caller, run, repeated)
        decisions = _checked_decisions(caller, turn, run)
        text, attachments = joined(turn.new_messages())
        questions = _questions_of(run) if is_latest else []
        if (unanswered := [it for it in questions if it not in decisions]) and text:
            decisions, text = decisions | dict.fromkeys(unanswered, Answer(text)), ""
        if not decisions:
            return await self._begin(caller, turn, note, run)
        if attachments:
            raise bad_request("a paused run takes only text: send the files with the next request")
        return await self._answer(caller, turn, note, run, (decisions, text))

    async def _run_in_history(
        self, caller: Caller, turn: Turn, note: Note, digests: list[str]
    ) -> Run | None:
        """Find the run that wrote the last reply in a client's own history, if that had paused."""
        reply = turn.last_reply()
        named = [run_id for _, run_id in map(split_call_id, turn.decisions) if run_id]
        if run_id := next(iter(named), None) or run_that_waits(reply):
            return await read_run(self.agent, caller, run_id)
        if turn.decisions or not reply or "ask_user" not in self.agent.tool_names:
            return None
        # Each question takes a round, so the run began with one of the last few user messages.
        ends = [end for end, it in enumerate(turn.messages, 1) if type(it) is UserMessage]
        earlier = ends[: len(ends) - len(turn.new_messages())]
        most = min(self.agent.config.max_tool_iterations, _MOST_QUESTIONS)
        found = None
        for end in earlier[::-1][:most]:
            prefix = id_prefix(turn.outlasts_client, digests[end])
            for info in await self.agent.store.runs(prefix=prefix, limit=_MOST_CANDIDATES):
                is_asking = any(reply.strip().endswith(it.reason.strip()) for it in info.pending)
                if not (is_asking or turn.may_be_a_repeat()):
                    continue
                if (run := await read_run(self.agent, caller, info.run_id)) and run.is_own:
                    if turn.may_be_a_repeat() and _response_to(note, run):
                        return run
                    last = run.responses[-1].note
                    if is_asking and last and last.history in digests:
                        found = found or run
        return found

    # Beginning a run, and answering one.

    async def _begin(self, caller: Caller, turn: Turn, note: Note, earlier: Run | None) -> Response:
        if earlier is not None:
            await self._check_can_follow(caller, turn, earlier)
        keywords = _new_request(turn, follows_a_run=earlier is not None)
        if turn.conversation is not None:
            keywords["conversation"] = self._named(caller, turn.conversation)
        elif earlier is not None:
            keywords["after"] = earlier.info.run_id
        response = Response(run_id=new_run_id(note), note=note, created_at=note.created_at)
        try:
            async with self._places.take():
                result = await self.agent.handle(
                    **keywords,
                    run_id=response.run_id,
                    metadata=caller.metadata,
                    accounts=caller.accounts,
                    tools=turn.tools,
                    allowed_tools=None if turn.allows_tools else (),
                    output_type=turn.schema,
                    ceiling=turn.ceiling,
                    max_output_tokens=turn.max_output_tokens,
                    check_history=True,
                    user_data=msgspec.to_builtins(note),
                    on_event=self._on_event,
                    detached=True,
                    wait=False,
                )
        except (RunInUse, ConfigError):
            # Another request with the same key may have come first.
            if note.key is None or not (run := await self._run_of_earlier_try(caller, note)):
                raise
            return await self.attach(caller, run, run.responses[0])
        _check_saved(result)
        response.is_new = note.key is None
        return response

    async def _check_can_follow(self, caller: Caller, turn: Turn, earlier: Run) -> None:
        """A new run would cancel an unfinished one, and would act with its metadata."""
        run_id, status, last = earlier.info.run_id, earlier.info.status, earlier.responses[-1]
        if not earlier.is_own:
            message = "an operator may decide the calls of another caller's run, but not add a turn"
            raise Refusal(403, "forbidden", message)
        if earlier.is_cut_off() and last.note and last.note.outlasts_client:
            await self.attach(caller, earlier, last)
            status = "running"
        # In a conversation the library refuses the turn itself, unless the pause has expired.
        if status == "paused" and turn.conversation is None:
            message = f"the run {run_id} waits for a decision or a result: send that, or cancel it"
            raise Refusal(409, "run_in_use", message)
        if status in ("running", "queued"):
            message = f"the run {run_id} has not ended: wait for it, or cancel it"
            raise Refusal(409, "run_in_use", message)

    async def _answer(
        self,
        caller: Caller,
        turn: Turn,
        note: Note,
        run: Run,
        given: tuple[dict[str, Decision], str],
    ) -> Response:
        """Resume a run with the `given` decisions, and any text that came with them."""
        (decisions, text), run_id = given, run.info.run_id
        is_news = any(call.id in decisions for call in run.info.pending)
        keywords: dict[str, Any] = {}
        if run.is_own:
            first, last = _first_note(run), run.responses[-1].note
            _check_same_settings(turn, first)
            note = replace(note, tools=first.tools, schema=first.schema)
            keywords = {"user_data": msgspec.to_builtins(note), "accounts": caller.accounts}
            # A run's system text is fixed, so new instructions reach the model as a message.
            if turn.instructions and last and note.instructions != last.instructions:
                text = f"{turn.instructions}\n\n{text}".strip()
        async with self._places.take() if is_news else nullcontext():
            if is_news and text and not await self.agent.send(run_id, text):
                return run.responses[-1]
            give_up_at = anyio.current_time() + _BUSY_SECONDS
            while True:
                try:
                    await self._resume(run_id, decisions, **keywords)
                    break
                except RunInUse:
                    if anyio.current_time() > give_up_at:
                        raise
                    await anyio.sleep(_BUSY_SECONDS / 20)
                except ConfigError as error:
                    if is_news or isinstance(error, StoreError) or is_of_fleet(error):
                        raise
                    raise Refusal(409, "conflict", str(error)) from None
        # An equal request or an operator may have been quicker, so the store says where it goes on.
        if (after := await read_run(self.agent, caller, run_id)) is None:
            raise not_found()
        asked = max(
            it.number for it in after.responses if not decisions.keys().isdisjoint(it.calls)
        )
        return after.responses[min(asked + 1, len(after.responses) - 1)]

    async def _resume(self, run_id: str, decisions: dict[str, Decision], **keywords: Any) -> None:
        keywords |= {"wait": False, "on_event": self._on_event}
        _check_saved(await self.agent.resume(run_id, decisions, **keywords))

    def _scoped(self, caller: Caller, *values: Any) -> str:
        return digest_of(self.agent.name, caller.name, *values)

    def _named(self, caller: Caller, conversation: str) -> str:
        """The name in the store of a conversation whose id the caller has chosen."""
        return f"http:{self._scoped(caller)}:{conversation}"


def _first_note(run: Run) -> Note:
    note = run.responses[0].note
    if note is None:
        raise not_found()
    return note


def _response_to(note: Note, run: Run) -> Response | None:
    """The response that an earlier try of this request has continued the run with."""
    for response in reversed(run.responses[1:]):
        if response.note and (response.note.request, response.note.key) == (note.request, note.key):
            return response
    return None


def _digests_of_history(scope: str, turn: Turn) -> list[str]:
    """For each number of messages from none to all, a digest of the history up to there."""
    digests = [digest_of(scope, turn.user, turn.instructions)]
    for message in turn.messages:
        files = [item.digest for item in message.attachments]
        digests.append(digest_of(digests[-1], message.role, message.content, files))
    return digests


def _questions_of(run: Run) -> list[str]:
    note = run.responses[0].note
    return [call.id for call in run.info.pending if kind_of(call, note) == "question"]


def _checked_decisions(caller: Caller, turn: Turn, run: Run) -> dict[str, Decision]:
    """Check that the caller may make each decision, and put it under its `PendingCall.id`."""
    calls = {name: call for response in run.responses for name, call in response.calls.items()}
    decisions = {}
    for given, decision in turn.decisions.items():
        name, run_id = split_call_id(given)
        if name not in calls or run_id not in (None, run.info.run_id):
            raise bad_request(f"the run has no pending call with the id {given[:80]!r}")
        if not may_decide(caller, kind_of(calls[name], run.responses[0].note)):
            raise Refusal(403, "forbidden", "only an operator may decide this call")
        decisions[name] = decision
    return decisions


def _check_same_settings(turn: Turn, first: Note) -> None:
    reason = "a paused run keeps what it began with"
    if any(tool.name not in first.tools for tool in turn.tools):
        raise unsupported("tools", f"{reason}, and cannot be given another tool")
    if turn.schema not in (None, first.schema):
        raise bad_request(f"{reason}, and cannot be given another format for its answer")


def _new_request(turn: Turn, *, follows_a_run: bool) -> dict[str, Any]:
    """The text, the attachments, the history and the instructions for `handle`."""
    messages, instructions = turn.messages, turn.instructions
    if follows_a_run:
        has_own_history = turn.previous is None and turn.conversation is None
        if not has_own_history and any(isinstance(it, AssistantMessage) for it in messages):
            raise bad_request("the server has this conversation's history: send only what is new")
        system = [message.content for message in messages if type(message) is SystemMessage]
        instructions = "\n\n".join(filter(None, (instructions, *system))) or None
        history, new = [], turn.new_messages()
    else:
        # Some clients put their system text last.
        history = sorted(map(_with_short_ids, messages), key=lambda it: it.role != "system")
        new = [history.pop()] if history and type(history[-1]) is UserMessage else []
    text, attachments = joined(new)
    if not (
        text.strip() or attachments or (not new and any(it.role != "system" for it in history))
    ):
        raise bad_request("the request has no message from the user")
    return {
        "text": text if new else None,
        "attachments": attachments,
        "history": history,
        "instructions": instructions,
    }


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


def _check_saved(result: Result[Any]) -> None:
    """Refuse a request whose run has not reached the store, and so has done nothing."""
    if result.stop_reason == "store_error":
        raise StoreError(result.detail)
    if result.run_id is None:
        raise Refusal(504, result.stop_reason, result.answer)
