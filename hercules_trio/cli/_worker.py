"""The `worker` command: executes runs from a fleet until it gets SIGTERM or Ctrl-C.

`Agent.work` does the work and drains it when cancelled. This module creates the `--deps` object,
and refuses runs that were started with flags for a different agent.
"""

import argparse
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from functools import partial
from typing import Any

import trio

from .._agent.runtime import MAX_CONCURRENCY
from .._types.limits import check_amount, check_count
from .._util.errors import ConfigError, main_error
from .._util.log import logger
from .._util.trio_helpers import open_plain_nursery
from ..config._build import build_agent, import_object
from ..config._store import store_url, without_password
from ._console import Output, log_to_stderr, say
from ._driver import Driver
from ._flags import configuration_from
from ._imports import preload_mcp, restore_import_path
from ._saved_flags import check_same_flags
from ._signals import ignore_sigterm_in_teardown, unless_stopped


def main(arguments: argparse.Namespace) -> int:
    ignore_sigterm_in_teardown()
    log_to_stderr(verbose=arguments.verbose)
    if arguments.concurrency is not None:
        check_count("--concurrency", arguments.concurrency, least=1, most=MAX_CONCURRENCY)
    check_amount("--drain-seconds", arguments.drain_seconds)
    output, configuration = Output(), configuration_from(arguments)
    if configuration.tables.temporal is None:
        raise ConfigError(
            'a worker needs [temporal] in its configuration, with address = "HOST:PORT"'
        )
    preload_mcp(configuration)
    restore_import_path(configuration)
    make_deps = arguments.deps and import_object(arguments.deps, configuration)
    if arguments.deps and not callable(make_deps):
        raise ConfigError(f"--deps {arguments.deps} is not a function")
    agent = build_agent(configuration, joins_fleet=True)
    driver = Driver(agent, arguments, output, is_worker=True)
    driver.inspection.check_flags = partial(check_same_flags, configuration, "the worker")

    async def work() -> int:
        engine, _ = driver.inspection.fleet_and_store()
        async with _stoppable_start(driver.interrupted) as started, AsyncExitStack() as stack:
            await engine.connect()
            serve = partial(
                agent.work,
                concurrency=arguments.concurrency,
                deps=await _create_deps(make_deps, stack) if make_deps else None,
                on_event=driver.tracing,
                drain_seconds=arguments.drain_seconds,
            )
            started.set()
            say(
                f"ready: the agent {agent.name!r} takes runs from {engine.settings.task_queue!r} "
                f"at {engine.settings.address}, in {without_password(store_url(configuration))}"
            )
            await unless_stopped(serve, driver.interrupted)
        say("stopped")
        return 0

    # A signal is the normal way to stop a worker, so the status is 0 even during start-up.
    driver.drive(work)
    return 0


@asynccontextmanager
async def _stoppable_start(stop: trio.Event) -> AsyncIterator[trio.Event]:
    """Let `stop` cancel the block, but only until the block sets the event that is yielded.

    A slow start can then be interrupted, while the `--deps` object is later closed uncancelled.
    """
    started = trio.Event()
    async with open_plain_nursery() as nursery:

        async def watch() -> None:
            await stop.wait()
            if not started.is_set():
                nursery.cancel_scope.cancel()

        nursery.start_soon(watch)
        try:
            yield started
        finally:
            nursery.cancel_scope.cancel()


async def _create_deps(make: Callable[[], Any], stack: AsyncExitStack) -> Any:
    """Call the `--deps` function, and await or enter its result as needed.

    A synchronous function blocks the event loop, so a signal takes effect only once it returns.
    """
    try:
        if isinstance(value := make(), AbstractAsyncContextManager):
            return await stack.enter_async_context(value)
        if isinstance(value, AbstractContextManager):
            return stack.enter_context(value)
        return await value if inspect.isawaitable(value) else value
    except Exception as error:
        logger.info("its traceback", exc_info=error)
        cause = main_error(error)
        raise ConfigError(f"--deps failed: {type(cause).__name__}: {cause}") from None
