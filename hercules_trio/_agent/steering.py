"""Gets messages and answers to a stored run, whichever process has it.

Their text passes the sender's hooks first, because it is stored at once. A message always goes to
the run's inbox (`_store/inbox.py`). An answer goes there only if the run is in use, which happens
when a webhook is quicker than the tool that asked for it. Otherwise `resume` applies it directly.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import trio
from msgspec.structs import replace

from .._limits.context import current_context
from .._run.context import run_of
from .._run.hooks import hooks_named
from .._run.records import Blocked, MessageArrived
from .._run.state import Decided, waiting_calls
from .._store import inbox
from .._store.decisions import (
    answer_records,
    check_against_earlier,
    check_none_is_too_late,
    read_decisions,
    started_calls,
    undecided,
)
from .._store.ownership import status_of
from .._store.saved import SavedRun, queued_result
from .._store.session import StoreSession
from .._tool.tool import ASK_USER, Decision, Deny
from .._types.attachment import checked_attachments
from .._types.errors import RunInUse
from .._types.labels import check_run_id
from .._types.messages import RUN_SCRIPT, HookName, UserMessage
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.secrets import redact
from .._util.text import cut
from .arguments import Arguments, checked_text
from .background import read_run
from .inputs import Callbacks, check_has_hooks
from .resumable import check_same_agent
from .runtime import AgentRuntime

MAX_MESSAGE_CHARS = 2**20
# A tool may itself be waiting for the request that brings its answer. So `resume` waits only this
# long for the tool to return.
_TOOL_SECONDS = 2.0


async def send(
    runtime: AgentRuntime, run_id: str, text: str, resume: Callable[[], Awaitable[object]]
) -> bool:
    """Implement `Agent.send`. `resume` continues the run, with no decisions."""
    session = runtime.session_for("send")
    check_run_id(run_id)
    text = _checked_message(text)
    if (await session.wait_until_saved(run_id)).stored_status == "finished":
        return False
    saved = await _checked_run(runtime, session, run_id)
    checked = await _through_hooks(runtime, Arguments(), saved, text, name="on_input", route=())
    if isinstance(checked, str):
        return await _add(session, saved, [(0, MessageArrived(checked))], only_in_use=False)
    blocked = Blocked(checked.reason, is_from_inbox=True)
    if await _add(session, saved, [(0, blocked)], only_in_use=False):
        # A run that is paused or interrupted has no owner to stop it.
        with suppress(RunInUse):
            await resume()
    return False


async def record_of(
    runtime: AgentRuntime, arguments: Arguments, run_id: str, given: UserMessage | str
) -> MessageArrived | Blocked:
    """Check the `message` of `resume`, and pass it through `on_input`."""
    check_run_id(run_id)
    text, files = (
        (given.content, given.attachments) if isinstance(given, UserMessage) else (given, ())
    )
    checked: str | Deny = _checked_message(text, may_be_blank=bool(files))
    if runtime.has_hooks and text:
        saved = await _checked_run(runtime, runtime.session_for("resuming"), run_id)
        checked = await _through_hooks(runtime, arguments, saved, text, name="on_input", route=())
    if isinstance(checked, Deny):
        return Blocked(checked.reason)
    return MessageArrived(checked, checked_attachments(files), is_from_inbox=False)


def _checked_message(text: str, *, may_be_blank: bool = False) -> str:
    text = checked_text(text, "a message")
    if not (text.strip() or may_be_blank) or len(text) > MAX_MESSAGE_CHARS:
        raise ConfigError(f"a message is not blank, and has at most {MAX_MESSAGE_CHARS} characters")
    return text


async def resume(
    runtime: AgentRuntime,
    arguments: Arguments,
    run_id: str,
    given: Mapping[str, Decision] | None,
    attempt: Callable[[Mapping[str, Decided]], Awaitable[Result[Any]]],
) -> Result[Any]:
    """Check decisions, and pass them to `attempt`. If the run is in use, leave it the answers."""
    session = runtime.session_for("resuming")
    check_run_id(run_id)
    decisions = await _checked_decisions(runtime, arguments, run_id, read_decisions(given))
    has_approval = any(it.verdict == "approved" for it in decisions.values())
    may_use_inbox = decisions and not has_approval and arguments.message is None
    while True:
        try:
            return await attempt(decisions)
        except RunInUse:
            if not (may_use_inbox or (decisions and not arguments.wait)):
                raise
            await session.wait_until_saved(run_id)
            saved = await _checked_run(runtime, session, run_id)
            check_against_earlier(decisions, saved.tree, saved.row.key)
            asked = filter(None, map(saved.tree.approvals.get, decisions))
            if not arguments.wait and not undecided(decisions, saved.tree):
                return queued_result(saved.tree, run_id)
            if not may_use_inbox or any(it.kind == "approval" for it in asked):
                raise
        items = answer_records(
            decisions, saved.tree, saved.row.key, by=arguments.decided_by, is_for_inbox=True
        )
        if saved.row.stored_status == "finished":
            # It has been cancelled, and stays in use until its owner stops or is taken for dead.
            check_none_is_too_late(decisions, saved.tree)
        elif items and not await _add(session, saved, items, only_in_use=True):
            continue
        # The model will read them, so they must not be refused now if another answer came first.
        decisions = {}
        # A tool of the run cannot wait for that run to stop.
        caller = run_of(current_context())
        if arguments.wait and not (caller and caller.run_id() == run_id):
            with runtime.until_closing(arguments) as closing, closing:
                if await _have_tools_returned(session, run_id):
                    await session.wait_until_stopped(run_id)
                    # This gives the result, or goes on with the run if its owner has not.
                    continue
        return queued_result(saved.tree, run_id)


async def _checked_decisions(
    runtime: AgentRuntime, arguments: Arguments, run_id: str, decisions: dict[str, Decided]
) -> dict[str, Decided]:
    """Treat the text in each decision as a tool's output is: hooks first, and then a cut.

    A reply to `ask_user` is also the user's own text, so it passes `on_input` and is kept whole.
    So is any answer that goes to a script.
    """
    longest = runtime.preview().config.max_tool_output_chars
    with_text = {
        name: it for name, it in decisions.items() if it.verdict == "answered" or it.reason
    }
    if not any(runtime.has_hooks or len(it.answer) > longest for it in with_text.values()):
        return decisions
    session = runtime.session_for("resuming")
    await session.wait_until_saved(run_id)
    saved = await _checked_run(runtime, session, run_id)
    tree, key = saved.tree, saved.row.key
    routes = {name: it.route for name, it in tree.approvals.items() if it.route}
    routes |= {it.approval.id: it.route for it in waiting_calls(tree.runs[0], tree)}
    routes |= {name: it.route for name, it in started_calls(tree, key).items()}
    for name, decided in with_text.items():
        # A blocked answer becomes a denial, so its kind has to be checked beforehand.
        if name not in tree.approvals or tree.approvals[name].kind == "approval":
            check_against_earlier({name: decided}, tree, key)
        field, route = "answer" if decided.verdict == "answered" else "reason", routes.get(name, ())
        is_reply = field == "answer" and route[-1:] == (ASK_USER,)
        check = partial(_through_hooks, runtime, arguments, saved, route=route)
        text: str | Deny = getattr(decided, field)
        if is_reply and isinstance(text, str):
            text = await check(text, name="on_input")
        if isinstance(text, str):
            text = await check(text, name="on_observation")
        if isinstance(text, Deny):
            decisions[name] = Decided("denied", f"the {field} was blocked: {text.reason}")
        elif field == "answer":
            answer = redact(text)
            is_whole = is_reply or route[-2:-1] == (RUN_SCRIPT,)
            decisions[name] = replace(decided, answer=answer if is_whole else cut(answer, longest))
        else:
            decisions[name] = replace(decided, reason=redact(text))
    return decisions


async def _checked_run(runtime: AgentRuntime, session: StoreSession, run_id: str) -> SavedRun:
    saved = await read_run(session, run_id)
    check_same_agent(saved.row.run_id, saved.request(), runtime.name)
    if saved.row.stored_status != "finished":
        check_has_hooks(run_id, saved.request(), runtime.preview())
    return saved


async def _through_hooks(
    runtime: AgentRuntime,
    arguments: Arguments,
    saved: SavedRun,
    text: str,
    *,
    name: HookName,
    route: tuple[str, ...],
) -> str | Deny:
    """Pass `text` through the hooks that apply at `route`, within the agent's own timeout."""
    hooks = runtime.hooks_at(route)
    if not hooks_named(name, hooks):
        return text
    run_id, deps = saved.row.run_id, arguments.deps
    if deps is None and (live := runtime.live_request(run_id)):
        deps = live.deps
    with runtime.placeholder_scope(arguments, runtime.preview()) as scope:
        callbacks = Callbacks(runtime, scope, saved.request().metadata or {}, run_id, deps)
        await callbacks.load_deps()
        return await callbacks.through_hooks(name, hooks, text)


async def _add(
    session: StoreSession, saved: SavedRun, items: Sequence[inbox.Item], *, only_in_use: bool
) -> bool:
    add = partial(inbox.add, seen=saved.row, items=items, only_in_use=only_in_use)
    if is_added := await session.transact(add, writes=True):
        session.notify_sent(saved.row.run_id)
    return is_added


async def _have_tools_returned(session: StoreSession, run_id: str) -> bool:
    """Wait a short while for the tools whose calls have been answered, and say if they returned."""
    with trio.move_on_after(_TOOL_SECONDS):
        while True:
            saved = await read_run(session, run_id)
            calls = (call for run in saved.tree.runs for call in run.calls())
            if not any(call.is_answered and call.stage == "running" for call in calls):
                return True
            if await session.transact(partial(status_of, row=saved.row), writes=False) != "running":
                return True
            await session.poller.wait_for_change(saved.row, is_running=True)
    return False
