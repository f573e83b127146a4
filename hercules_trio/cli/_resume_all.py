"""`resume --all`: each run that was left, on the agent that it remembers."""

import argparse
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import trio

from .._data.errors import ConfigError, RunInUse
from ..config._file import Configuration
from ._console import Output, Status, say
from ._driver import Driver
from ._resume_one import agent_for, resume
from ._stores import pages_of

if TYPE_CHECKING:
    from .._durable.store import InspectableStore, RunInfo


def resume_all(
    store: "InspectableStore",
    configuration: Configuration,
    arguments: argparse.Namespace,
    output: Output,
) -> int:
    """One that fails keeps no other from going on. The first failure gives the status."""
    statuses: list[int] = []
    groups = trio.run(_interrupted, store, configuration, statuses)
    if not groups and not statuses:
        say("note: this agent has no interrupted run")
    for encoded, run_ids in groups.items():
        notes = msgspec.json.decode(encoded)
        with (
            _reporting_to(statuses),
            agent_for(notes, store, arguments, may_act=True, starts_model=True) as agent,
        ):
            driver = Driver(agent, arguments, output)
            driver.drive(partial(_resume_each, store, run_ids, statuses))
            if driver.is_interrupted:
                return Status.INTERRUPTED
    failures = [status for status in statuses if status not in (Status.ANSWERED, Status.PAUSED)]
    return failures[0] if failures else max(statuses, default=Status.ANSWERED)


async def _interrupted(
    store: "InspectableStore", configuration: Configuration, statuses: list[int]
) -> dict[bytes, list[str]]:
    """The ids, the oldest first, by the flags that the runs remember. Those share an agent."""
    groups: dict[bytes, list[str]] = {}
    found: list[RunInfo] = []
    # Whoever queued a run may have died before handing it over.
    wanted = ["interrupted", "queued"] if configuration.tables.temporal else ["interrupted"]
    async with store:
        for status in wanted:
            async with aclosing(pages_of(store, status)) as pages:
                found += [run async for page in pages for run in page]
        ours = [run for run in found if run.agent == configuration.tables.agent.name]
        for run_id in [run.run_id for run in sorted(ours, key=lambda run: run.number)]:
            with _reporting_to(statuses):
                request = (await store.peek(run_id)).request()
                if request.own_tools or (request.has_deps and not configuration.tables.temporal):
                    what = "tools of its own" if request.own_tools else "deps"
                    say(f"note: {run_id!r} is left for the program that gave it {what}")
                else:
                    groups.setdefault(msgspec.json.encode(request.notes), []).append(run_id)
    return groups


async def _resume_each(
    store: "InspectableStore", run_ids: list[str], statuses: list[int], driver: Driver
) -> int:
    is_handed_over = bool(driver.agent.inventory.engine) and not driver.arguments.detach
    if is_handed_over:
        run_ids = await _hand_over(run_ids, statuses, driver)
    for run_id in run_ids:
        with _reporting_to(statuses):
            saved = await (store.peek if driver.agent.inventory.engine else store.saved)(run_id)
            if driver.is_interrupted:
                return Status.INTERRUPTED
            say(f"resuming {run_id!r}")
            statuses.append(await resume(saved, {}, driver, only_waits=is_handed_over))
    return Status.ANSWERED


async def _hand_over(run_ids: list[str], statuses: list[int], driver: Driver) -> list[str]:
    """Give the fleet all the runs before waiting for any. Gives those that it took."""
    taken = []
    for run_id in run_ids:
        if not driver.is_interrupted:
            with _reporting_to(statuses):
                await driver.agent.resume(run_id, wait=False)
                taken.append(run_id)
    return taken


@contextmanager
def _reporting_to(statuses: list[int]) -> Iterator[None]:
    try:
        yield
    except RunInUse as error:
        say(f"note: skipped, since {error}")
    except ConfigError as error:
        say(f"error: {error}")
        statuses.append(Status.USAGE)
