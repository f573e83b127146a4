"""Who is asking, and how a request is refused."""

import logging
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from .. import Account, ConfigError, FleetError, RunInUse, StoreError

logger = logging.getLogger("hercules_trio")


class _Named(Struct, frozen=True):
    """This base class keeps `name` positional, while the other fields are keyword-only."""

    name: str


class Caller(_Named, frozen=True, kw_only=True):
    """Who has sent a request, as your `authenticate` function has found out.

    Attributes:
        name: Callers with the same name own the same runs and conversations.
        metadata: The metadata of the caller's runs, for `ctx.metadata` and `deps_from`.
        accounts: The caps that the caller's runs count against, besides the agent's.
        approves: Whether the caller may approve and deny the calls of its own runs.
        operator: Whether the caller sees and decides every run in the store.
    """

    metadata: Mapping[str, str] = field(default_factory=dict)
    accounts: Sequence[Account] = ()
    approves: bool = False
    operator: bool = False

    def __post_init__(self) -> None:
        # Otherwise all the users for whom a lookup found no name would share their runs.
        if not (isinstance(self.name, str) and self.name.strip()):
            raise ConfigError("a caller's name is text that is not blank")
        if not (isinstance(self.approves, bool) and isinstance(self.operator, bool)):
            raise ConfigError("a caller's approves and operator must be true or false")


def checked_origins(origins: Sequence[str]) -> list[str]:
    """Write each origin as a browser does. One in any other form would silently never match."""
    if isinstance(origins, str):
        raise ConfigError('origins must be a list, such as ["https://shop.example"]')
    checked = []
    for given in origins:
        origin = str(given).strip().lower().removesuffix("/")
        if not (origin.isascii() and re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin)):
            raise ConfigError(
                f'origins takes "*", or sites such as "https://shop.example" with no path or '
                f"wildcard, not {given!r:.80}"
            )
        checked.append(re.sub("^(http://.*):80$|^(https://.*):443$", r"\1\2", origin))
    return checked


class Refusal(Exception):
    """An error for the client. Each protocol writes it in its own form.

    Args:
        param: The parameter of the request that is at fault, if one is.
        may_retry: Whether the client should send the same request again.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        may_retry: bool = False,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message = status, code, message
        self.param, self.may_retry = param, may_retry

    def headers(self) -> dict[str, str]:
        headers = {"x-should-retry": "true" if self.may_retry else "false"}
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        if self.may_retry and self.status in (429, 503):
            headers["retry-after"] = "1"
        return headers


def bad_request(message: str, param: str | None = None) -> Refusal:
    return Refusal(400, "invalid_request", message, param=param)


def unsupported(param: str, reason: str) -> Refusal:
    message = f"`{param}` is not supported: {reason}"
    return Refusal(400, "unsupported_parameter", message, param=param)


def not_found() -> Refusal:
    """The same words serve for an id that is unknown and for one that is another caller's."""
    return Refusal(404, "not_found", "there is no response with this id")


def too_busy(what: str) -> Refusal:
    return Refusal(429, "too_busy", f"the server is at its limit of {what}", may_retry=True)


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "the server is shutting down", may_retry=True)


def refusal_for(error: Exception) -> Refusal:
    """Describe any exception to a client. What is only for the operator goes to the log."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RunInUse):
        return Refusal(409, "run_in_use", str(error))
    if isinstance(error, StoreError):
        logger.error("a request failed: %s", error)
        return Refusal(503, "store_error", "the server's store has failed", may_retry=True)
    if isinstance(error, FleetError):
        logger.error("a request failed: %s", error)
        return Refusal(503, "fleet_error", "the server cannot reach its workers", may_retry=True)
    # One that has a cause quotes the application's own code, such as `deps_from`.
    if isinstance(error, ConfigError) and error.__cause__ is None:
        return bad_request(str(error))
    logger.error("a request failed", exc_info=error)
    return Refusal(500, "server_error", "the request failed, and the server's log says why")
