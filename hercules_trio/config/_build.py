"""Builds the agent that a configuration describes."""

import os
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

from msgspec.structs import asdict

from .._agent.agent import Agent, InspectableAgent
from .._agent.runner import NOTES_OF_CONFIGURATION
from .._data.errors import ConfigError
from .._data.limits import AgentConfig, BoundedExecutionOptions
from ..models._settings import key_from
from ._file import Configuration, read_configuration
from ._models import build_model, on_demand
from ._sections import TemporalSection
from ._skills import load_skills
from ._store import build_store, needs_store
from ._tools import build_tools, import_object

if TYPE_CHECKING:
    from .. import aio, sync
    from .._durable.store import Store
    from .._fleet.fleet import Fleet

A = TypeVar("A")


@overload
def load_agent(path: str | os.PathLike[str] | None = None) -> Agent[Any]: ...


@overload
def load_agent(
    path: str | os.PathLike[str] | None = None, *, into: "type[aio.Agent[Any]]"
) -> "aio.Agent[Any]": ...


@overload
def load_agent(
    path: str | os.PathLike[str] | None = None, *, into: "type[sync.Agent[Any]]"
) -> "sync.Agent[Any]": ...


def load_agent(
    path: str | os.PathLike[str] | None = None, *, into: Callable[..., Any] = InspectableAgent
) -> Any:
    """The agent of a configuration file, not yet open. It imports the file's tool modules.

    With no path: `hercules.toml` in the working folder, or else the defaults. `into` is the class
    to make, such as `aio.Agent`.
    """
    configuration = read_configuration(path)
    return _build(
        into, configuration, None, store=None, spare=None, starts_model=True, joins_fleet=True
    )


def build_agent(
    configuration: Configuration,
    ceiling: BoundedExecutionOptions | None = None,
    *,
    store: "Store | None" = None,
    spare_store: "Store | None" = None,
    starts_model: bool = True,
    joins_fleet: bool = False,
) -> InspectableAgent:
    """Without `store`, it has the one that the configuration names or needs, else the spare.

    Without `starts_model`, a local model starts only if it is called. Without `joins_fleet`, it
    runs its requests itself even if there is a fleet.
    """
    return _build(
        InspectableAgent,
        configuration,
        ceiling,
        store=store,
        spare=spare_store,
        starts_model=starts_model,
        joins_fleet=joins_fleet,
    )


def _build(
    make: Callable[..., A],
    configuration: Configuration,
    ceiling: BoundedExecutionOptions | None,
    *,
    store: "Store | None",
    spare: "Store | None",
    starts_model: bool,
    joins_fleet: bool,
) -> A:
    agent, model = configuration.tables.agent, configuration.tables.model
    policy = import_object(agent.policy, configuration.folder) if agent.policy else None
    if agent.policy and not callable(policy):
        raise ConfigError(f"the policy {agent.policy} is not a function")
    models = [build_model(section, configuration) for section in (model, *model.fallbacks)]
    first_model, *fallbacks = models if starts_model else map(on_demand, models)
    tools = build_tools(configuration)
    temporal = configuration.tables.temporal if joins_fleet else None
    if store is None:
        is_needed = temporal is not None or needs_store(configuration, tools)
        store = build_store(configuration) if is_needed else spare
    # A class whose constructor was written without it must not be given it.
    fleet = {} if temporal is None else {"fleet": _fleet(temporal)}
    build = partial(
        make,
        first_model,
        tools,
        config=AgentConfig(
            **{name: getattr(agent, name) for name in AgentConfig.__struct_fields__}
        ),
        instructions=agent.instructions,
        skills=[s for folder in agent.skills for s in load_skills(configuration.locate(folder))],
        policy=policy,
        fallbacks=fallbacks,
        ceiling=ceiling,
        name=agent.name,
        store=store,
        needs_approval=agent.needs_approval,
        accounts=configuration.tables.named_accounts(),
        **fleet,
    )
    context, path = copy_context(), configuration.path
    context.run(NOTES_OF_CONFIGURATION.set, {"config": os.path.abspath(path)} if path else {})
    return context.run(build)


def _fleet(section: TemporalSection) -> "Fleet":
    from .._fleet.fleet import Fleet

    given = {name: value for name, value in asdict(section).items() if value is not None}
    try:
        key = key_from(None, given.pop("api_key_env", None))
        return Fleet(**given, api_key=key)
    except ConfigError as error:
        raise ConfigError(f"[temporal]: {error}") from None
