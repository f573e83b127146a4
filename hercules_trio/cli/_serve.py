"""The `serve` command: answers requests on standard input, as JSON lines or over MCP.

The protocols are in `hercules_trio.server`. This module prepares the process for them: it reserves
the standard streams, raises the limit on open files, builds the agent and handles signals.
`_serve_http.py` takes over for `--http`.
"""

import argparse
import importlib.util
import signal
import sys

import msgspec
import trio

from .._agent.agent import inspect_agent
from .._types.limits import check_amount, check_count
from .._util.errors import ConfigError, install_advice
from .._util.log import logger
from ..config._build import build_agent
from ..config._file import ServeTable
from ..server._protocol import json_schema
from ..server._service import Service
from ..server._stdio import Inbox, Outbox, take_input, unblock_stderr
from ._console import Output, Status, log_to_stderr, say
from ._flags import configuration_from, flag_for
from ._http_keys import NEEDS_THE_EXTRA, has_http_extra
from ._imports import frozen_imports, preload_mcp, restore_import_path
from ._saved_flags import notes_to_save
from ._signals import on_interrupt
from ._tracing import tracing_from_environment

# A request holds a connection to its model, and its tools may hold pipes or more connections.
_DESCRIPTORS_PER_REQUEST = 16
_SPARE_DESCRIPTORS = 64


def main(arguments: argparse.Namespace) -> int:
    if arguments.description is not None and not arguments.mcp:
        raise ConfigError("--description goes with --mcp, whose one tool it describes")
    if arguments.http is not None:
        return _serve_http(arguments)
    if arguments.schema:
        Output().json(msgspec.json.format(msgspec.json.encode(json_schema())))
        return Status.ANSWERED
    # Until the service starts there is nothing to drain, so SIGTERM can act like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    unblock_stderr()
    log_to_stderr(verbose=arguments.verbose)
    if sys.stdin is None:
        raise ConfigError("standard input is closed")
    if sys.stdout is None:
        raise ConfigError("standard output is closed")
    is_interactive = sys.stdin.isatty()
    # Reserve both streams before the user's code is imported, because it might read or print.
    source, sink = take_input(), Output().descriptor
    with frozen_imports():
        service_class = _service_class(mcp=arguments.mcp)
    configuration = configuration_from(arguments)
    settings = _settings(configuration.tables.serve, arguments)
    preload_mcp(configuration)
    restore_import_path(configuration)
    agent = build_agent(configuration, settings.ceiling)
    inspect_agent(agent).notes = notes_to_save(arguments)
    if is_interactive and not arguments.mcp:
        say('type one request a line, like {"id": 1, "input": "What is 17 * 23?"}; Ctrl-D ends')
    with tracing_from_environment() as tracing:
        inbox = Inbox(source, settings.max_line_bytes)
        return trio.run(_serve, service_class(agent, settings, inbox, Outbox(sink), tracing))


def _serve_http(arguments: argparse.Namespace) -> int:
    has_lines = arguments.max_line_bytes is not None
    given = {"--mcp": arguments.mcp, "--schema": arguments.schema, "--max-line-bytes": has_lines}
    for flag in filter(given.get, given):
        raise ConfigError(f"{flag} is for standard input, and does not go with --http")
    if not has_http_extra():
        raise ConfigError(f"--http {NEEDS_THE_EXTRA}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    unblock_stderr()
    log_to_stderr(verbose=arguments.verbose)
    with frozen_imports():
        from ._serve_http import serve_http
    configuration = configuration_from(arguments)
    # A server has a socket for each client too, so it takes all the files that it may.
    _raise_file_limit(2**16, warns=False)
    return serve_http(arguments, configuration, _settings(configuration.tables.serve, arguments))


async def _serve(service: Service) -> int:
    status = Status.ANSWERED

    def interrupt() -> None:
        nonlocal status
        status = Status.INTERRUPTED
        service.on_signal()

    with on_interrupt(interrupt):
        await service.serve()
    # Only the exit remains. A second signal should end the process without a traceback.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    return status


def _service_class(*, mcp: bool) -> type[Service]:
    if not mcp:
        from ..server._json_lines import JsonLinesService

        return JsonLinesService
    if importlib.util.find_spec("mcp") is None:
        raise ConfigError(f"--mcp needs the extra `mcp`: {install_advice('mcp')}")
    from ..server._mcp import MCPService

    return MCPService


def _settings(settings: ServeTable, arguments: argparse.Namespace) -> ServeTable:
    """Apply the flags to `[serve]`."""
    if arguments.description is not None:
        settings = msgspec.structs.replace(settings, description=arguments.description)
    if arguments.drain_seconds is not None:
        check_amount("--drain-seconds", arguments.drain_seconds)
        settings = msgspec.structs.replace(settings, drain_seconds=arguments.drain_seconds)
    for name in ("max_in_flight", "max_line_bytes"):
        if (value := getattr(arguments, name)) is not None:
            check_count(flag_for(name), value, least=1)
            settings = msgspec.structs.replace(settings, **{name: value})
    return msgspec.structs.replace(
        settings, max_in_flight=_raise_file_limit(settings.max_in_flight)
    )


def _raise_file_limit(requests: int, *, warns: bool = True) -> int:
    """Raise the limit on open files, often 256 or 1,024, and return how many requests fit in it."""
    if sys.platform == "win32":
        return requests
    import resource

    allowed, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed == resource.RLIM_INFINITY:
        return requests
    wanted = min(requests * _DESCRIPTORS_PER_REQUEST + _SPARE_DESCRIPTORS, 2**20)
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    while wanted > allowed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            allowed = wanted
        except (ValueError, OSError):
            # macOS has a lower cap than the one that it reports.
            wanted //= 2
    fitting = max(1, allowed - _SPARE_DESCRIPTORS)
    if fitting < requests and warns:
        logger.warning("only %d files may be open, so %d requests run at once", allowed, fitting)
    return min(requests, fitting)
