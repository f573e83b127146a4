"""Builds the agent that a configuration describes."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .._agent.agent import Agent, InspectableAgent
from .._data.errors import ConfigError
from .._data.limits import AgentConfig, BoundedExecutionOptions
from ._file import Configuration, read_configuration
from ._models import build_model, on_demand
from ._skills import load_skills
from ._store import build_store, needs_store
from ._tools import build_tools, import_object

if TYPE_CHECKING:
    from .. import aio, sync
    from .._durable.store import Store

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
    return _build(into, read_configuration(path), None, store=None, spare=None, starts_model=True)


def build_agent(
    configuration: Configuration,
    ceiling: BoundedExecutionOptions | None = None,
    *,
    store: "Store | None" = None,
    spare_store: "Store | None" = None,
    starts_model: bool = True,
) -> InspectableAgent:
    """Without `store`, it has the one that the configuration names or needs, else the spare.

    Without `starts_model`, a local model starts only if it is called.
    """
    return _build(
        InspectableAgent,
        configuration,
        ceiling,
        store=store,
        spare=spare_store,
        starts_model=starts_model,
    )


def _build(
    make: Callable[..., A],
    configuration: Configuration,
    ceiling: BoundedExecutionOptions | None,
    *,
    store: "Store | None",
    spare: "Store | None",
    starts_model: bool,
) -> A:
    agent, model = configuration.tables.agent, configuration.tables.model
    policy = import_object(agent.policy, configuration.folder) if agent.policy else None
    if agent.policy and not callable(policy):
        raise ConfigError(f"the policy {agent.policy} is not a function")
    models = [build_model(section, configuration) for section in (model, *model.fallbacks)]
    first_model, *fallbacks = models if starts_model else map(on_demand, models)
    tools = build_tools(configuration)
    if store is None:
        store = build_store(configuration) if needs_store(configuration, tools) else spare
    return make(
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
    )
