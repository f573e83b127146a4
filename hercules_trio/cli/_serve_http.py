"""`serve --http`: runs `hercules_trio.http.app` on uvicorn, with the keys of the configuration.

The agent is a Trio agent, as it is for every command, so the same tools work here. The application
reaches it from uvicorn's asyncio loop.
"""

import argparse
import asyncio
import gc
import logging
import os
import re
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from starlette.requests import Request
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .. import http
from .._agent.agent import inspect_agent
from .._util.errors import ConfigError
from .._util.secrets import remember
from ..config._build import build_agent
from ..config._file import Configuration, KeyTable, ServeTable
from ..config._store import build_store
from ._console import Status, say
from ._http_keys import digest_of_key, keys_by_name, require_prices_for_caps
from ._imports import preload_mcp, restore_import_path
from ._saved_flags import check_saved_flags, notes_to_save
from ._signals import ignore_sigterm_in_teardown, interrupt_handler
from ._tracing import tracing_from_environment

# How long a client may take to send the head of a request, and how large that may be.
_HEAD_SECONDS = 30
_MAX_HEAD_BYTES = 2**16
# Proxies keep idle connections for a minute. One that we closed sooner could lose them a request.
_IDLE_SECONDS = 75
# How long the last replies get, once the agent has drained.
_CLOSING_SECONDS = 2


def serve_http(
    arguments: argparse.Namespace, configuration: Configuration, settings: ServeTable
) -> int:
    table = configuration.tables.http
    ignore_sigterm_in_teardown()
    keys = keys_by_name(table)
    callers = {digest_of_key(key): _caller(name, table.keys[name]) for name, key in keys.items()}
    with _bound_socket(arguments.http) as listener, tracing_from_environment() as tracing:
        preload_mcp(configuration)
        restore_import_path(configuration)
        agent = build_agent(
            configuration,
            settings.ceiling,
            store=build_store(configuration),
            starts_model=configuration.tables.temporal is None,
            joins_fleet=True,
        )
        inspection = inspect_agent(agent)
        inspection.notes = notes_to_save(arguments)
        inspection.check_flags = partial(check_saved_flags, inspection.notes)
        require_prices_for_caps(table, inspection)
        new_key = None if callers else f"hk_{secrets.token_urlsafe(24)}"
        if new_key:
            keys["operator"] = new_key
            callers[digest_of_key(new_key)] = http.Caller("operator", operator=True)

        async def authenticate(request: Request) -> http.Caller | None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            return callers.get(digest_of_key(key.strip())) if scheme.lower() == "bearer" else None

        limits = {name: getattr(table, name) for name in ("max_body_bytes", "max_streams")}
        app = http.app(
            agent,
            authenticate=authenticate,
            secret=lambda caller: keys[caller.name],
            origins=table.origins,
            show_tools=table.show_tools,
            accounts=configuration.tables.all_accounts(),
            max_in_flight=settings.max_in_flight,
            drain_seconds=settings.drain_seconds,
            on_event=None if inspection.fleet else tracing,
            **{name: value for name, value in limits.items() if value is not None},
        )
        has_operator = any(caller.operator for caller in callers.values())
        server = _Server(app, new_key, has_operator=has_operator, verbose=bool(arguments.verbose))
        with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
            runner.run(server.serve_app(listener))
    return Status.INTERRUPTED


def _caller(name: str, key: KeyTable) -> http.Caller:
    return http.Caller(
        name,
        metadata=key.metadata,
        accounts=key.accounts(name),
        approves=key.approves,
        operator=key.operator,
    )


@contextmanager
def _bound_socket(address: str) -> Iterator[socket.socket]:
    """Take the port before the model starts, which may take minutes, but do not listen yet."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535 or "/" in host:
        raise ConfigError("--http takes a port or HOST:PORT, such as 8000 or 0.0.0.0:8000")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as listener:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # A connection whose client reads nothing could otherwise never finish closing.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _IDLE_SECONDS * 1000)
        with _explaining_failure(host, int(port)):
            listener.bind((host, int(port)))
        yield listener


@contextmanager
def _explaining_failure(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot listen on {host[:80]}:{port}: {cause}") from None


class _Protocol(HttpToolsProtocol):
    """Limits the time and the size of a request's head, which uvicorn does not.

    This comes before authentication, so anyone could otherwise use up the server's sockets or its
    memory. The timer runs only while no request is being answered, so it cuts off no upload or
    stream.
    """

    _timer: asyncio.TimerHandle | None = None
    # What has come since the last head or piece of a body. Trailers count as a head does.
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(_HEAD_SECONDS)

    def data_received(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The head of a request may have {_MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._close_after(None)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:
            # uvicorn closes an idle connection, but any byte stops its timer for good.
            self._close_after(_IDLE_SECONDS + _HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        super().connection_lost(exc)

    def _close_after(self, seconds: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if seconds is not None:
            self._timer = self.loop.call_later(seconds, self.transport.close)


class _Server(uvicorn.Server):
    """Drains the application as soon as a signal comes. uvicorn would wait for the streams."""

    def __init__(
        self, app: http.App, new_key: str | None, *, has_operator: bool, verbose: bool
    ) -> None:
        config = uvicorn.Config(
            app,
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        super().__init__(config)
        self._app, self._new_key, self._has_operator = app, new_key, has_operator
        self._is_open = False
        if not verbose:
            # uvicorn reports each client's mistakes, which anyone could fill the log with.
            logging.getLogger("uvicorn.error").addFilter(
                lambda record: bool(record.exc_info and isinstance(record.exc_info[1], Exception))
            )

    async def serve_app(self, listener: socket.socket) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None

        def stop() -> None:
            self.should_exit = True
            if not self._is_open:
                # There is nothing to drain yet, and a model may take minutes to start.
                task.cancel()

        def on_signal() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(stop)

        handler = interrupt_handler(on_signal, time.monotonic)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)
        try:
            async with self._app:
                self._is_open = True
                # Objects from start-up are never freed, so later collections need not scan them.
                gc.freeze()
                await self.serve([listener])
        except asyncio.CancelledError:
            say("interrupted")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        host, port = sockets[0].getsockname()[:2]
        # Two servers that start at once can both bind a port, but only one can listen on it.
        with _explaining_failure(host, port):
            sockets[0].listen()
        await super().startup(sockets)
        if self._new_key is not None:
            say(
                "no key is configured, so here is an operator's, which lasts until the server stops"
            )
            say(f"key: {self._new_key}")
            remember(self._new_key)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        if self._has_operator:
            say(f"the console is at {url}/console")
        say(f"listening on {url}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._app.drain()
        await super().shutdown(sockets)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`serve_app` has the handlers. uvicorn's would end the process with the agent open."""
        yield
