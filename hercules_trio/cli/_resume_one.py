"""Goes on with one stored run, on the agent that it remembers."""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .._agent.agent import InspectableAgent
from .._data.errors import ConfigError
from .._data.result import Result
from .._tool.policy import Decision
from ..config._build import build_agent
from ..events import Listener
from ._driver import Driver
from ._flags import configuration_from, has_fleet
from ._outputs import check_replaces_nothing
from ._remembered import as_it_began, note_ignored_by_the_fleet

if TYPE_CHECKING:
    from .._durable.saved import Saved
    from .._durable.store import InspectableStore


@contextmanager
def agent_for(
    notes: dict[str, Any] | None,
    store: "InspectableStore",
    arguments: argparse.Namespace,
    *,
    may_act: bool,
    starts_model: bool,
) -> Iterator[InspectableAgent]:
    """Gives the run's agent, and works in the run's folder until the block ends."""
    with as_it_began(arguments, notes, may_act=may_act) as remembered:
        configuration = configuration_from(remembered)
        check_replaces_nothing(remembered.save, remembered, configuration)
        in_fleet = has_fleet(configuration, arguments)
        if in_fleet:
            note_ignored_by_the_fleet(remembered, notes)
        yield build_agent(
            configuration,
            store=store,
            starts_model=starts_model and not in_fleet,
            joins_fleet=in_fleet,
        )


async def resume(
    saved: "Saved", decisions: Mapping[str, Decision], driver: Driver, *, only_waits: bool = False
) -> int:
    # An approval must not be spent on a call that can only fail.
    known = driver.agent.inventory.tool_names()
    approving = {name for name, decision in decisions.items() if decision is True}
    if lacking := saved.tools_approved(approving) - known:
        raise ConfigError(
            f"this agent has no tool {min(lacking)!r} for an approved call; give its --config, "
            "--tool or --mcp-config, resume the run where it began, deny the call, or cancel it"
        )
    schema = saved.request().output_schema
    agent, run_id, flags = driver.agent, saved.row.run_id, driver.arguments

    async def start(*, on_event: Listener | None) -> Result[Any]:
        if only_waits:
            return await agent.wait_for(run_id, output_type=schema)
        return await agent.resume(
            run_id, decisions, output_type=schema, on_event=on_event, wait=not flags.detach
        )

    return await driver.request(start, saved.result(), schema=schema)
