"""The `check` command: validates the configuration, and prints what the agent would run with.

It builds the agent and opens its resources as a real run would, which starts MCP servers and
process workers. It calls no model, downloads no model and creates no store.
"""

import argparse
import importlib.util
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import asdict

from .._agent.agent import inspect_agent
from .._agent.runtime import AgentInspection
from .._context.tokens import estimate_tokens
from .._model import ModelEntry
from .._resource import all_open
from .._run.hooks import names_of
from .._skills import Skill
from .._types.account import Account
from .._types.limits import CONFIG_NAMES, BoundedExecutionOptions, settings_of
from .._types.prices import Prices, Rate
from .._util.errors import ConfigError, install_advice
from .._util.secrets import redact
from .._util.text import one_line, printable
from ..config._build import build_agent
from ..config._file import Configuration, HTTPTable
from ..config._store import (
    build_store,
    default_store_path,
    is_store_missing,
    store_url,
    without_password,
)
from ..models import LocalModel
from ..tools import Workspace
from ._console import Output, log_to_stderr, say
from ._flags import LIMIT_FLAGS, configuration_from, options_from
from ._http_keys import NEEDS_THE_EXTRA, has_http_extra, keys_by_name, require_prices_for_caps
from ._imports import preload_mcp, restore_import_path


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=arguments.verbose)
    output = Output()
    configuration = configuration_from(arguments)
    preload_mcp(configuration)
    restore_import_path(configuration)
    http = configuration.tables.http
    # `serve --http` always has a store.
    store = None if http == HTTPTable() else build_store(configuration)
    inspection = inspect_agent(build_agent(configuration, store=store, joins_fleet=True))
    about_http = list(_check_http(http, inspection)) if store else []
    ceiling = configuration.tables.serve.ceiling
    if ceiling and ceiling.max_cost_usd is not None:
        inspection.require_prices()
    trio.run(_try_resources, inspection, configuration)
    lines = [
        *_describe_agent(inspection, configuration),
        *about_http,
        *_describe_skills(inspection, configuration, arguments),
    ]
    output.text(printable(redact("\n".join(lines))))
    return 0


async def _try_resources(inspection: AgentInspection, configuration: Configuration) -> None:
    """Open the agent's resources, except a local model and a store that does not exist yet."""
    resources = inspection.resources
    others = [resource for resource in resources if not isinstance(resource, LocalModel)]
    if others != resources and not importlib.util.find_spec("xllamacpp"):
        say(f"warning: the local model needs the extra `local`: {install_advice('local')}")
    if inspection.store and is_store_missing(configuration):
        from .._store.store import Store

        _check_store_can_be_made(configuration)
        others = [resource for resource in others if not isinstance(resource, Store)]
    async with all_open(others):
        if inspection.fleet:
            await inspection.fleet_and_store()[0].connect()
        inspection.collect_tools()
        keys = configuration.tables.http.keys.items()
        accounts = (*inspection.accounts, *(it for name, key in keys for it in key.accounts(name)))
        if inspection.store and accounts and not is_store_missing(configuration):
            from .._store.accounts import look_up
            from .._store.store import StoreInspection

            # This raises if an account's period differs from the period that the store has.
            session = StoreInspection(inspection.store).session()
            await session.transact(partial(look_up, accounts=accounts), writes=False)


def _check_store_can_be_made(configuration: Configuration) -> None:
    path = Path(store_url(configuration))
    folder = path.parent
    if path == default_store_path(configuration) and not os.path.lexists(folder):
        # The default store creates its own folder.
        folder = folder.parent
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise ConfigError(f"cannot make the store {path}: {folder} is not a writable folder")


def _describe_agent(inspection: AgentInspection, configuration: Configuration) -> Iterator[str]:
    yield f"configuration: {configuration.path or 'the defaults'}"
    yield f"model: {', then '.join(entry.name for entry in inspection.models)}"
    for entry in inspection.models:
        if window := entry.context_tokens():
            yield f"context window of {entry.name}: {window:,} tokens"
        yield from _prices(entry)
    if inspection.store:
        yield f"store: {without_password(store_url(configuration))}"
    else:
        yield f"store: none needed; chat, batch and --run-id use {store_url(configuration)}"
    if inspection.fleet:
        yield f"fleet: {inspection.fleet!r}"
    for account in inspection.accounts:
        yield f"account {account.name}: {_caps(account)}"
    if not inspection.accounts:
        yield "accounts: none"
    yield f"needs approval: {', '.join(sorted(inspection.gated_names())) or 'nothing'}"
    if policy := configuration.tables.agent.policy:
        yield f"policy: {policy}, which may pause or deny any call"
    if hooks := configuration.tables.agent.hooks:
        names = ", ".join(names_of(inspection.preview().hooks))
        yield f"hooks: {hooks}, with {names or 'no function'}"
    if deps_from := configuration.tables.agent.deps_from:
        yield f"deps_from: {deps_from}"
    window = inspection.models[0].context_tokens()
    for toolset in inspection.toolsets:
        kind = "" if isinstance(toolset, Workspace) else "MCP server "
        yield f"{kind}{toolset.name}: {', '.join(t.name for t in toolset.tools) or 'no tools'}"
        if isinstance(toolset, Workspace):
            # Opening it has run a command in the sandbox.
            works = "The sandbox works. " if toolset.has_sandbox else ""
            yield f"  {toolset.root}: {works}{toolset.describe()}"
        specs = [tool.spec() for tool in toolset.tools]
        what = "its tools and instructions" if toolset.instructions else "its tools"
        yield f"  {what}: {_share((specs, toolset.instructions), window)}"
    if window and estimate_tokens(inspection.preview().specs) > window / 2:
        say(
            "warning: the tool list takes over half of the window; "
            "choose fewer with tools or exclude_tools in [mcp.NAME]"
        )


def _check_http(table: HTTPTable, inspection: AgentInspection) -> Iterator[str]:
    """Raise for whatever in `[http]` would keep `serve --http` from starting, and describe it."""
    keys_by_name(table)
    require_prices_for_caps(table, inspection)
    origins = list(table.origins)
    if has_http_extra():
        from ..http._access import checked_origins

        origins = checked_origins(origins)
    else:
        say(f"warning: [http] {NEEDS_THE_EXTRA}")
    yield f"HTTP origins: {', '.join(origins) or 'none'}"
    yield f"HTTP shows tools to: {'every caller' if table.show_tools else 'operators'}"
    for name in ("max_body_bytes", "max_streams"):
        if (value := getattr(table, name)) is not None:
            yield f"HTTP {name}: {value:,}"
    for name, key in table.keys.items():
        role = "an operator" if key.operator else "approves its own calls" * key.approves
        caps = [f"account {it.name}: {_caps(it)}" for it in key.accounts(name)] or ["no cap"]
        metadata = key.metadata and f"metadata {', '.join(key.metadata)}"
        facts = f"from {key.key_env}", role, metadata, *caps
        yield f"HTTP key {name}: {'; '.join(fact for fact in facts if fact)}"
    if not table.keys:
        yield "HTTP keys: none, so serve --http makes and prints an operator's"


def _describe_skills(
    inspection: AgentInspection, configuration: Configuration, arguments: argparse.Namespace
) -> Iterator[str]:
    """Give the tools and limits with no skill and under each skill, and route the prompt."""
    options, skills = options_from(arguments), inspection.skills
    window = inspection.models[0].context_tokens()
    shown = [None, *skills.loaded.values()]
    for loaded in [skills.choose(arguments.skill, "")] if arguments.skill else shown:
        setup = inspection.preview(options, loaded)
        skill = loaded.skill if loaded else None
        yield f"\nskill {skill.name}: {_how_chosen(skill)}" if skill else "\nwith no skill"
        if skill and skill.answer:
            yield f"  fixed answer, with no model call: {one_line(skill.answer, 60)}"
        yield f"  tools: {', '.join(spec.name for spec in setup.specs) or 'none'}"
        if setup.gated:
            yield f"  needs approval: {', '.join(sorted(setup.gated))}"
        for name, value in asdict(setup.limits).items():
            source = _source(name, value, options, skill, configuration)
            yield f"  {name:<20} {'none' if value is None else f'{value:.15g}':>8}  {source}"
        if setup.specs:
            yield f"  tool list: {_share(setup.specs, window)}"

    if arguments.prompt is not None:
        routed = skills.choose(arguments.skill, arguments.prompt)
        target = f"skill {routed.skill.name}" if routed else "no skill: no trigger matches"
        yield f"\nthe prompt is routed to {target}"


def _share(sent: object, window: int | None) -> str:
    """Describe the size of what is sent with every call, at about four bytes of JSON per token."""
    tokens = estimate_tokens(sent)
    share = f"{tokens / window:.0%} of the window" if window else "of a window that is not known"
    return f"about {tokens:,} tokens, {share}"


def _prices(entry: ModelEntry) -> Iterator[str]:
    if (prices := entry.prices) is None:
        return
    yield f"prices of {entry.name}, in US dollars per million tokens: {_amounts(prices)}"
    for rate in prices.rates:
        conditions = (
            rate.since and f"from {rate.since}",
            rate.hours and f"{rate.hours[0]:%H:%M} to {rate.hours[1]:%H:%M} UTC",
            rate.above_input_tokens and f"above {rate.above_input_tokens:,} input tokens",
        )
        yield f"  {', '.join(c for c in conditions if c) or 'always'}: {_amounts(rate)}"
    if source := getattr(entry.model, "prices_source", None):
        yield f"  found as {source}"


def _amounts(rate: Prices | Rate) -> str:
    names = "input", "output", "cached_input", "cache_write"
    given = [f"{name} {value:g}" for name in names if (value := getattr(rate, name)) is not None]
    return ", ".join(given) + (f", and ${rate.per_call:g} a call" if rate.per_call else "")


def _caps(account: Account) -> str:
    caps = []
    if account.max_cost_usd is not None:
        caps.append(f"${account.max_cost_usd:.15g}")
    if account.max_total_tokens is not None:
        caps.append(f"{account.max_total_tokens:,} tokens")
    period = f"each {account.period}, in UTC" if account.period else "for ever"
    return f"{' and '.join(caps)} {period}"


def _how_chosen(skill: Skill) -> str:
    if skill.triggers:
        return f"triggered by {', '.join(skill.triggers)}"
    return "offered to the model" if skill.offered else "used only when forced"


def _source(
    name: str,
    value: float | None,
    options: BoundedExecutionOptions,
    skill: Skill | None,
    configuration: Configuration,
) -> str:
    """Say where the value of the limit `name` came from."""
    if name in settings_of(options):
        source = f"from {LIMIT_FLAGS[name][0]}"
    elif skill and skill.options and name in settings_of(skill.options):
        source = "from the skill"
    elif CONFIG_NAMES.get(name, name) in configuration.agent_keys:
        source = f"from the configuration, {configuration.path}"
    else:
        source = "default"
    most = getattr(configuration.tables.serve.ceiling, name, None)
    if most is not None and (value is None or most < value):
        source += f"; under serve, the ceiling makes it {most:.15g}"
    return source
