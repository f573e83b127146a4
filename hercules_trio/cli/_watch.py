"""The `watch` command: follows a stored run, which any process may have, until it pauses or ends.

It shows the run's events as `run` shows its own, or prints them as JSON lines, and then reports the
result. It changes nothing, so it leaves Ctrl-C to end the process in the usual way.
"""

import argparse
import sys
from contextlib import AbstractContextManager, nullcontext, suppress

import msgspec
import trio

from .._store.saved import SavedRun
from .._store.store import Store
from .._types.errors import RunInUse
from .._types.limits import check_count
from .._util.errors import ConfigError
from ..config._build import build_agent
from ..config._file import ConfigFile, Configuration
from ..events import Listener
from ._console import Output, StepLog, log_to_stderr
from ._flags import store_configuration_from
from ._report import advise, report, status_of
from ._stores import existing_store, read_run
from ._terminal import can_draw


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=False)
    if arguments.after is not None:
        check_count("--after", arguments.after, most=2**53)
        if not arguments.json:
            raise ConfigError("--after goes with --json, whose lines have the seq to give it")
    output, configuration = Output(), store_configuration_from(arguments)
    store = existing_store(configuration)
    with _showing(arguments, output) as show:
        saved = trio.run(_follow, store, configuration, arguments, show)
    result = saved.result()
    if arguments.json:
        return status_of(result)
    status = report(result, arguments, output, is_typed=False)
    advise(result, arguments, was_signalled=saved.row.stored_status != "finished")
    return status


async def _follow(
    store: Store, configuration: Configuration, arguments: argparse.Namespace, show: Listener
) -> SavedRun:
    """Show the run's events until it has stopped, and return it."""
    # Any agent can watch any run, and the default one imports none of the user's code.
    defaults = Configuration(ConfigFile(), configuration.folder)
    after = arguments.after or 0
    async with build_agent(defaults, store=store, starts_model=False) as agent:
        while True:
            async with agent.watch(arguments.run_id, after) as events:
                async for event in events:
                    show(event)
                    after = event.seq
            # Someone may have resumed the run since the last event.
            with suppress(RunInUse):
                return await read_run(store, arguments.run_id)


def _showing(arguments: argparse.Namespace, output: Output) -> AbstractContextManager[Listener]:
    if arguments.json:
        return nullcontext(lambda event: output.json(msgspec.json.encode(event)))
    if can_draw() and not arguments.no_progress:
        from ._display import live_progress

        return live_progress(sys.stderr, None)
    return nullcontext(StepLog(is_resumed=False))
