"""Asks a saved request again, for `testing.replay` and the `replay` command.

A replay is an ordinary run that is not stored. Its setup is that of a real request, so the model
is shown the same tools, but a `Playback` (`playback.py`) answers every call. Nothing can act, so
the setup has no policies, approvals or handler. Its model calls are real, and are charged to the
agent's accounts.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import asdict, replace

from .._limits.context import LoopContext
from .._output import output_format
from .._run.context import Setup, run_of
from .._run.journal import Journal, new_key
from .._run.result import STOPPED_BECAUSE
from .._run.state import Request
from .._tool.tool import TOOL_NAME, Hooks, Tool
from .._types.errors import ToolError
from .._types.limits import AgentConfig, BoundedExecutionOptions, Limits, limits_of, settings_of
from .._types.result import ErrorInfo, Result
from .._util.errors import ConfigError
from .agent import Agent, open_runtime
from .arguments import Arguments, checked_request
from .inputs import start_after_callbacks
from .playback import NOT_RECORDED, CallChanges, RecordedRun
from .runtime import NEEDS_A_STORE, AgentRuntime
from .saved_request import SavedRequest, saved_request

if TYPE_CHECKING:
    from .._store.database import Database, Row
    from .._store.lease import Lease

_DEFAULT_LIMITS = asdict(limits_of(AgentConfig()))


class Replayed(NamedTuple):
    result: Result[Any]
    calls: CallChanges


async def replay_result(
    agent: Agent[Any], result: Result[Any], options: BoundedExecutionOptions | None, **keywords: Any
) -> Result[Any]:
    """Implement `testing.replay`."""
    async with agent:
        saved = saved_request(result, await stored_request_of(agent, result))
        return (await replay_saved(agent, saved, options, keywords)).result


async def stored_request_of(agent: Agent[Any], result: Result[Any]) -> Request | None:
    """The request behind `result`, if the store of this open agent has that very run."""
    session, run_id = open_runtime(agent).session, result.run_id
    if session is None or not (run_id and run_id.isprintable()):
        return None
    from .._store.saved import peek
    from .identity import are_from_same_run

    stored = await session().transact(partial(peek, run_id=run_id), writes=False)
    return stored.request() if stored and are_from_same_run(result, stored.result()) else None


async def replay_saved(
    agent: Agent[Any],
    saved: SavedRequest,
    options: BoundedExecutionOptions | None,
    keywords: Mapping[str, Any],
) -> Replayed:
    """Replay on an open agent. `options` and `keywords` are as for `handle`, and win."""
    runtime, playback = open_runtime(agent), RecordedRun(saved)
    arguments = await _arguments(runtime, saved, options, keywords)
    limits = _limits(runtime, saved.result.limits, runtime.setup_for(arguments).limits)
    given = settings_of(options) if options else {}
    arguments.options = BoundedExecutionOptions(**limits | given)
    setup = _with_playback(runtime.setup_for(arguments), saved, playback)
    async with _charging_accounts(runtime, setup, playback) as lease:
        # Only a hook can read the deps.
        if setup.hooks:
            run = await start_after_callbacks(runtime, arguments, setup, Journal(), None)
        else:
            run = runtime.start(arguments, setup, Journal(), None)
        result = await runtime.execute(run, arguments.on_event)
        if lease and lease.failure and result.stop_reason == "cancelled":
            result = _as_store_error(result, lease.failure)
    return Replayed(result, playback.changes(result))


async def _arguments(
    runtime: AgentRuntime,
    saved: SavedRequest,
    options: BoundedExecutionOptions | None,
    keywords: Mapping[str, Any],
) -> Arguments:
    result, stored, asked = saved.result, saved.stored, saved.asked
    known: dict[str, Any] = {"skill": result.forced_skill}
    if asked is None:
        known["history"] = saved.history
    else:
        known["attachments"] = asked.attachments
    if "output_type" not in keywords:
        known["output_type"] = _output_type(saved)
    if stored is not None:
        tools = [] if "tools" in keywords else await _own_tools(runtime, saved, stored)
        known |= {
            "tools": tools,
            "instructions": stored.instructions,
            "metadata": stored.metadata,
            "max_output_tokens": stored.max_output_tokens,
        }
    arguments = checked_request(asked.content if asked else None, options, known | dict(keywords))
    arguments.history = saved.history
    if stored is not None:
        arguments.last_view = stored.last_view
        if stored.allowed_tools is not None and "allowed_tools" not in keywords:
            names = runtime.tool_names() | {tool.name for tool in arguments.tools}
            arguments.allowed_tools = stored.allowed_tools & names
            arguments.has_setup_options = True
    if asked is None and arguments.skill is None and result.skill in runtime.skills.loaded:
        arguments.continued_skill = result.skill
    # As a nested run it would be saved with the outer request. It can still be under a root.
    if run_of(arguments.parent):
        arguments.parent = None
    return arguments


def _output_type(saved: SavedRequest) -> Any:
    """The stored schema, or the type of the saved answer if that has the same or none is stored."""
    output, schema = saved.result.output, saved.stored.output_schema if saved.stored else None
    if output is None:
        return schema
    kind: Any = type(output)
    if kind is list and len(kinds := set(map(type, output))) == 1:
        kind = list[kinds.pop()]  # type: ignore[misc]
    with suppress(ConfigError):
        if (found := output_format(kind).schema) == schema or (found and schema is None):
            return kind
    return schema


class _SavedTool(Tool):
    """A tool that the saved request had, and whose code is not here."""

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments

    async def invoke(self, bound: Any, ctx: LoopContext) -> Any:
        raise ToolError(NOT_RECORDED)


async def _own_tools(runtime: AgentRuntime, saved: SavedRequest, stored: Request) -> list[Tool]:
    """The tools that were given to `handle`. Only the run's prompts describe those with code."""
    specs = {name: (description, schema) for name, description, schema in stored.external_tools}
    was_prompted = any(step.kind == "model" for step in saved.result.steps)
    if stored.own_tools and was_prompted and saved.result.run_id:
        session, names = runtime.session_for("this replay"), {*stored.own_tools, *specs}
        calls = [step for step in saved.result.steps if step.kind == "model"]
        turns = (n for n, it in enumerate(calls, 1) if it.parent is None and not it.is_summary)
        number = next(turns, 1)

        def read(database: "Database", row: "Row") -> list[dict[str, Any]]:
            replay = session.replays.replay_of(database, row)
            return replay.prompt(database, row, number, slice(0)).tools or []

        shown = await session.read_run(saved.result.run_id, read)
        specs = {
            it["name"]: (it["description"], it["parameters"]) for it in shown if it["name"] in names
        } | specs
    taken = runtime.preview().tools
    return [_SavedTool(name, *spec) for name, spec in specs.items() if name not in taken]


def _limits(runtime: AgentRuntime, saved: Limits, own: Limits) -> dict[str, Any]:
    """The saved limits that apply in place of those that the agent would give this request.

    A result does not say whether a limit came from its request or from its agent. So a limit counts
    as set if it is not the default, and where both are set the lower applies.
    """
    limits = {}
    for name, value in asdict(saved).items():
        now, default = getattr(own, name), _DEFAULT_LIMITS[name]
        if value is not None and value != default:
            limits[name] = value if now == default else min(value, now)
    if "max_cost_usd" in limits and own.max_cost_usd is None:
        try:
            runtime.require_prices()
        except ConfigError:
            # The cap was for another model, and no option could remove it.
            del limits["max_cost_usd"]
    return limits


def _with_playback(setup: Setup, saved: SavedRequest, playback: RecordedRun) -> Setup:
    # A recorded call gets its observation even if its tool has gone. The model is not offered it.
    names = {it.call.name for it in playback.calls} - setup.tools.keys()
    gone = {name: _SavedTool(name, "", {}) for name in names if TOOL_NAME.fullmatch(name)}
    # The saved text has been through the hooks, and only the model's replies are new.
    hooks = tuple(Hooks(on_reply=it.on_reply) for it in setup.hooks if it.on_reply)
    answer = setup.fixed_answer
    recorded = saved.answer_of_handler() if setup.skill == saved.result.skill else None
    if setup.handler and recorded:
        answer = recorded
        if setup.output is None and not saved.sent_messages():
            hooks = ()
    return replace(
        setup,
        playback=playback,
        tools=setup.tools | gone,
        policies=(),
        gated=frozenset(),
        hooks=hooks,
        handler=None,
        fixed_answer=answer,
    )


@asynccontextmanager
async def _charging_accounts(
    runtime: AgentRuntime, setup: Setup, playback: RecordedRun
) -> "AsyncIterator[Lease | None]":
    """Let the replay reserve in its accounts, if it has any.

    A reservation counts as live only while its run has a row with an owner. The replay therefore
    claims a row and saves no records in it, so that releasing the row removes it.
    """
    if not setup.accounts:
        yield None
        return
    if runtime.session is None:
        raise ConfigError(f"the account {setup.accounts[0].name!r} needs {NEEDS_A_STORE}")
    from .._store.accounts import look_up
    from .._store.writer import StoredHold
    from .stored import new_run_id

    session = runtime.session()
    if not session.account_queue.are_periods_known(setup.accounts):
        await session.transact(partial(look_up, accounts=setup.accounts), writes=False)
    async with session.lease(new_run_id()) as lease:
        lease.claim_with_first_batch(lambda database: database.create(lease.claim, new_key(), None))
        playback.hold_in_store = partial(StoredHold, session.account_queue, lease)
        yield lease


def _as_store_error(result: Result[Any], failure: str) -> Result[Any]:
    """A store that fails stops the run by cancelling it."""
    stopped = f"{STOPPED_BECAUSE}the store failed"
    return replace(
        result,
        stop_reason="store_error",
        answer=f"{stopped}.",
        detail=f"{stopped}: {failure}",
        error=ErrorInfo("store", None, failure, retryable=True),
    )
