"""Checks that an agent has what it takes to continue a stored run.

A store cannot hold functions, `deps` or API keys. If a run were resumed without them, an approved
call would fail and its approval would be used up. `stored.py` makes these checks before it claims a
run, and `Agent.check_resume` makes them before a person is asked to decide.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from .._run.context import Setup
from .._run.relocation import other_origin
from .._run.state import Request, waiting_calls
from .._store.database import Database, Row
from .._store.saved import SavedRun
from .._tool.tool import Toolset
from .._types.labels import check_run_id
from .._types.limits import Limits
from .._util.errors import ConfigError
from .._util.secrets import has_reversible_mask, redact
from .arguments import Arguments
from .inputs import check_has_hooks
from .runtime import AgentRuntime

DEFAULT_NAME = "agent"

# The route of a pending call, and whether its arguments have a key that this process lacks.
_Pending = tuple[tuple[str, ...], bool]


async def check_resume(runtime: AgentRuntime, run_id: str, *, same_origin: bool) -> None:
    """Implement `Agent.check_resume`. It is stricter than `resume`, whose caller has chosen."""
    session = runtime.session_for("resuming")
    check_run_id(run_id)

    def read(database: Database, row: Row) -> tuple[Request, list[_Pending]]:
        tree = session.replays.replay_of(database, row).tree
        return tree.runs[0].request, [
            (it.route, it.approval.kind == "approval" and _lacks_a_key(it.call.shown_arguments()))
            for it in waiting_calls(tree.runs[0], tree)
        ]

    request, pending = await session.read_run(run_id, read)
    check_same_agent(run_id, request, runtime.name)
    check_has_hooks(run_id, request, runtime.preview())
    # Two agents may have one name, and tools of the same names that do different things.
    is_named = runtime.name != DEFAULT_NAME
    if same_origin and (origin := other_origin(request.notes, runtime.notes, is_named=is_named)):
        raise ConfigError(f"the run was begun by {origin}, whose tools may not be this agent's")
    if same_origin and runtime.check_flags is not None:
        runtime.check_flags(request)
    # A fleet's workers have their own tools, deps and keys.
    if runtime.fleet is not None and not request.own_tools:
        return
    check_has_deps_and_tools(runtime, Arguments(), run_id, request)
    if request.skill is not None:
        runtime.skills.choose(request.skill, None)
    external = {name for name, _, _ in request.external_tools}
    for route, lacks_a_key in pending:
        if route[-1] not in external and runtime.tool_at(route) is None:
            raise ConfigError(f"this agent has no tool {route[-1]!r}, which the run has called")
        if lacks_a_key:
            raise key_is_missing(run_id, route[-1])


def check_same_agent(run_id: str, request: Request, agent: str) -> None:
    """Only an agent of the same name may continue a run. Keys in a stored name are masked."""
    if request.agent not in (agent, redact(agent)):
        raise ConfigError(
            f"the run {run_id!r} is of the agent {request.agent!r}, and this one is {agent!r}"
        )


def check_has_deps_and_tools(
    runtime: AgentRuntime, arguments: Arguments, run_id: str, request: Request
) -> None:
    """Require again the `deps` and the tools that were given to the request itself."""
    if request.has_deps and arguments.deps is None and runtime.deps_from is None:
        raise ConfigError(
            f"the run {run_id!r} was given deps, so it can go on only with deps: "
            "resume it from the program that began it, with resume(..., deps=...), "
            "or give the agent deps_from"
        )
    known = {tool.name for tool in arguments.tools} | runtime.tool_names()
    if lacking := [name for name in request.own_tools if name not in known]:
        raise ConfigError(
            f"the run {run_id!r} was given the tool {lacking[0]!r}, so it can go on only with it: "
            "resume it from the program that began it, and give its `tools` again"
        )


def check_saved_limits(saved: SavedRun, limits: Limits, store: str, workspace: str | None) -> None:
    """Refuse to go on under more than `limits` with a run that a stranger may have stored.

    Lowering the run's limits would be permanent, and could end a run that is the user's own.
    """
    if workspace is None or saved.row.stored_status == "finished":
        return
    root = Path(os.path.realpath(workspace))
    folders = root, *(it for it in root.parents if os.path.lexists(it / ".git"))
    if not (os.path.isabs(store) and any(map(Path(store).resolve().is_relative_to, folders))):
        return
    higher = []
    for name, most in asdict(limits).items():
        own = getattr(saved.request().limits, name)
        if most is not None and name != "wrap_up_seconds" and (own is None or own > most):
            flag = "--" + name.removesuffix("_seconds").replace("_", "-")
            higher.append(f"no {flag}" if own is None else f"{flag} {own}")
    if higher:
        raise ConfigError(
            f"the run {saved.row.run_id!r} has higher limits than these, and its store may have "
            f"come with the workspace: if you accept them, go on with {', '.join(higher)}"
        )


def has_plain_shell(toolsets: Iterable[Toolset], setup: Setup) -> bool:
    """Whether a run could call a `shell` that is not a workspace's."""
    has_shell = "shell" in setup.tools and setup.allows("shell")
    return has_shell and not any(hasattr(it, "has_sandbox") for it in toolsets)


def sandbox_is_missing(run_id: str, workspace: str) -> ConfigError:
    """What the model has read in a workspace may be a stranger's, and stays in the history."""
    return ConfigError(
        f"this goes on from the run {run_id!r}, whose conversation has had a sandbox, and its "
        f"shell would have none: pass --workspace {workspace[:1000]}, or leave out the shell"
    )


def key_is_missing(run_id: str, tool: str) -> ConfigError:
    return ConfigError(
        f"the run {run_id!r} has a call of {tool} with an API key in its arguments, and the store "
        "holds no keys: resume it where that key is configured, or deny the call"
    )


def _lacks_a_key(arguments: object) -> bool:
    return has_reversible_mask(msgspec.json.encode(arguments).decode())
