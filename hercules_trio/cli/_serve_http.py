"""`serve --http`: runs `hercules_trio.http.app` on uvicorn, with the keys of the configuration.

The agent is a Trio agent, as it is for every command, so the same tools work here. The application
reaches it from uvicorn's asyncio loop.
"""

import argparse
import asyncio
import gc
import hashlib
import logging
import os
import re
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.requests import Request
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .. import http
from .._agent.agent import inspect_agent
from .._util.errors import ConfigError
from .._util.secrets import remember
from ..config._build import build_agent
from ..config._file import Configuration, HTTPTable, ServeTable
from ..config._store import build_store
from ..models._settings import key_from
from ._console import Status, say
from ._imports import preload_mcp
from ._saved_flags import notes_to_save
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
    # This comes first, so that the keys are masked, and kept from the processes of tools.
    callers = _callers_by_key(table)
    with _bound_socket(arguments.http) as listener, tracing_from_environment() as tracing:
        preload_mcp(configuration)
        agent = build_agent(
            configuration,
            settings.ceiling,
            store=build_store(configuration),
            starts_model=configuration.tables.temporal is None,
            joins_fleet=True,
        )
        inspection = inspect_agent(agent)
        inspection.notes = notes_to_save(arguments)
        if any(key.max_cost_usd is not None for key in table.keys.values()):
            inspection.require_prices()
        new_key = None if callers else f"hk_{secrets.token_urlsafe(24)}"
        if new_key:
            callers[_digest(new_key)] = http.Caller("operator", operator=True)

        async def authenticate(request: Request) -> http.Caller | None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            return callers.get(_digest(key.strip())) if scheme.lower() == "bearer" else None

        limits = {name: getattr(table, name) for name in ("max_body_bytes", "max_streams")}
        app = http.app(
            agent,
            authenticate=authenticate,
            origins=table.origins,
            show_tools=table.show_tools,
            max_in_flight=settings.max_in_flight,
            drain_seconds=settings.drain_seconds,
            on_event=None if inspection.fleet else tracing,
            **{name: value for name, value in limits.items() if value is not None},
        )
        server = _Server(app, new_key, verbose=bool(arguments.verbose))
        with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
            runner.run(server.serve_app(listener))
    return Status.INTERRUPTED


def _digest(key: str) -> bytes:
    """Keys are looked up by their digests, so the time of a comparison says nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _callers_by_key(table: HTTPTable) -> dict[bytes, http.Caller]:
    callers: dict[bytes, http.Caller] = {}
    for name, given in table.keys.items():
        where = f"[http.keys.{name[:80]}]"
        try:
            key = key_from(None, given.key_env) or ""
        except ConfigError as error:
            raise ConfigError(f"{where}: {str(error).replace('api_key_env', 'key_env')}") from None
        if other := callers.get(_digest(key)):
            raise ConfigError(f"{where} has the same key as [http.keys.{other.name[:80]}]")
        callers[_digest(key)] = http.Caller(
            name,
            metadata=given.metadata,
            accounts=given.accounts(name),
            approves=given.approves,
            operator=given.operator,
        )
    return callers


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
        try:
            listener.bind((host, int(port)))
        except (OSError, UnicodeError, TypeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ConfigError(f"cannot listen on {host[:80]}:{port}: {cause}") from None
        yield listener


class _Protocol(HttpToolsProtocol):
    """Limits the time and the size of a request's head, which uvicorn does not.

    This comes before authentication, so anyone could otherwise use up the server's sockets or its
    memory.
    """

    _head_timer: asyncio.TimerHandle | None = None
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The body of a request that has been refused is discarded, and gets no longer than a head.
        if self.cycle is None or self.cycle.response_complete:
            self._expect_head()
        super().data_received(data)
        if self._head_timer is not None and not (self.cycle and self.cycle.more_body):
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The head of a request may have {_MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_head()

    def on_headers_complete(self) -> None:
        self._stop_timer()
        super().on_headers_complete()

    def _expect_head(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(_HEAD_SECONDS, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
        self._head_timer, self._head_bytes = None, 0


class _Server(uvicorn.Server):
    """Drains the application as soon as a signal comes. uvicorn would wait for the streams."""

    def __init__(self, app: http.App, new_key: str | None, *, verbose: bool) -> None:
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
        self._app, self._new_key = app, new_key
        # uvicorn reports each client's mistakes, which anyone could fill the log with.
        logging.getLogger("uvicorn").disabled = logging.getLogger(
            "uvicorn.error"
        ).disabled = not verbose

    async def serve_app(self, listener: socket.socket) -> None:
        # Until the server listens there is nothing to drain, so SIGTERM can act like Ctrl-C.
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        async with self._app:
            # Objects from start-up are never freed, so later collections need not scan them.
            gc.freeze()
            await self.serve([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets is not None
        host, port = sockets[0].getsockname()[:2]
        if self._new_key is not None:
            say(
                "no key is configured, so here is an operator's, which lasts until the server stops"
            )
            say(f"key: {self._new_key}")
            remember(self._new_key)
        say(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._app.drain()
        await super().shutdown(sockets)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this does not raise the signal again, before the agent closes."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield
