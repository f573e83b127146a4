"""What a batch asks of its agent for each row, checked before any row runs."""

from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from .._agent.agent import Agent
from .._agent.inventory import Inventory
from .._agent.runner import MAX_CONCURRENCY
from .._data.account import Account
from .._data.errors import ConfigError
from .._data.limits import BoundedExecutionOptions, check_amount, check_count, settings_of
from .._data.log import logger
from .._data.result import Result
from .._run.audience import together
from .._tool.subagent import SubAgentTool
from ..events import Listener
from ._row import Row

DEFAULT_CONCURRENCY = 8


class Orders(Struct, frozen=True, kw_only=True):
    """The arguments of `handle` that all rows share."""

    agent: Agent[Any]
    options: BoundedExecutionOptions | None
    output_type: Any
    accounts: tuple[Account, ...]
    deps: Any
    on_event: Listener | None

    async def ask(self, row: Row, run_id: str, listener: Listener | None) -> Result[Any]:
        # A subclass whose `handle` was written without them must not be given any.
        attached: dict[str, Any] = {"attachments": row.attachments} if row.attachments else {}
        return await self.agent.handle(
            row.text,
            _under(self.options, row.options),
            history=row.history or (),
            skill=row.skill,
            instructions=row.instructions,
            deps=self.deps,
            on_event=together(listener, self.on_event),
            detached=True,
            run_id=run_id,
            accounts=self.accounts,
            output_type=self.output_type if row.output_schema is None else row.output_schema,
            **attached,
        )


def _under(
    batch: BoundedExecutionOptions | None, own: BoundedExecutionOptions | None
) -> BoundedExecutionOptions | None:
    """A row may lower the batch's limits and set others. It can raise none of them."""
    if batch is None or own is None:
        return batch or own
    wanted = settings_of(own)
    return replace(own, **{n: min(it, wanted.get(n, it)) for n, it in settings_of(batch).items()})


def inventory_of(agent: Agent[Any]) -> Inventory:
    """An agent shows its inventory to whoever employs it, which it otherwise keeps to itself."""
    if not (isinstance(agent, Agent) and trio.lowlevel.in_trio_run()):
        raise ConfigError(
            "run_batch runs on Trio: give it a hercules_trio.Agent, and call it in trio.run"
        )
    tool = agent.as_tool()
    assert isinstance(tool, SubAgentTool)
    inventory = tool.helper()
    assert isinstance(inventory, Inventory)
    return inventory


def concurrency_for(inventory: Inventory, asked: int | None) -> int:
    """Never more rows than the model takes calls, since a row's clock would run in its queue."""
    model, most = inventory.models[0], inventory.calls_at_once()
    if asked is None:
        return min(most or DEFAULT_CONCURRENCY, MAX_CONCURRENCY)
    check_count("concurrency", asked, least=1, most=MAX_CONCURRENCY)
    if inventory.engine is not None:
        # In a fleet's queue no clock runs, and each worker has a model of its own.
        return asked
    if most and asked > most:
        logger.warning("%s takes %d at once, so the concurrency is not %d", model.name, most, asked)
    return min(asked, most or asked)


def check_limits(
    inventory: Inventory, options: BoundedExecutionOptions | None, total_cost_usd: float | None
) -> None:
    if options is not None and not isinstance(options, BoundedExecutionOptions):
        raise ConfigError(f"options must be BoundedExecutionOptions, not {options!r}")
    if total_cost_usd is not None:
        check_amount("total_cost_usd", total_cost_usd)
    if total_cost_usd is not None or (options and options.max_cost_usd is not None):
        inventory.require_prices()
