"""One client's connection: reads its body, and sends it a response as the run goes on.

No ASGI server tells a handler that its client has gone, and none gives up on a client that has
stopped reading. A second task therefore watches for both. The run is a task of the agent's and
never waits for a client, so a slow client only falls behind, and catches up from the store.
"""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

import anyio
import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response as HTTPResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import ConfigError
from ._access import Caller, Refusal, refusal_for, shutting_down, too_busy
from ._following import Follower, Outcome, Renderer
from ._runs import Runs
from ._stored import Response

# How long a client may send nothing of its body, or read nothing of a stream.
SILENCE_SECONDS = 30.0
BODY_SECONDS = 300.0
# A quiet stream gets a comment this often, so that proxies keep it open.
KEEP_ALIVE_SECONDS = 10.0
# Bodies above this size share a budget, of this many times the largest body.
_SMALL_BODY_BYTES = 2**20
_LARGE_BODIES_AT_ONCE = 8

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    # nginx would otherwise hold the events back.
    (b"x-accel-buffering", b"no"),
]

# Writes a refusal in a protocol's own form.
ErrorForm = Callable[[Refusal], dict[str, object]]


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> HTTPResponse:
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff", **(headers or {})}
    return HTTPResponse(msgspec.json.encode(body), status, headers, "application/json")


def error_response(refusal: Refusal, form: ErrorForm, run_id: str | None = None) -> HTTPResponse:
    headers = refusal.headers() | _naming(run_id)
    if refusal.status in (408, 413):
        # The rest of the body may never come.
        headers["connection"] = "close"
    return json_response(form(refusal), refusal.status, headers)


def refusing(request: Request, refusal: Refusal, form: ErrorForm) -> ASGIApp:
    """Refuse a request at once, and then discard what is still to come of its body.

    Most clients read nothing until they have sent it all. If the connection were closed first, they
    would get a broken pipe in place of the refusal.
    """
    response = error_response(refusal, form)

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_ending(message: Message) -> None:
            is_body = message["type"] == "http.response.body"
            await send({**message, "more_body": True} if is_body else message)

        await response(scope, receive, send_without_ending)
        # Starlette raises RuntimeError if the whole body has been read.
        with anyio.move_on_after(SILENCE_SECONDS), suppress(ClientDisconnect, RuntimeError):
            async with aclosing(request.stream()) as rest:
                async for _ in rest:
                    pass
        with suppress(OSError):
            await send({"type": "http.response.body"})

    return response if refusal.status == 408 else refuse


def _naming(run_id: str | None) -> dict[str, str]:
    """An operator may read a run whose id is not fit for a header."""
    return {"x-run-id": run_id} if run_id and run_id.isascii() and run_id == run_id.strip() else {}


class Connections:
    """What the connections of one application share: their limits, and whether it is closing."""

    def __init__(self, *, max_body_bytes: int, max_streams: int, show_tools: bool) -> None:
        self.show_tools = show_tools
        self.is_closed = False
        self._max_body_bytes, self._max_streams = max_body_bytes, max_streams
        self._buffered_bytes = 0
        # The scope in which each open reply follows its run.
        self._following: set[anyio.CancelScope] = set()

    async def read_body(self, request: Request, most: int | None = None) -> bytes:
        most = most or self._max_body_bytes
        too_large = Refusal(413, "request_too_large", f"a body may have at most {most:,} bytes")
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > most):
            raise too_large
        chunks, size, give_up_at = list[bytes](), 0, anyio.current_time() + BODY_SECONDS
        try:
            with anyio.move_on_after(SILENCE_SECONDS) as timer:
                async with aclosing(request.stream()) as stream:
                    async for chunk in stream:
                        chunks.append(chunk)
                        size += len(chunk)
                        self._buffered_bytes += len(chunk)
                        if size > most:
                            raise too_large
                        is_crowded = (
                            self._buffered_bytes > _LARGE_BODIES_AT_ONCE * self._max_body_bytes
                        )
                        if is_crowded and size > _SMALL_BODY_BYTES:
                            raise too_busy("large bodies")
                        timer.deadline = min(give_up_at, anyio.current_time() + SILENCE_SECONDS)
                return b"".join(chunks)
        except ClientDisconnect:
            pass
        finally:
            self._buffered_bytes -= size
            # A refusal's traceback would keep them until the next collection.
            chunks.clear()
        raise Refusal(408, "request_timeout", "the body did not arrive in time", may_retry=True)

    def open(self) -> anyio.CancelScope:
        """Count a reply that waits for its run, and return the scope in which it is to wait."""
        if len(self._following) >= self._max_streams:
            raise too_busy(f"{self._max_streams} open streams")
        self._following.add(scope := anyio.CancelScope())
        return scope

    def release(self, scope: anyio.CancelScope | None) -> None:
        self._following.discard(scope)

    def close(self) -> None:
        """End every reply, with whatever its run has got to."""
        self.is_closed = True
        for scope in self._following:
            scope.cancel()


class Reply:
    """An ASGI response that starts or finds a run, and sends it through a renderer.

    Args:
        start: Returns the response to send. A refusal from it is sent with its own status.
        waits: Whether to follow the run to the end of the response. Otherwise the client gets the
            response as it stands.
        is_creation: Whether a failed run is an HTTP error, as it is for the request that began it.
        may_retry: Whether the client marks its retries, so that they attach to this run.
    """

    def __init__(
        self,
        connections: Connections,
        runs: Runs,
        caller: Caller,
        *,
        start: Callable[[], Awaitable[Response]],
        renderer: Renderer,
        error_form: ErrorForm,
        waits: bool,
        is_creation: bool = False,
        may_retry: bool = False,
    ) -> None:
        self._connections, self._runs, self._caller = connections, runs, caller
        self._start, self._renderer, self._error_form = start, renderer, error_form
        self._waits, self._is_creation, self._may_retry = waits, is_creation, may_retry
        self._response: Response | None = None
        self._is_streaming = self._has_ended = self._has_sent = False
        self._sending = anyio.Lock(fast_acquire=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, following = send, None
        whole: HTTPResponse | None = None
        async with anyio.create_task_group() as tasks:
            # If the client leaves before the run is saved, that stops the request. Its retry would
            # find no run to attach to, and the work would be done twice.
            tasks.start_soon(self._watch_client, receive, tasks.cancel_scope)
            try:
                following = self._connections.open() if self._waits else None
                whole = await self._answer(following)
            except Exception as error:
                whole = await self._refuse(error)
            finally:
                self._connections.release(following)
            tasks.cancel_scope.cancel()
        if whole is not None:
            await whole(scope, receive, send)
        if self._response and self._waits and not (self._has_ended or self._connections.is_closed):
            with anyio.CancelScope(shield=True), suppress(ConfigError, RuntimeError):
                await self._runs.abandon(self._caller, self._response)

    async def _answer(self, following: anyio.CancelScope | None) -> HTTPResponse | None:
        """Send a stream, or else return the whole reply."""
        renderer, shows = self._renderer, self._connections.show_tools
        response = self._response = await self._start()
        follower = Follower(self._runs.agent, self._caller, response, renderer, show_tools=shows)
        renderer.begin(response)
        if renderer.is_streamed:
            naming = [(k.encode(), v.encode()) for k, v in _naming(response.run_id).items()]
            headers = [*_STREAM_HEADERS, *naming]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._is_streaming = True
            await self._flush()

        outcome = Outcome(status="running") if response.is_new and not following else None
        if following is not None:
            with following:
                outcome = await follower.follow(self._flush, is_live=True)
        outcome = outcome or await follower.follow(self._flush, is_live=False)
        if outcome.reason == "interrupted" and response.outlasts_client:
            outcome = Outcome(status="running")
        if self._waits and outcome.status == "running" and not renderer.is_over:
            raise shutting_down()
        if outcome.failure and self._waits and outcome.reason == "interrupted":
            raise outcome.failure
        self._has_ended = not renderer.is_over
        if outcome.failure and self._is_creation and not renderer.is_streamed:
            raise outcome.failure
        body = {} if renderer.is_over else renderer.end(outcome)
        if not renderer.is_streamed:
            return json_response(body, headers=_naming(response.run_id))
        await self._flush(is_last=True)
        return None

    async def _refuse(self, error: Exception) -> HTTPResponse | None:
        if self._is_streaming and isinstance(error, OSError):
            # This is how some servers report that the client has gone.
            return None
        refusal = refusal_for(error)
        if self._is_streaming:
            self._renderer.fail(refusal)
            with suppress(OSError):
                await self._flush(is_last=True)
            return None
        if self._response is not None and self._is_creation:
            # The run may have acted, and a retry that is not marked as one would begin another.
            refusal.may_retry &= self._may_retry or self._has_ended
            # Some clients ignore `x-should-retry`, and retry after any status of 500 or more.
            if refusal.status >= 500 and not refusal.may_retry:
                refusal.status = 424
        run_id = self._response.run_id if self._response else None
        return error_response(refusal, self._error_form, run_id)

    async def _flush(self, *, is_last: bool = False) -> None:
        frames, self._renderer.frames = self._renderer.frames, []
        async with self._sending:
            body = b"".join(frames)
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._has_sent = True

    async def _watch_client(self, receive: Receive, whole: anyio.CancelScope) -> None:
        """Cancel `whole` when the client leaves or stops reading, and keep a quiet stream alive."""
        stalled_seconds = 0.0
        while stalled_seconds < SILENCE_SECONDS:
            self._has_sent = False
            with anyio.move_on_after(KEEP_ALIVE_SECONDS) as timer:
                while (await receive())["type"] != "http.disconnect":
                    pass
            if not timer.cancelled_caught:
                break
            is_stalled = self._sending.locked() and not self._has_sent
            stalled_seconds = stalled_seconds + KEEP_ALIVE_SECONDS if is_stalled else 0.0
            if not (self._has_sent or is_stalled or await self._keep_alive()):
                break
        whole.cancel()

    async def _keep_alive(self) -> bool:
        """Return whether the client is still there."""
        if (response := self._response) is not None and not response.is_new:
            # The process that had the run may have died, and nobody else takes up a foreground run.
            with suppress(Refusal, ConfigError):
                await self._runs.find(self._caller, response.id, is_waiting=True)
        if not self._is_streaming or self._sending.locked():
            return True
        self._renderer.frames.append(b": keep-alive\n\n")
        with anyio.move_on_after(SILENCE_SECONDS), suppress(OSError):
            await self._flush()
            return True
        return False
