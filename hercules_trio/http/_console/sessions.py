"""Keeps an operator signed in, and refuses forms that come from other sites.

The cookie holds the operator's key, encrypted with a secret from the store. Each request is
authenticated with that key, so a key that is withdrawn stops working at once. Every replica can
read the cookie, and someone who can read the store still cannot make one.

The store has no place for sessions, so only the process that ends a session knows that it has.
"""

import base64
import hashlib
import hmac
import secrets
import time
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from msgspec import Struct, field
from starlette.requests import Request
from starlette.responses import Response

from .._access import Refusal

SESSION_SECONDS = 12 * 3600
# A browser keeps a cookie of up to 4,096 bytes, and encrypting makes a key a third longer.
MAX_KEY_CHARS = 2000
# Fernet accepts a cookie that is dated up to a minute ahead.
_CLOCK_SKEW_SECONDS = 61


class Session(Struct, frozen=True):
    """`key` is empty if the application knows the operator by other means, such as its cookie."""

    key: str = ""
    # Each form has to send this back. Another site cannot read it.
    token: str = field(default_factory=secrets.token_urlsafe)


class Cookies:
    def __init__(self, secret: str) -> None:
        digest = hashlib.sha512(f"console {secret}".encode()).digest()
        self._fernet = Fernet(base64.urlsafe_b64encode(digest[:32]))
        # Browsers share cookies between the ports of a host, so each store has a name of its own.
        self._name = f"hercules_{digest[32:36].hex()}"
        # The token of each session that has ended, with a time by which its cookie has expired.
        self._ended: dict[str, float] = {}

    def read(self, request: Request) -> Session | None:
        with suppress(InvalidToken, ValueError):
            data = self._fernet.decrypt(request.cookies.get(self._name, ""), SESSION_SECONDS)
            session = msgspec.json.decode(data, type=Session)
            return None if session.token in self._ended else session
        return None

    def write(self, request: Request, response: Response, session: Session | None) -> None:
        """Set or remove the cookie, and end the session that the request had, with any copies.

        Without a path, the cookie holds for the console's folder alone.
        """
        if (earlier := self.read(request)) is not None:
            now = time.time()
            self._ended = {token: until for token, until in self._ended.items() if until > now}
            # A cookie's age is counted in whole seconds, on the clock of the replica that made it.
            self._ended[earlier.token] = now + SESSION_SECONDS + _CLOCK_SKEW_SECONDS
        value = self._fernet.encrypt(msgspec.json.encode(session)).decode() if session else ""
        # Behind a proxy, only the browser's own header shows whether it uses TLS.
        is_secure = request.headers.get("origin", str(request.url)).startswith("https:")
        response.set_cookie(
            self._name,
            value,
            max_age=SESSION_SECONDS if session else 0,
            path=None,
            secure=is_secure,
            httponly=True,
            samesite="lax",
        )


def with_key(request: Request, key: str) -> Request:
    """The request as `authenticate` would get it from a client of the API that has this key."""
    headers = [it for it in request.scope["headers"] if it[0] != b"authorization"]
    headers.append((b"authorization", f"Bearer {key}".encode()))
    return Request({**request.scope, "headers": headers})


def check_same_origin(request: Request) -> None:
    """Browsers say where a form is from, and a page cannot change what they say.

    They send `Sec-Fetch-Site` only over TLS or to this machine, and `Origin` everywhere.
    """
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_ours = site in ("same-origin", "none")
    elif origin := headers.get("origin"):
        hosts = headers.get("host"), headers.get("x-forwarded-host")
        is_ours = False
        with suppress(ValueError):
            is_ours = urlsplit(origin).netloc in filter(None, hosts)
    else:
        is_ours = True
    if not is_ours:
        raise Refusal(
            403,
            "other_site",
            "this form came from another site, so nothing was done. If a proxy is in front of the "
            "server, it must pass on the Host header",
        )


def check_token(session: Session | None, given: str) -> None:
    if session is None or not hmac.compare_digest(session.token.encode(), given.encode()):
        message = "this form is out of date, so nothing was done. Load its page again"
        raise Refusal(403, "stale_form", message)
