"""Takes a request for the console through signing in, and to its page or its action."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, urlencode

import anyio
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from ... import Account, StoreError
from .._access import Caller, Refusal, bad_request, refusal_for
from .._connection import Connections
from .._runs import Runs
from . import actions, sessions
from .actions import ActionRejected, Form
from .display import render
from .pages import Page, Pages
from .sessions import MAX_KEY_CHARS, Cookies, Session

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    # With "no-referrer", browsers would send our own forms with the origin "null".
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}
_STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_PAGES = (
    *("waiting", "runs", "run", "accounts"),
    *("call", "step", "transcript", "prompt", "attachment", "version"),
)
_ACTIONS = {"decide": actions.decide, "cancel": actions.cancel, "resume": actions.resume}
# Anyone can send the form for signing in, so it has to be small.
_MAX_SIGN_IN_BYTES = 2**17
_MAX_FIELDS = 10_000


class Console:
    """`identify` calls the application's `authenticate`, and raises a `Refusal` for a stranger."""

    def __init__(
        self,
        runs: Runs,
        connections: Connections,
        identify: Callable[[Request], Awaitable[Caller]],
        accounts: Sequence[Account],
    ) -> None:
        self._runs, self._connections, self._identify = runs, connections, identify
        self._pages = Pages(runs.agent, accounts)
        self._cookies: Cookies | None = None
        folder = files(__package__) / "static"
        self._static = {name: (folder / name).read_bytes() for name in _STATIC}

    async def respond(self, request: Request) -> Response:
        name: str | None = request.path_params.get("page")
        # What every page needs. `base` leads from the request's address to the console's folder.
        shared: dict[str, Any] = {
            "base": "console/" if name is None else "../" * name.count("/"),
            "agent": self._runs.agent.name,
            "operator": None,
        }
        try:
            response = await self._route(request, name or "waiting", shared)
        except Exception as error:
            refusal = refusal_for(error)
            if shared["operator"] and isinstance(error, StoreError):
                refusal = Refusal(refusal.status, refusal.code, str(error))
            page = Page("error", {"refusal": refusal}, refusal.status)
            response = await self._as_response(page, shared)
        for header, value in _HEADERS.items():
            response.headers.setdefault(header, value)
        return response

    async def _route(self, request: Request, name: str, shared: dict[str, Any]) -> Response:
        if name in _STATIC:
            return Response(self._static[name], media_type=_STATIC[name])
        is_post = request.method == "POST"
        if is_post:
            sessions.check_same_origin(request)
        if self._cookies is None:
            secret = await self._runs.agent.store.secret()
            # Another request may have made them meanwhile, and ended a session in them.
            self._cookies = self._cookies or Cookies(secret)
        cookies = self._cookies
        if is_post and name == "sign-in":
            return await self._sign_in(request, cookies, shared)

        saved = cookies.read(request)
        session = saved or Session()
        try:
            caller = await self._operator(request, session.key)
        except Refusal as refusal:
            if refusal.status not in (401, 403):
                raise
            problem = "You were signed out, so nothing was done." if is_post else ""
            wanted = "waiting" if is_post else f"{name}?{request.url.query}"
            return await self._as_response(_sign_in_page(wanted, problem, 401), shared)
        shared |= {"operator": caller.name, "token": session.token, "has_key": bool(session.key)}

        if is_post and (name in _ACTIONS or name == "sign-out"):
            form = await self._read_form(request)
            sessions.check_token(saved, form.get("token", ""))
            if name == "sign-out":
                cookies.write(request, response := RedirectResponse("waiting", 303), None)
                return response
            return await self._as_response(await self._act(name, caller, form), shared)
        if name in (*_ACTIONS, "sign-in", "sign-out"):
            # Someone has come back to the address that a form was sent to.
            return RedirectResponse("waiting", 303)
        if is_post or name not in _PAGES:
            raise Refusal(404, "not_found", "the console has no such page")
        page = await getattr(self._pages, name)(request.query_params)
        answer = await self._as_response(page, shared)
        if saved is None and not shared["base"]:
            cookies.write(request, answer, session)
        elif saved is None:
            # A cookie that was set from here would hold for the whole application.
            return RedirectResponse(f"{shared['base']}{name}", 303)
        return answer

    async def _operator(self, request: Request, key: str) -> Caller:
        caller = await self._identify(sessions.with_key(request, key) if key else request)
        if not caller.operator:
            raise Refusal(403, "forbidden", "this is not an operator's key")
        return caller

    async def _sign_in(
        self, request: Request, cookies: Cookies, shared: dict[str, Any]
    ) -> Response:
        form = await self._read_form(request, _MAX_SIGN_IN_BYTES)
        key, wanted = form.get("key", "").strip(), form.get("next", "")
        try:
            if not (0 < len(key) <= MAX_KEY_CHARS and key.isprintable()):
                raise Refusal(401, "invalid_api_key", "")
            await self._operator(request, key)
        except Refusal as refusal:
            if refusal.status not in (401, 403):
                raise
            problem = "That key is not known here."
            if refusal.status == 403:
                problem = "That key is not an operator's, so it cannot use the console."
            return await self._as_response(_sign_in_page(wanted, problem, refusal.status), shared)
        # The address is put together afresh, so that it cannot lead to another site.
        page, _, query = wanted.partition("?")
        target = f"{page}?{urlencode(parse_qsl(query))}" if page in _PAGES else "waiting"
        response = RedirectResponse(target.removesuffix("?"), 303)
        cookies.write(request, response, Session(key))
        return response

    async def _act(self, name: str, caller: Caller, form: Form) -> Page | Response:
        try:
            return RedirectResponse(await _ACTIONS[name](self._runs, caller, form), 303)
        except ActionRejected as rejected:
            return await self._pages.rejected(rejected, form)

    async def _read_form(self, request: Request, most: int | None = None) -> Form:
        body = await self._connections.read_body(request, most)
        try:
            fields = parse_qsl(body.decode(), True, errors="strict", max_num_fields=_MAX_FIELDS)
        except ValueError:
            raise bad_request("the form cannot be read") from None
        return dict(fields)

    async def _as_response(self, page: Page | Response, shared: dict[str, Any]) -> Response:
        """A page may have megabytes of text, so it is rendered off the event loop."""
        if isinstance(page, Response):
            return page
        html = await anyio.to_thread.run_sync(partial(render, page.template, shared | page.values))
        return HTMLResponse(html, page.status)


def _sign_in_page(wanted: str, problem: str, status: int) -> Page:
    return Page("sign_in", {"next": wanted, "problem": problem}, status)
