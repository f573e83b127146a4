"""The ASGI application: its routes, its authentication and its life cycle."""

import inspect
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import anyio
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import Account, Agent, ConfigError, aio
from ..events import Listener
from . import _ag_ui, _chat, _openai, _responses
from ._access import (
    Caller,
    Refusal,
    bad_request,
    checked_origins,
    logger,
    refusal_for,
    shutting_down,
    unsupported,
)
from ._connection import Connections, ErrorForm, Reply, json_response, refusing
from ._following import Renderer
from ._runs import Runs
from ._stored import AsyncAgent, Response
from ._turn import Turn, checked_id, digest_of, parsed, read_json

if TYPE_CHECKING:
    from ._console.routes import Console

Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]
_Handler = Callable[[Request, Caller], Awaitable[ASGIApp]]
_Reader = Callable[[dict[str, Any], str], tuple[Turn, Renderer]]

# How often a server looks for runs whose owners have drained or died.
TAKE_UP_SECONDS = 2.0
_LEAST_SECRET_CHARS = 16


def app(
    agent: Agent[Any] | aio.Agent[Any],
    *,
    authenticate: Authenticate,
    secret: str | Callable[[Caller], str] | None = None,
    origins: Sequence[str] = (),
    show_tools: bool = False,
    accounts: Sequence[Account] = (),
    max_body_bytes: int = 32 * 2**20,
    max_streams: int = 4096,
    max_in_flight: int = 1024,
    drain_seconds: float = 5.0,
    on_event: Listener | None = None,
) -> "App":
    """Make the ASGI application that serves an agent. The agent needs a store.

    A server opens and closes the agent through the application's lifespan. A framework gives no
    lifespan to an application that is mounted in it, so there, enter this one with `async with`.

    Args:
        agent: A Trio `Agent` suits any server, and an `aio.Agent` one that runs on asyncio.
        authenticate: Takes Starlette's `Request`, and returns a `Caller` or else `None` to refuse
            it. It may be async. A plain function runs in a thread.
        secret: A random text that all replicas share, or a function that gives one for a caller.
            An agent with hooks needs it. Requests are recognised by digests in the store, and
            without a secret those would give away what the hooks have masked.
        origins: The sites whose pages may call it from a browser.
        show_tools: Whether every caller sees the arguments and output of the tools of its runs.
        accounts: Accounts for the console to list with these caps, even before they are used.
        max_body_bytes: The largest body of a request.
        max_streams: How many replies may be streaming, or waiting for their runs, at once.
        max_in_flight: How many runs this process may have at once.
        drain_seconds: How long calls in flight get when the application closes.
        on_event: The listener of every run in this process, such as `otel.Tracing`.
    """
    if not isinstance(agent, Agent | aio.Agent):
        raise ConfigError("an application serves a hercules_trio.Agent or an aio.Agent")
    # This raises if the agent has no store.
    _ = agent.store
    if not callable(authenticate):
        raise ConfigError("authenticate must be a function that returns a Caller or None")
    if type(drain_seconds) not in (int, float) or not drain_seconds >= 0:
        raise ConfigError(f"drain_seconds must be a number, 0 or more, not {drain_seconds!r}")
    if not (isinstance(accounts, Sequence) and all(isinstance(it, Account) for it in accounts)):
        raise ConfigError("accounts must be a list of accounts")
    limits = {"max_body_bytes": max_body_bytes, "max_streams": max_streams}
    for name, value in {**limits, "max_in_flight": max_in_flight}.items():
        if type(value) is not int or value < 1:
            raise ConfigError(f"{name} must be a whole number, 1 or more, not {value!r}")
    return App(
        agent,
        authenticate,
        Connections(**limits, show_tools=show_tools),
        secret_of=_checked_secret(secret) if agent.has_hooks else lambda caller: "",
        origins=checked_origins(origins),
        accounts=accounts,
        make_runs=partial(Runs, max_in_flight=max_in_flight, on_event=on_event),
        drain_seconds=drain_seconds,
    )


def _checked_secret(secret: str | Callable[[Caller], str] | None) -> Callable[[Caller], str]:
    if callable(secret):
        return secret
    if not isinstance(secret, str) or len(secret) < _LEAST_SECRET_CHARS:
        raise ConfigError(
            f"an agent with hooks needs `secret`, a random text of {_LEAST_SECRET_CHARS} or more "
            "characters that is the same on every replica and after a restart: make one with "
            "`openssl rand -hex 24`"
        )
    return lambda caller: secret


class App:
    """What `app` returns: an ASGI application, which is also an async context manager.

    While it is entered, its agent is open, and it takes up the runs that other replicas have left.
    Leaving it drains the agent.
    """

    def __init__(
        self,
        agent: AsyncAgent,
        authenticate: Authenticate,
        connections: Connections,
        *,
        secret_of: Callable[[Caller], str],
        origins: Sequence[str],
        accounts: Sequence[Account],
        make_runs: Callable[[AsyncAgent], Runs],
        drain_seconds: float,
    ) -> None:
        self._agent, self._authenticate, self._connections = agent, authenticate, connections
        self._make_runs, self._drain_seconds = make_runs, drain_seconds
        self._secret_of, self._accounts = secret_of, accounts
        self._is_draining = False
        # This is true until it is entered, or has warned that it was not.
        self._should_warn = True
        self._created_at = int(time.time())
        self._blocks: list[AsyncExitStack] = []
        routes = [
            Route("/health", self._health),
            Route("/console", self._show_console, methods=["GET", "POST"]),
            Route("/console/{page:path}", self._show_console, methods=["GET", "POST"]),
            self._route("POST", "/v1/responses", partial(self._create, _responses.read)),
            self._route("GET", "/v1/responses/{id}", self._get_response),
            self._route("DELETE", "/v1/responses/{id}", self._delete_response),
            self._route("POST", "/v1/responses/{id}/cancel", self._cancel_response),
            self._route("POST", "/v1/conversations", self._create_conversation),
            self._route("DELETE", "/v1/conversations/{id:path}", self._delete_conversation),
            self._route("POST", "/v1/chat/completions", partial(self._create, _chat.read)),
            self._route("GET", "/v1/models", self._models),
            self._route("GET", "/v1/models/{id:path}", self._models),
            self._route("POST", "/ag-ui", self._run_ag_ui, _ag_ui.error_body),
            self._route("GET POST PUT PATCH DELETE OPTIONS", "/{path:path}", self._unknown),
        ]
        cors = Middleware(
            CORSMiddleware,
            allow_origins=list(origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-run-id", "x-should-retry", "retry-after"],
        )
        self._starlette = Starlette(
            routes=routes, middleware=[cors] if origins else [], lifespan=self._lifespan
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._should_warn:
            self._should_warn = False
            logger.warning(
                "the HTTP application has had no lifespan, so it does not open its agent, take up "
                "interrupted runs or drain: put `async with app:` in the outer lifespan"
            )
        await self._starlette(scope, receive, send)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as block:
            await block.enter_async_context(self._runs.agent)
            tasks = await block.enter_async_context(anyio.create_task_group())
            block.callback(tasks.cancel_scope.cancel)
            block.push_async_callback(self.drain)
            self._is_draining = self._connections.is_closed = False
            self._should_warn = False
            tasks.start_soon(self._take_up_runs)
            self._blocks.append(block.pop_all())
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._blocks.pop().aclose()

    async def drain(self) -> None:
        """Refuse new requests, drain the agent, and end the open streams. Runs stay resumable.

        Most servers end the lifespan only once every stream has ended. To be quicker, call this as
        soon as the server is told to stop.
        """
        self._is_draining = True
        try:
            await self._runs.agent.drain(self._drain_seconds)
        finally:
            self._connections.close()

    @cached_property
    def _runs(self) -> Runs:
        """This is made on first use, when the server's event loop is known."""
        agent, is_on_trio = self._agent, trio.lowlevel.in_trio_task()
        if isinstance(agent, aio.Agent) and is_on_trio:
            raise RuntimeError(
                "an aio.Agent needs a server that runs on asyncio, and this one runs on Trio: "
                "serve a hercules_trio.Agent, or use a server such as uvicorn"
            )
        if isinstance(agent, Agent) and not is_on_trio:
            agent = aio.Agent.wrapping(agent)
        return self._make_runs(agent)

    @cached_property
    def _console(self) -> "Console":
        """A server whose console nobody opens does not import it."""
        from ._console.routes import Console

        return Console(self._runs, self._connections, self._caller_in_service, self._accounts)

    @asynccontextmanager
    async def _lifespan(self, starlette: Starlette) -> AsyncIterator[None]:
        async with self:
            yield

    async def _take_up_runs(self) -> None:
        is_failing = False
        while not self._is_draining:
            try:
                await self._runs.take_up()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logger.warning("interrupted runs cannot be taken up for now: %s", error)
                is_failing = True
            await anyio.sleep(TAKE_UP_SECONDS)

    # What every route shares.

    def _route(
        self, methods: str, path: str, handler: _Handler, form: ErrorForm = _openai.error_body
    ) -> Route:
        async def endpoint(request: Request) -> ASGIApp:
            try:
                return await handler(request, await self._caller_in_service(request))
            except Exception as error:
                return refusing(request, refusal_for(error), form)

        return Route(path, endpoint, methods=methods.split())

    async def _caller_in_service(self, request: Request) -> Caller:
        caller = await self._caller_of(request)
        if self._is_draining:
            raise shutting_down()
        return caller

    async def _caller_of(self, request: Request) -> Caller:
        function = self._authenticate
        try:
            if inspect.iscoroutinefunction(function):
                found: object = function(request)
            else:
                found = await anyio.to_thread.run_sync(function, request)
            found = await found if inspect.isawaitable(found) else found
        except HTTPException as error:
            raise Refusal(error.status_code, "refused", str(error.detail)) from None
        except Exception as error:
            raise RuntimeError("authenticate has failed") from error
        if found is None:
            message = "the request needs a valid key, in the header `Authorization: Bearer KEY`"
            raise Refusal(401, "invalid_api_key", message)
        if not isinstance(found, Caller):
            raise TypeError(f"authenticate returns a Caller or None, not {type(found).__name__}")
        return found

    def _reply(
        self,
        caller: Caller,
        start: Callable[[], Awaitable[Response]],
        renderer: Renderer,
        form: ErrorForm = _openai.error_body,
        **options: Any,
    ) -> Reply:
        return Reply(
            self._connections,
            self._runs,
            caller,
            start=start,
            renderer=renderer,
            error_form=form,
            **options,
        )

    # The routes.

    async def _health(self, request: Request) -> ASGIApp:
        if self._is_draining:
            return json_response({"status": "draining"}, 503)
        return json_response({"status": "ok"})

    async def _show_console(self, request: Request) -> ASGIApp:
        return await self._console.respond(request)

    async def _create(self, read: _Reader, request: Request, caller: Caller) -> ASGIApp:
        def read_turn() -> tuple[Turn, Renderer]:
            given = read_json(body)
            turn, renderer = read(given, self._agent.name)
            turn.digest = digest_of(read.__module__.rpartition(".")[2], given)
            return turn, renderer

        body = await self._connections.read_body(request)
        turn, renderer = await parsed(read_turn, len(body))
        turn.secret = self._secret_of(caller)
        if key := request.headers.get("idempotency-key"):
            turn.key = checked_id(key, "Idempotency-Key")
        count = request.headers.get("x-stainless-retry-count", "")
        turn.retries = int(count) if count.isdecimal() and len(count) < 10 else None
        return self._reply(
            caller,
            partial(self._runs.start, caller, turn),
            renderer,
            waits=renderer.is_streamed or not turn.outlasts_client,
            is_creation=True,
            may_retry=turn.key is not None or turn.retries is not None,
        )

    async def _get_response(self, request: Request, caller: Caller) -> ASGIApp:
        is_streamed = request.query_params.get("stream", "").lower() in ("true", "1")
        after = request.query_params.get("starting_after", "")
        if after and not (after.isdecimal() and len(after) < 18):
            raise bad_request("`starting_after` must be a sequence number", "starting_after")
        renderer = _responses.ResponseRenderer(
            self._agent.name, is_streamed=is_streamed, starting_after=int(after or -1)
        )
        find = partial(self._runs.find, caller, request.path_params["id"], is_waiting=is_streamed)
        return self._reply(caller, find, renderer, waits=is_streamed)

    async def _cancel_response(self, request: Request, caller: Caller) -> ASGIApp:
        renderer = _responses.ResponseRenderer(self._agent.name, is_streamed=False)
        cancel = partial(self._runs.cancel, caller, request.path_params["id"])
        return self._reply(caller, cancel, renderer, waits=False)

    async def _delete_response(self, request: Request, caller: Caller) -> ASGIApp:
        await self._runs.delete(caller, name := request.path_params["id"])
        return json_response({"id": name, "object": "response", "deleted": True})

    async def _create_conversation(self, request: Request, caller: Caller) -> ASGIApp:
        """Any id names a conversation, so this only makes one up, for clients that ask first."""
        body = await self._connections.read_body(request)
        given = await parsed(partial(read_json, body or b"{}"), len(body))
        if given.get("items"):
            raise unsupported("items", "send them as the input of the first response")
        made = {"id": f"conv_{os.urandom(16).hex()}", "object": "conversation"}
        return json_response(
            made | {"created_at": int(time.time()), "metadata": given.get("metadata", {})}
        )

    async def _delete_conversation(self, request: Request, caller: Caller) -> ASGIApp:
        name = checked_id(request.path_params["id"], "conversation")
        await self._runs.delete_conversation(caller, name)
        return json_response({"id": name, "object": "conversation.deleted", "deleted": True})

    async def _models(self, request: Request, caller: Caller) -> ASGIApp:
        name = self._agent.name
        model = {
            "id": name,
            "object": "model",
            "created": self._created_at,
            "owned_by": "hercules-trio",
        }
        if request.path_params.get("id", name) != name:
            raise Refusal(404, "model_not_found", f"the only model here is {name!r}")
        return json_response(model if request.path_params else {"object": "list", "data": [model]})

    async def _run_ag_ui(self, request: Request, caller: Caller) -> ASGIApp:
        body = await self._connections.read_body(request)
        secret = self._secret_of(caller)
        asked = await parsed(lambda: _ag_ui.Request(read_json(body), len(body), secret), len(body))
        start = partial(asked.start, self._runs, caller)
        return self._reply(caller, start, asked.renderer, _ag_ui.error_body, waits=True)

    async def _unknown(self, request: Request, caller: Caller) -> ASGIApp:
        message = (
            "there is no such route: POST to /v1/responses, /v1/chat/completions or /ag-ui. "
            "The base URL of an OpenAI client ends in /v1, and operators have pages at /console"
        )
        raise Refusal(404, "unknown_route", message)
