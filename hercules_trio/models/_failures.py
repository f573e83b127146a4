"""Reads a provider's failure: its kind, whether a retry can help, and what the user can do."""

import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from .._data.json_shape import has_more_values
from .._data.secrets import redact
from .._data.text import one_line
from .._model.model import ModelError

# Decoding cannot be interrupted, and its time goes by the value and not by the byte.
MAX_REPLY_VALUES = 200_000
# How much of a web page is searched for its title.
_HEAD_CHARS = 2**18

_TITLE = re.compile(r"<title[^<>]*+>([^<]*)", re.IGNORECASE)
_FULL_CONTEXT = re.compile(
    r"context[ _](length|window|size)|prompt is too long|input is too long|maximum context"
    r"|input token count|too many (input )?tokens(?! per)|reduce the length of the messages"
    r"|maximum prompt length|exceed context limit"
)
_NO_CREDIT = re.compile(
    r"insufficient[ _](quota|balance|credits)|credit balance is too low|billing_(hard|not)"
)
_BAD_KEY = re.compile(r"api[ _-]key.{0,20}(not valid|invalid|expired)|(invalid|incorrect).api.key")
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|deploymentnotfound|(invalid|unknown|valid|no such) model"
    r"|model.{0,120}(not found|not exist)"
)
_NO_TOOLS = re.compile(r"not support (tools|tool use|function)|enable-auto-tool-choice")
_TOO_MANY_TOOLS = re.compile(
    r"tools.{0,40}(array too long|maximum number of items)|too many tools|at most \d+ tools"
)
# From Groq, Ollama's parsers of JSON and XML, Gemini and llama.cpp.
_UNPARSED_CALL = re.compile(
    r"tool_use_failed|error parsing tool call|xml syntax error|failed to parse xml"
    r"|expected element type .{1,20}function|malformed_function_call"
    r"|failed to parse (tool call|input at pos)|output that does not match the expected"
)
_DELAY_IN_BODY = re.compile(
    r'(?:try again in|retry (?:in|after)|retrydelay"\s*:\s*")\s*((?:[\d.]+ ?(?:ms|[hms]))+)'
)
# Some servers quote the request, attachments and all.
_ECHOED_DATA = re.compile(r"(?<=base64,)[A-Za-z0-9+/=]+|(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{200,}=*")
_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}

# An error inside a stream has no status of its own, but often a type that stands for one.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
}

_ADVICE = {
    "auth": "Check the API key, and that api_key_env names the variable that holds it.",
    "quota": "Check the account's credit and quota.",
    "not_found": "Check the model's name, and that base_url goes up to and including /v1.",
    "context_overflow": "The context window is full: shorten the input, or use a model with a "
    "larger window.",
    "no_tools": 'For a model without native tool calls, set tool_calls = "text".',
    "many_tools": "This API takes only so many tools, 128 at OpenAI: offer fewer, with a skill's "
    "allowed_tools or a sub-agent.",
    "web_page": "Check that base_url is the API's address, up to and including /v1, and that no "
    "proxy or login page is in the way.",
}


def too_large(excess: str) -> ModelError:
    return ModelError(f"the reply has {excess}", kind="bad_reply", status=200)


def parse_json(data: bytes) -> Any:
    """Decode leniently: servers send lone surrogates, broken UTF-8 and `NaN`.

    Raises `ModelError` for too many values, and `ValueError` for what is not JSON.
    """
    if has_more_values(data, MAX_REPLY_VALUES) and data.lstrip().startswith((b"{", b"[")):
        raise too_large(f"more than {MAX_REPLY_VALUES} JSON values")
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(data.decode(errors="replace"))


def failure_from_body(status: int, body: bytes, headers: Mapping[str, str]) -> ModelError:
    """The failure that a whole HTTP reply stands for."""
    if 300 <= status < 400:
        target = redact(headers.get("location", "")).partition("?")[0]
        return ModelError(
            f"HTTP {status}: the server redirects to {one_line(target)}, and a key is never sent "
            "on. If you trust that address, put it in base_url.",
            kind="bad_reply",
            status=status,
        )
    try:
        payload = parse_json(body)
    except (ValueError, RecursionError, ModelError):
        payload = body.decode(errors="replace").strip()
    error = failure_from(payload, status)
    if isinstance(payload, str) and payload.startswith("<"):
        title = _TITLE.search(payload, 0, _HEAD_CHARS)
        named = f" ({one_line(redact(title[1]), 100)})" if title else ""
        error.message = f"HTTP {status}: a web page{named} came in place of JSON. "
        error.message += _ADVICE["web_page"]
    if status < 300 and isinstance(payload, str):
        error.kind, error.retryable = "bad_reply", not payload
    if (delay := _delay_in_headers(headers)) is not None:
        error.retry_after = delay
    if (verdict := headers.get("x-should-retry")) in ("true", "false"):
        error.retryable = verdict == "true"
    return error


def failure_from(payload: Any, status: int) -> ModelError:
    """The failure that an error object stands for, in a reply of any status."""
    if isinstance(payload, list) and payload:
        payload = payload[0]
    detail = payload.get("error") or payload if isinstance(payload, dict) else payload
    everything = (payload if isinstance(payload, str) else json.dumps(payload))[:20_000].lower()
    code = status if status >= 400 else _status_within(detail)
    kind = _kind_of(code, everything)
    said = _ECHOED_DATA.sub("…", redact(_message_of(detail))[:20_000])
    message = f"HTTP {status}: {one_line(said, 1000) or 'no message'}"
    if advice := _ADVICE.get(_topic_of(everything) or kind):
        message = f"{message.rstrip('.')}. {advice}"
    retryable = kind in ("rate_limit", "server")
    delay = _delay_in_text(everything)
    return ModelError(message, kind=kind, status=status, retryable=retryable, retry_after=delay)


def _topic_of(text: str) -> str | None:
    if _TOO_MANY_TOOLS.search(text):
        return "many_tools"
    return "no_tools" if _NO_TOOLS.search(text) else None


def _status_within(detail: Any) -> int:
    if isinstance(detail, dict):
        for key in ("status_code", "code", "status", "type"):
            value = str(detail.get(key))
            if re.fullmatch("[45][0-9][0-9]", value):
                return int(value)
            if value in _STATUS_OF_TYPE:
                return _STATUS_OF_TYPE[value]
    return 500


def _kind_of(status: int, text: str) -> str:
    if _UNPARSED_CALL.search(text):
        return "bad_tool_call"
    if status == 402 or _NO_CREDIT.search(text):
        return "quota"
    if status == 429:
        return "rate_limit"
    if status in (401, 403) or _BAD_KEY.search(text):
        return "auth"
    if "per minute" in text or "per day" in text:
        return "quota"
    if status == 413 or (_FULL_CONTEXT.search(text) and "deadline" not in text):
        return "context_overflow"
    if status in (408, 409) or status >= 500:
        return "server"
    return "not_found" if status == 404 or _UNKNOWN_MODEL.search(text) else "bad_request"


def _message_of(detail: Any) -> str:
    if not isinstance(detail, dict):
        return detail if isinstance(detail, str) else json.dumps(detail, ensure_ascii=False)
    said = detail.get("message") or detail.get("detail") or detail
    message = said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)
    metadata = detail.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):
        message += f": {metadata['raw']}"
    return message


def _delay_in_headers(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        value = headers.get(name, "")
        try:
            delay = float(value) * unit
        except ValueError:
            try:
                date = email.utils.parsedate_tz(value)
                delay = email.utils.mktime_tz(date) - time.time() if date else math.nan
            except (ValueError, OverflowError):
                continue
        if math.isfinite(delay):
            return max(0.0, delay)
    return None


def _delay_in_text(text: str) -> float | None:
    if match := _DELAY_IN_BODY.search(text):
        parts = re.findall(r"(\d{1,9}(?:\.\d+)?) ?(ms|[hms])", match[1])
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    match = re.search(r'"retry_after(?:_seconds)?"\s*:\s*(\d{1,9}(?:\.\d+)?)', text)
    return float(match[1]) if match else None
