"""What OpenAI's two APIs share: their errors, their settings, and the formats of an answer."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from .. import BoundedExecutionOptions
from ._access import Refusal, bad_request, unsupported
from ._following import Outcome
from ._turn import ToolDeclaration, converted

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
# The server's configuration chooses these, so a request may only state the API's default.
MODEL_SETTINGS: dict[str, tuple[Any, ...]] = {
    "temperature": (1,),
    "top_p": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "top_logprobs": (0,),
    "parallel_tool_calls": (True,),
}
# These do not change the answer.
IGNORED = frozenset(
    (
        "model",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "service_tier",
    )
)


def error_body(refusal: Refusal) -> dict[str, object]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = {"message": refusal.message, "type": _ERROR_TYPES.get(refusal.status, kind)}
    return {"error": error | {"param": refusal.param, "code": refusal.code}}


def without_settings(
    body: dict[str, Any], fixed: Mapping[str, tuple[Any, ...]], ignored: Collection[str]
) -> dict[str, Any]:
    """Drop what is `ignored` or `fixed`. Refuse a fixed setting that has none of its values."""
    for name in body.keys() & fixed.keys():
        if body[name] not in fixed[name]:
            raise unsupported(name, "the server's configuration decides this, so leave it out")
    return {name: value for name, value in body.items() if not (name in fixed or name in ignored)}


class Settings(Struct, kw_only=True, forbid_unknown_fields=True):
    """The parameters that the two APIs have in common. `limits` is our own addition."""

    stream: bool = False
    stream_options: dict[str, Any] = {}
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    metadata: dict[str, str | None] = {}
    user: str | None = None
    safety_identifier: str | None = None
    limits: BoundedExecutionOptions | None = None

    def allows_tools(self) -> bool:
        if self.tool_choice not in ("auto", "none"):
            reason = 'it can only be "auto" or "none". For a typed answer, give a JSON schema'
            raise unsupported("tool_choice", f"{reason} as the format")
        return bool(self.tool_choice == "auto")

    def functions(self, *, is_nested: bool) -> list[ToolDeclaration]:
        """The client's tools. Chat Completions nests each under the key `function`."""
        found = []
        for index, tool in enumerate(self.tools):
            if tool.get("type") != "function":
                raise unsupported(f"tools[{index}].type", "a client's tool can only be a function")
            given = tool.get("function") if is_nested else tool
            found.append(converted(given, ToolDeclaration, f"tools[{index}]"))
        return found

    def ceiling(self, max_tool_calls: int | None = None) -> BoundedExecutionOptions | None:
        if max_tool_calls is None:
            return self.limits
        limits = self.limits or BoundedExecutionOptions()
        given = (it for it in (max_tool_calls, limits.max_tool_calls) if it is not None)
        return replace(limits, max_tool_calls=min(given))


class Format(Struct):
    """The Responses API has these fields together, and Chat Completions nests all but `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None

    def output_schema(self, param: str) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.schema is None:
            raise bad_request(f"`{param}` has no schema", param)
        return {"text": None, "json_object": {"type": "object"}}.get(self.type, self.schema)


def about_run(run_id: str, outcome: Outcome) -> dict[str, Any]:
    """Our own addition to a reply, for what the protocol has no field for."""
    about = {"id": run_id, "stop_reason": outcome.reason}
    return about | {"detail": outcome.detail} if outcome.detail else about
