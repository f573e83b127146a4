"""The `send` command: adds a user's message to a stored run, which any process may have.

The message is stored at once, so it has to pass the run's hooks here. The command therefore builds
the agent that the run was started with, as `resume` does, but starts no model.
"""

import argparse
from functools import partial

import trio

from .._store.store import Store
from .._util.errors import ConfigError
from .._util.text import encodable
from ..config._build import build_agent
from ._console import Output, Status, log_to_stderr, say
from ._driver import Driver
from ._flags import configuration_from
from ._imports import preload_mcp, restore_import_path
from ._saved_flags import restore_flags
from ._signals import unless_stopped
from ._stores import existing_store, read_run


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=arguments.verbose)
    if encodable(arguments.text) != arguments.text:
        raise ConfigError("the message is not UTF-8")
    output, store = Output(), existing_store(configuration_from(arguments))
    saved = trio.run(partial(read_run, store, arguments.run_id, even_in_use=True))
    if saved.row.stored_status == "finished":
        raise _too_late(arguments.run_id)
    with restore_flags(arguments, saved.request().notes, may_act=True) as restored:
        configuration = configuration_from(restored)
        preload_mcp(configuration)
        restore_import_path(configuration)
        agent = build_agent(configuration, store=store, starts_model=False)
        driver = Driver(agent, arguments, output)
        return driver.drive(partial(_send, driver, store, output))


async def _send(driver: Driver, store: Store, output: Output) -> int:
    run_id, text = driver.arguments.run_id, driver.arguments.text
    is_sent = await unless_stopped(partial(driver.agent.send, run_id, text), driver.interrupted)
    if is_sent is None:
        say("interrupted, and the message may not have been sent")
        return Status.INTERRUPTED
    run = await store.info(run_id)
    if is_sent:
        is_stopped = run.status in ("paused", "interrupted")
        when = f", which is {run.status} and reads it when it is resumed" if is_stopped else ""
        output.text(f"Sent to the run {run_id!r}{when}.")
        return Status.ANSWERED
    # `send` gives `False` both for a run that has finished and for a message that is denied.
    if run.status == "finished" and run.stop_reason != "blocked":
        raise _too_late(run_id)
    say(f"error: the message was not sent, because a hook has blocked the run {run_id!r}")
    return Status.BLOCKED


def _too_late(run_id: str) -> ConfigError:
    return ConfigError(
        f"the run {run_id!r} has finished, so the message was not sent; "
        "`chat --continue ID` goes on from it"
    )
